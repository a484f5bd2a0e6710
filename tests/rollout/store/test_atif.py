import asyncio
import json
import random
import subprocess
import sys

import pytest
import zarr
from msgspec.structs import replace
from support import Speaker, episode, tool_call, whiffletree

from whiffletree.proxy.chat import ChatRequest, Message, Tool, ToolCall
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.recorder import Recorder, SamplingConfig
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.shards import write_shard
from whiffletree.rollout.store.atif import export_trajectories, to_trajectory
from whiffletree.rollout.store.run_folder import RunFolder

HARBOR = "harbor==0.25.0"
TOOLS = (Tool("run", "Runs."),)
OPENING = [Message("system", "Be brief."), Message("user", "Go.")]
TWO_CALLS = "<think>hm</think>ok" + tool_call("run", n=1) + tool_call("run", n=2)
LINES = [TWO_CALLS, tool_call("run"), "done", "", '<tool_call>{"name": "run", "argu']


def start(renderer, *lines):
    recorder = Recorder(renderer, Speaker(renderer, *lines), SamplingConfig(), seed=0)

    def ask(messages, tools=TOOLS):
        return asyncio.run(recorder.complete(ChatRequest(tuple(messages), tools))).message

    return ask, recorder


def finish(recorder, roles):
    calls = (replace(call, role=role) for call, role in zip(recorder.calls, roles, strict=True))
    return Episode("../é/" + "t" * 300, "00000", tuple(calls), 0.5, detail="half")


def random_episode(renderer, seed):
    rng = random.Random(seed)
    ask, recorder = start(renderer, *rng.choices(LINES, k=8))
    histories, roles = {}, rng.choices(["main"] * 4 + ["subagent"] * 2 + ["title", "summary"], k=7)
    for turn, role in enumerate(roles):
        history = histories.setdefault(role, [Message("system", role), OPENING[1]])
        reply = ask(history, TOOLS if rng.random() < 0.9 else (Tool("walk"),))
        match rng.choice(["echo"] * 4 + ["resent", "undelivered", "edit", "compact"]):
            case "resent" | "undelivered" as lost:
                roles[turn] = lost
                continue
            case "edit":
                reply = replace(reply, tool_calls=(ToolCall("run", "{bad"), ToolCall("run", [1])))
            case "compact":
                history[1:] = [Message("user", f"Summary {turn}."), Message("tool", "stray")]
        ids = [rng.choice([call.id, "theirs", ""]) for call in reply.tool_calls]
        results = [Message("tool", f"result {turn}", tool_call_id=each) for each in ids]
        history += [reply, *(results or [Message(rng.choice(["user", "tool"]), "More.")])]
    return finish(recorder, roles)


def store(folder, episodes):
    run = RunFolder(folder)
    with run.claimed("evaluate", {"model": "tiny"}, ()):
        write_shard(run.shard("eval"), episodes)
    return run


def sampled_steps(trajectory):
    lines = [trajectory, *trajectory["subagent_trajectories"]]
    steps = [step for line in lines for step in line["steps"] if "metrics" in step]
    return sorted(steps, key=lambda step: step["extra"]["call"])


def test_results_subagents_and_a_compaction_find_their_places(renderer):
    ask, recorder = start(renderer, TWO_CALLS, "found", "half way", "done")
    first = ask(OPENING)
    ask([Message("user", "Look.")])
    one, two = (call.id for call in first.tool_calls)
    results = [Message("tool", "2", tool_call_id=two), Message("tool", "1", tool_call_id="theirs")]
    second = ask([*OPENING, first, *results])
    ask([OPENING[0], Message("user", "Summary."), second, Message("user", "Go on.")])
    trajectory = to_trajectory(finish(recorder, ["main", "subagent", "main", "main"]), "e")
    steps = trajectory["steps"]
    assert [(s["source"], s["message"][:8], "is_copied_context" in s) for s in steps] == [
        ("system", "Be brief", False),
        ("user", "Go.", False),
        ("agent", "ok", False),
        ("agent", "half way", False),
        ("system", "The cont", False),
        ("system", "Be brief", True),
        ("user", "Summary.", False),
        ("agent", "half way", True),
        ("user", "Go on.", False),
        ("agent", "done", False),
    ]
    [subagent] = trajectory["subagent_trajectories"]
    assert steps[2]["reasoning_content"] == "hm"
    assert steps[2]["observation"]["results"] == [
        {"subagent_trajectory_ref": [{"trajectory_id": subagent["trajectory_id"]}]},
        {"source_call_id": two, "content": "2"},
        {"source_call_id": one, "content": "1"},
    ]
    assert [step["message"] for step in subagent["steps"]] == ["Look.", "found"]
    assert trajectory["agent"]["tool_definitions"][0]["function"]["name"] == "run"
    assert (trajectory["extra"]["reward"], trajectory["extra"]["detail"]) == (0.5, "half")


def test_every_call_is_one_step_with_its_own_ids(renderer, tmp_path):
    episodes = [random_episode(renderer, seed) for seed in range(12)]
    assert export_trajectories(store(tmp_path / "run", episodes), tmp_path / "out") == 12
    for made, path in zip(episodes, sorted((tmp_path / "out/eval").iterdir()), strict=True):
        trajectory = json.loads(path.read_text())
        assert (trajectory["extra"]["task"], trajectory["agent"]["model_name"]) == (
            made.task,
            "tiny",
        )
        for call, step in zip(made.calls, sampled_steps(trajectory), strict=True):
            assert step["metrics"]["prompt_token_ids"] == call.prompt_ids
            assert step["metrics"]["completion_token_ids"] == call.sampled_ids
            assert step["metrics"]["logprobs"] == call.logprobs
            assert step["message"] == call.messages[-1].content and "is_copied_context" not in step
            assert (step in trajectory["steps"]) == (call.role == "main")


def test_an_export_overwrites_nothing_and_passes_over_an_unfinished_shard(tmp_path, caplog):
    run = store(tmp_path / "run", [episode(1.0)])
    zarr.create_group(run.shard("killed"))
    assert export_trajectories(run, tmp_path / "out") == 1 and "killed.zarr" in caplog.text
    with pytest.raises(InputError, match="not an empty folder"):
        export_trajectories(run, tmp_path / "out")
    with pytest.raises(InputError, match="not a run folder"):
        export_trajectories(RunFolder(tmp_path), tmp_path / "other")


@pytest.mark.slow
def test_harbors_own_models_accept_what_the_command_writes_without_jax(renderer, tmp_path):
    episodes = [random_episode(renderer, seed) for seed in range(100)]
    store(tmp_path / "run", [*episodes, Episode("t", "h", (), failure="no sandbox"), episode(0.0)])
    flags = f"--run_dir={tmp_path / 'run'}", "--format=atif", f"--out={tmp_path / 'out'}"
    done = whiffletree("export", *flags, PYTHONPROFILEIMPORTTIME="1")
    assert "102 trajectories" in done.stdout and " jax\n" not in done.stderr
    # Its trajectory models need only pydantic, which the API clients of the other tests bring.
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"
    subprocess.run([sys.executable, *install, tmp_path / "harbor", HARBOR], check=True)
    validate = """if True:
        import pathlib
        from harbor.models.trajectories import Trajectory
        paths = pathlib.Path("../out").rglob("*.json")
        print(len([Trajectory.model_validate_json(path.read_text()) for path in paths]))"""
    counted = subprocess.check_output([sys.executable, "-c", validate], cwd=tmp_path / "harbor")
    assert int(counted) == 102
