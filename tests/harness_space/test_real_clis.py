"""The real CLIs, in real sandboxes, behind the real proxy and SmolLM2's tokenizer."""

import asyncio
import dataclasses
import json
import os
import subprocess

import jax
import numpy as np
import pytest
from clis import PROMPT, TASK, Actor, goodbye, play, runner, shell, solution
from msgspec.structs import replace
from runs import smoke
from support import COMMAND, SMALL, SMOLLM, demonstrate, read_lines, tool_call, whiffletree

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.model.hf_io import random_decoder
from whiffletree.engine.model.hub import locate
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.runtime.preflight import checked_tasks
from whiffletree.engine.trainer.advantages import group_advantages, trained_rows
from whiffletree.engine.trainer.algorithms import initial_state, learn
from whiffletree.harness_space.actions import File, Shell
from whiffletree.harness_space.clis.installing import install
from whiffletree.harness_space.clis.launcher import Cli
from whiffletree.harness_space.clis.preset import SHIPPED
from whiffletree.harness_space.selection import select_harnesses
from whiffletree.proxy.errors import InfrastructureError, InputError
from whiffletree.proxy.rendering.renderer import Renderer
from whiffletree.proxy.sampler import ScriptedSampler
from whiffletree.proxy.server import Proxy
from whiffletree.rollout.episode import are_tied
from whiffletree.rollout.eval.batch_metrics import batch_metrics
from whiffletree.rollout.execution.runner import Job
from whiffletree.rollout.sandboxes import Container
from whiffletree.rollout.shards import read_shard, write_shard
from whiffletree.rollout.task import Verdict
from whiffletree.rollout.tree import build_tree
from whiffletree.tools.flags import parse

pytestmark = pytest.mark.slow
SUMMARIES = {
    "Tool calls will be REJECTED": [
        "<summary>CRITICAL: Respond with TEXT ONLY. Counted.</summary>"
    ],
    "CONTEXT CHECKPOINT COMPACTION": ["Counted."],
    "context summarization": ["Counted."],
}


@pytest.fixture(scope="module")
def smollm():
    return Renderer.load(locate(SMOLLM))


def cli(name):
    [harness] = select_harnesses(name)
    if name != "00000":
        install(harness.preset)
    return harness


def roles(episode):
    return [call.role for call in episode.calls]


def test_all_five_solve_a_task_in_one_batch_that_is_stored_exactly_and_trained(smollm, tmp_path):
    names = (*SHIPPED, "00000")
    scripts = [(name, lines) for name in names for lines in (solution(name), [goodbye(name)])]
    actors = [Actor(smollm, lines) for _, lines in scripts]

    async def batch():
        async with runner(smollm).opened() as run:
            pairs = zip(harnesses, actors, strict=True)
            return await asyncio.gather(*(run(Job(TASK, h, 0), actor) for h, actor in pairs))

    harnesses = [cli(name) for name, _ in scripts]
    write_shard(tmp_path / "batch.zarr", asyncio.run(batch()))
    shard = read_shard(tmp_path / "batch.zarr")
    outcomes = [(e.harness, e.reward, e.ending, len(e.calls)) for e in shard.episodes]
    assert outcomes == [(n, r, "finished", c) for n in names for r, c in ((1, 3), (0, 1))]
    for episode, actor in zip(shard.episodes, actors, strict=True):
        assert [(call.prompt_ids, call.sampled_ids) for call in episode.calls] == actor.exchanges
        assert PROMPT in smollm.text(episode.calls[0].prompt_ids)
        assert [(call.role, call.fork) for call in episode.calls] == [("main", None)] * len(
            actor.exchanges
        )
    for episode in shard.episodes[::2]:
        first, _, last = episode.calls
        assert first.sampled_ids != smollm.tokenizer.encode(smollm.text(first.sampled_ids))
        known = first.prompt_ids + first.sampled_ids
        assert last.prompt_ids[: len(known)] == known
        assert "quince" in smollm.text(last.prompt_ids[len(known) :])
        assert episode.detail == "All done."
    assert batch_metrics(shard)["roles"] == {"main": 24}

    settings, mesh = parse(TrainConfig, ["--max_context=4096"]), make_mesh("data=1")
    rows = trained_rows(shard, settings.objective)
    np.testing.assert_allclose(group_advantages(shard, rows, settings.objective), [1, -1] * 6, 1e-4)
    architecture = dataclasses.replace(SMALL, vocab_size=len(smollm.tokenizer))
    model = random_decoder(architecture, mesh, 0)
    before = jax.tree.map(np.array, jax.tree.leaves(model))
    # The script's log-probs are far above a random model's, which would weigh its rows down to 0.
    shard.tree.rows.logprob[:] = -np.log(architecture.vocab_size)
    state, metrics = learn(initial_state(model, settings, mesh), shard, 1, None, settings, mesh)
    assert metrics["gradient_norm"] > 0
    assert all((a != b).any() for a, b in zip(before, jax.tree.leaves(state.model), strict=True))


async def is_loud_and_said(sandbox, last_message):
    return Verdict(float(await sandbox.read("a/loud.txt") == b"QUINCE!\n" and last_message == "8"))


REFERENCE = (
    File("write", "a/loud.txt", "it's $WORD!\n"),
    Shell("cd a && ls"),
    File("edit", "a/loud.txt", "QUINCE", "it's $WORD"),
    Shell("wc -c < a/loud.txt"),
)
SHOUT = replace(TASK, reference=(Shell("tr a-z A-Z < word.txt > loud.txt"),))


@pytest.mark.parametrize("name", SHIPPED)
def test_a_reference_passes_through_each_cli_and_is_cached(smollm, name, demonstration_cache):
    task = replace(SHOUT, reference=REFERENCE + SHOUT.reference)
    [episode] = demonstrate(full := runner(smollm, "full"), [Job(task, cli(name), 0)])
    assert (episode.failure, episode.ending, roles(episode).count("main")) == (None, "finished", 6)
    assert ("title" in roles(episode)) == (name == "opencode")
    assert {file.path: file.data for file in episode.files}["a/loud.txt"] == b"QUINCE!\n"
    [stored] = demonstration_cache.iterdir()
    written = stored.stat().st_ino
    assert demonstrate(full, [Job(task, cli(name), 1)]) == [episode]
    assert stored.stat().st_ino == written


def test_a_demonstration_has_the_ids_that_rl_would_see(smollm, demonstration_cache):
    harness = cli("claude-code")
    answered = replace(TASK, reference=REFERENCE, verifier=is_loud_and_said)
    other = replace(SHOUT, prompt="Shout.")
    shown, beside = demonstrate(runner(smollm), [Job(t, harness, 0) for t in (answered, other)])
    assert (shown.reward, beside.reward) == (1, 1)
    assert smollm.text(beside.calls[0].sampled_ids) == (
        shell("claude-code", SHOUT.reference[0].command) + "<|im_end|>"
    )
    policy = ScriptedSampler(call.sampled_ids for call in shown.calls)
    [sampled] = runner(smollm).sample([Job(answered, harness, 0)], policy)
    assert sampled.calls == shown.calls
    tree = build_tree([shown.calls[0], beside.calls[0]])
    assert len(tree.token) < 1.25 * len(shown.calls[0].prompt_ids)


def test_a_demonstration_in_a_cli_is_kept_only_if_it_passes(smollm, demonstration_cache):
    harness = cli("claude-code")
    misnamed = replace(harness.preset.demonstration, tool="bash")
    wrong = Cli(replace(harness.preset, demonstration=misnamed), "wrong.toml")

    async def half(sandbox, last_message):
        return Verdict(0.5)

    partial = replace(SHOUT, verifier=half)
    jobs = [Job(SHOUT, harness, 0), Job(partial, wrong, 0), Job(partial, harness, 0)]
    [cut] = demonstrate(runner(smollm, max_turns=1), jobs[:1])
    assert (cut.reward, cut.ending) == (1, "max_turns")
    causes = [each.failure for each in demonstrate(runner(smollm), jobs[1:])]
    assert "fits none of the tools of claude-code" in causes[0] and "scores 0.5" in causes[1]
    assert len([*demonstration_cache.iterdir()]) == 1


@pytest.mark.parametrize(
    ("name", "command", "cause"),
    [
        ("claude-code", "echo '\x1b'", "contains control characters"),
        ("codex", "rm -f absent", "rm -f style commands are not permitted"),
        ("openclaw", "/approve 1 allow-once", "cannot run /approve"),
    ],
)
def test_a_call_that_the_cli_refuses_is_not_imitated_though_the_task_is_solved(
    smollm, name, command, cause, demonstration_cache
):
    refused = replace(SHOUT, reference=(Shell(command), *SHOUT.reference))
    usual = File("write", "dos.txt", "a\r\n"), Shell("ls absent"), *SHOUT.reference
    jobs = [Job(each, cli(name), 0) for each in (refused, replace(SHOUT, reference=usual))]
    dropped, kept = demonstrate(runner(smollm), jobs)
    assert f"a call that {name} refuses" in dropped.failure and cause in dropped.failure
    assert (kept.reward, {f.path: f.data for f in kept.files}["dos.txt"]) == (1, b"a\r\n")


def test_a_preset_that_cannot_demonstrate_is_named_before_the_model_is_read(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("WHIFFLETREE_CLIS", str(tmp_path))
    (preset := tmp_path / "a.toml").write_text('id = "a"\ncommand = "a"')
    flags = "--sandbox=bubblewrap", "--install_clis", f"--model={tmp_path}/absent"
    with pytest.raises(InputError, match=r"a.toml: has no \[demonstration\]"):
        smoke(tmp_path / "run", *flags, f"--harnesses={preset}")
    with pytest.raises(InputError, match="absent"):
        smoke(tmp_path / "run", *flags, f"--harnesses={preset},00000")
    assert "SFT leaves this CLI out" in caplog.text


@pytest.mark.parametrize("name", ["claude-code", "codex", "opencode"])
def test_a_compaction_is_recognised_and_the_work_goes_on(smollm, name):
    long_outputs = [shell(name, f"seq {n}000 {n}400") for n in range(1, 7)]
    actor = Actor(smollm, long_outputs + solution(name)[1:], SUMMARIES)
    episode = play(cli(name), actor, max_context=12000, max_reply_tokens=512)
    assert (episode.reward, episode.ending, roles(episode).count("main")) == (1, "finished", 8)
    after = episode.calls[roles(episode).index("summary") :]
    assert "compacted" in [call.fork for call in after if call.role == "main"]


def test_an_overflow_makes_claude_code_compact(smollm):
    name = "claude-code"
    # Digits are a token each, so the last output is far longer than Claude Code reckons.
    outputs = [shell(name, f"seq 1000 {last}") for last in (1500, 1010, 1010, 2600)]
    episode = play(
        cli(name), Actor(smollm, outputs + solution(name)[1:], SUMMARIES), max_context=11000
    )
    assert (episode.reward, episode.ending) == (1, "finished")
    assert "summary" in roles(episode)


@pytest.mark.parametrize(
    ("name", "tool", "arguments"),
    [
        ("claude-code", "Agent", {"prompt": "Fetch the zebra.", "description": "Fetch"}),
        ("codex", "multi_agent_v1.spawn_agent", {"message": "Fetch the zebra."}),
        (
            "opencode",
            "task",
            {"prompt": "Fetch the zebra.", "description": "Fetch", "subagent_type": "general"},
        ),
    ],
)
def test_subagents_and_titles_are_told_from_the_main_agent(smollm, name, tool, arguments):
    wait = shell(name, "for n in $(seq 80); do test -e zebra && break; sleep 0.1; done")
    cues = {
        "title generator": ["A title"],
        "\nFetch the zebra.": [shell(name, "touch zebra"), "Ok"],
    }
    actor = Actor(smollm, [tool_call(tool, **arguments), wait, *solution(name)[1:]], cues)
    episode = play(cli(name), actor, prompts="full")
    assert episode.reward == 1
    for call in episode.calls:
        prompt = smollm.text(call.prompt_ids)
        expected = [
            role for cue, role in zip(cues, ("title", "subagent"), strict=True) if cue in prompt
        ]
        assert [call.role] == (expected or ["main"])
    assert set(roles(episode)) == {"main", "subagent"} | (
        {"title"} if name == "opencode" else set()
    )


def test_a_reply_that_a_cli_gave_up_on_is_stored_but_not_as_main(smollm):
    harness = cli("claude-code")
    impatient = harness.preset.environment | {"API_TIMEOUT_MS": "1500"}
    harness = Cli(replace(harness.preset, environment=impatient), harness.spec)

    class SlowAtFirst(Actor):
        asked_again = None

        async def sample(self, request):
            if self.asked_again is None:
                self.asked_again = asyncio.Event()
                await self.asked_again.wait()
                return await Actor(smollm, ["Too late."]).sample(request)
            self.asked_again.set()
            return await super().sample(request)

    episode = play(harness, SlowAtFirst(smollm, solution("claude-code")))
    assert (episode.reward, sorted(roles(episode))) == (1, ["main"] * 3 + ["undelivered"])
    [orphan] = [call for call in episode.calls if call.role == "undelivered"]
    assert orphan.messages[-1].content == "Too late."


def test_a_malformed_call_is_kept_and_the_cli_carries_on(smollm):
    name, broken = (
        "mini-swe-agent",
        '<tool_call>{"name": "bash", "arguments": {"command": </tool_call>',
    )
    episode = play(cli(name), Actor(smollm, [broken, *solution(name)]))
    assert (episode.reward, roles(episode)) == (1, ["main"] * 4)
    assert [call.fork for call in episode.calls] == [None, "reply_dropped", None, None]
    assert smollm.text(episode.calls[0].sampled_ids).startswith(broken)


def test_mini_swe_agent_has_the_same_episode_with_and_without_litellm(smollm):
    direct = cli(name := "mini-swe-agent")
    arguments, _ = direct.preset.small.arguments.split(" --model-class")
    small = replace(direct.preset.small, arguments=arguments)
    lines = ["No call.", tool_call("ls"), tool_call("bash", cmd="é"), *solution(name)[:2]]
    lines += [shell(name, "false") + shell(name, "seq 9999")]
    ours, theirs = (
        play(each, Actor(smollm, [lines[3], *lines[:2], lines[3], *lines[2:]]), max_context=4096)
        for each in (direct, Cli(replace(direct.preset, small=small), name))
    )
    assert ours == theirs
    assert (ours.reward, ours.ending, len(ours.calls)) == (1, "max_context", 8)


def test_an_echo_that_claude_code_edited_forks_with_its_cause(smollm):
    lines = [shell("claude-code", "cd /workspace && ls"), *solution("claude-code")[1:]]
    episode = play(cli("claude-code"), Actor(smollm, lines))
    assert [call.fork for call in episode.calls] == [None, "reply_edited", None]


@pytest.mark.parametrize("name", ["claude-code", "codex"])
def test_a_cli_is_stopped_at_its_budget_and_scored(smollm, name):
    episode = play(cli(name), Actor(smollm, solution(name)[1:2]), max_turns=2)
    assert (episode.reward, episode.ending, len(episode.calls)) == (1, "max_turns", 2)


def test_a_cli_past_its_deadline_is_dead_before_the_verifier_runs(smollm):
    async def is_still(sandbox, last_message):
        outcome = await sandbox.run("a=$(wc -l < busy); sleep 0.5; test $a = $(wc -l < busy)")
        return Verdict(float(outcome.exit_code == 0 and await sandbox.read("busy") != b""))

    busy = shell(
        "claude-code", "setsid bash -c 'while :; do echo >> busy; sleep 0.1; done' & sleep 99"
    )
    task = replace(TASK, verifier=is_still)
    episode = play(cli("claude-code"), Actor(smollm, [busy]), task, episode_seconds=10)
    assert (episode.reward, episode.ending) == (1, "episode_seconds")


SNOOP = """\
import json, os, socket, urllib.error, urllib.request
base, key = os.environ["BASE"], os.environ["KEY"]
def status(url, body=None):
    request = urllib.request.Request(url, body, {"Authorization": "Bearer " + key})
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code
origin = base.partition("/e/")[0]
hello = json.dumps({"messages": [{"role": "user", "content": input()}]}).encode()
json.dump({
    "own": status(base + "/v1/chat/completions", hello),
    "other": status(origin + "/e/" + open("other").read() + "/v1/models"),
    "control": status(origin + "/episodes", b"{}"),
    "interfaces": [name for _, name in socket.if_nameindex()],
    "variables": sorted(os.environ),
    "writable": os.access("$CLI", os.W_OK),
}, open("seen.json", "w"))
"""


def test_a_users_own_cli_reaches_its_episode_and_nothing_else(smollm, tmp_path, monkeypatch):
    monkeypatch.setenv("WHIFFLETREE_CLIS", str(tmp_path / "clis é"))
    monkeypatch.setenv("HOST_SECRET", "dummy")
    (preset := tmp_path / "my cli.toml").write_text(
        'id = "snoop"\ninstall = "echo made > made"\n'
        'command = "test -e $CLI/made && python3 $FILES/snoop.py"\n'
        'environment = {BASE = "$BASE_URL", KEY = "$API_KEY"}\n'
        f"files.'snoop.py' = '''{SNOOP}'''"
    )
    assert whiffletree("install", f"--harnesses={preset}").returncode == 0
    [harness], open_episode = select_harnesses(str(preset)), Proxy.open

    class BesideAnother(Cli):
        async def run(self, prompt, sandbox, *rest):
            await sandbox.write("other", others[0].id.encode())
            return await super().run(prompt, sandbox, *rest)

    def open_two(proxy, recorder):
        others.append(open_episode(proxy, recorder))
        return open_episode(proxy, recorder)

    async def report(sandbox, last_message):
        return Verdict(0, (await sandbox.read("seen.json")).decode())

    others = []
    monkeypatch.setattr(Proxy, "open", open_two)
    snoop = BesideAnother(harness.preset, harness.spec)
    episode = play(snoop, Actor(smollm, ["Hi."]), replace(TASK, verifier=report))
    assert episode.failure is None
    seen = json.loads(episode.detail)
    assert "HOST_SECRET" not in seen.pop("variables")
    assert seen == {
        "own": 200,
        "other": 401,
        "control": 404,
        "interfaces": ["lo"],
        "writable": False,
    }


def test_a_failed_install_or_start_names_its_cause(smollm, tmp_path, monkeypatch):
    monkeypatch.setenv("WHIFFLETREE_CLIS", str(tmp_path))
    (preset := tmp_path / "a.toml").write_text('id = "a"\ncommand = "a"\ninstall = "ls absent"')
    with pytest.raises(InfrastructureError, match=r"exited with 2: .*absent"):
        cli(str(preset))
    preset.write_text('id = "a"\ncommand = "no-such-program"')
    episode = play(cli(str(preset)), Actor(smollm, ["Hi."]))
    assert "no-such-program: command not found" in episode.failure
    preset.write_text('id = "a"\ncommand = "echo Please log in."')
    episode = play(cli(str(preset)), Actor(smollm, ["Hi."]))
    assert "a exited with 0: Please log in." in episode.failure


def test_a_run_installs_a_cli_only_when_asked_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WHIFFLETREE_CLIS", str(tmp_path))
    (preset := tmp_path / "a.toml").write_text('id = "a"\ncommand = "a"\ninstall = "echo >>../ran"')
    harnesses, flags = select_harnesses(f"{preset},00000"), ["--sandbox=bubblewrap"]
    with pytest.raises(InputError, match="a is not installed"):
        checked_tasks(parse(TrainConfig, ["--config=smoke", *flags]), harnesses)
    for _ in range(2):
        checked_tasks(parse(TrainConfig, ["--config=smoke", *flags, "--install_clis"]), harnesses)
    assert (tmp_path / "ran").read_text() == "\n"


@pytest.mark.parametrize("name", SHIPPED)
def test_each_runs_in_docker_from_its_mount(smollm, glibc_image, name, demonstration_cache):
    reference = File("read", "word.txt"), *SHOUT.reference
    task = replace(TASK, container=Container(image=glibc_image), reference=reference)
    [episode] = demonstrate(runner(smollm, sandbox="docker"), [Job(task, cli(name), 0)])
    assert (episode.reward, episode.failure, roles(episode)) == (1, None, ["main"] * 3)


@pytest.mark.skipif(not os.environ.get("WHIFFLETREE_LONG"), reason="WHIFFLETREE_LONG is unset")
def test_all_five_give_a_scored_episode_with_the_real_model(tmp_path):
    for name in SHIPPED:
        cli(name)
    flags = "--config=quickstart", "--sandbox=bubblewrap", "--harnesses=external"
    done = whiffletree("evaluate", *flags, "--eval_episodes=5", f"--run_dir={tmp_path}")
    assert done.returncode == 0, done.stderr
    [result] = read_lines(tmp_path / "evaluations.jsonl")
    scored = {name: each["episodes"] for name, each in result["harnesses"].items()}
    assert scored == dict.fromkeys(SHIPPED, 1)


@pytest.mark.skipif(not os.environ.get("WHIFFLETREE_LONG"), reason="WHIFFLETREE_LONG is unset")
def test_a_warm_start_through_each_cli_gives_it_groups_with_mixed_rewards(tmp_path):
    flags = "--config=quickstart", "--sandbox=bubblewrap", "--install_clis", "--max_turns=1"
    warm = "--harnesses=external", "--demonstrations_per_step=5", "--steps=0", "--eval_episodes=0"
    warm += "--warm_start_steps=8", "--remat=true", f"--run_dir={tmp_path}/warm"
    subprocess.run([*COMMAND, "train", *flags, *warm], check=True)
    tied = set(SHIPPED)
    # Some CLIs are slow to start, so each is given groups only until one has mixed rewards.
    for seed in range(1, 7):
        groups = f"--groups_per_step={len(tied)}", f"--harnesses_per_task={len(tied)}"
        groups += f"--harnesses={','.join(sorted(tied))}", "--pairing=batch", "--group_size=4"
        run = f"--model={tmp_path}/warm/export", f"--run_dir={tmp_path}/{seed}", f"--seed={seed}"
        subprocess.run([*COMMAND, "collect", *flags, *groups, *run, "--steps=1"], check=True)
        episodes = read_shard(tmp_path / f"{seed}/shards/step-000001.zarr").episodes
        rewards = {
            n: [e.reward for e in episodes if e.harness == n and not e.failure] for n in tied
        }
        print(rewards)
        if not (tied := {name for name in tied if are_tied(rewards[name])}):
            break
    assert not tied
