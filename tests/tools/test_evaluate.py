import contextlib
import json
import logging
import re
import shutil
import subprocess
import sys
import time
import types
import urllib.request

import numpy as np
import pytest
import safetensors.numpy
from endpoints import completion, endpoint
from judges import judge
from runs import smoke
from support import COMMAND, read_lines

from whiffletree.engine.runtime.export import loadable
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.eval.behaviours import BEHAVIOURS
from whiffletree.rollout.execution.event_loop import open_event_loop
from whiffletree.rollout.reader import read_sequences
from whiffletree.rollout.shards import read_shard
from whiffletree.rollout.store.atif import to_trajectory
from whiffletree.tools import evaluate, report

SHARD = "shards/eval-base-000000.zarr"


@contextlib.contextmanager
def serving(server):
    with open_event_loop() as event_loop, event_loop.holding(server) as opened:
        yield opened


def knows_only_names(body):
    """Makes the folder, unless the tools are opaque: then it calls one that is not there."""
    if len(body["messages"]) > 2:
        return completion("Done.")
    offered = {each["function"]["name"] for each in body["tools"]}
    command = "mkdir " + body["messages"][1]["content"].split()[-1].rstrip(".")
    name = "terminal" if "terminal" in offered else "execute_bash"
    return completion("Plan: make it.", (name, {"command": command}))


@pytest.fixture
def verb(capsys, monkeypatch):
    """Runs a verb in this process, and leaves the log as it was."""
    for name in "handlers", "propagate":
        log = logging.getLogger("whiffletree")
        monkeypatch.setattr(log, name, getattr(log, name))

    def run(module, *flags):
        with contextlib.suppress(SystemExit):
            module.main(flags)
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def relayed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relayed") / "a run é"
    marks = json.dumps(dict.fromkeys(BEHAVIOURS, 4))
    with (
        serving(endpoint(knows_only_names)) as server,
        serving(judge(lambda work: marks)) as (judging, _),
    ):
        command = [
            *(sys.executable, "-X", "importtime", "-m", "whiffletree.tools.evaluate"),
            *("--config=smoke", "--model=nobody/no-model", f"--run_dir={folder}"),
            *(f"--endpoint={server.url}", "--endpoint_key_variable=MY_KEY"),
            *(f"--judge_url={judging.judge_url}", "--judge_model=j"),
            *("--eval_tasks=3", "--eval_episodes=54", "--attempts=2"),
        ]
        done = subprocess.run(command, capture_output=True, text=True, env={"MY_KEY": "s3cret"})
    assert done.returncode == 0, done.stderr[-999:]
    return types.SimpleNamespace(folder=folder, done=done, asked=server.asked)


def test_an_endpoint_is_evaluated_with_no_jax_no_tokenizer_and_no_stored_key(relayed):
    assert not re.search(r" (jax|transformers|tokenizers)\n", relayed.done.stderr)
    assert {each.headers["Authorization"] for each in relayed.asked} == {"Bearer s3cret"}
    files = [path for path in relayed.folder.rglob("*") if path.is_file()]
    assert not any(b"s3cret" in path.read_bytes() for path in files)

    [line] = read_lines(relayed.folder / "evaluations.jsonl")
    assert (line["episodes"], line["trainable"]) == (108, False)
    assert (line["pass_at_1"], line["pass_at_k"]["2"]["mean"]) == pytest.approx((2 / 3, 2 / 3))
    assert line["harnesses"][line["spread"]["worst"]]["calls"]["unknown_tool"] == 6
    for words in (
        "loses 100 points with opaque tool names",
        "no clear change with aliased tool names",
        "0 malformed, 36 to an unknown tool",
        "108 episodes, model-labelled by j",
        "not trainable",
    ):
        assert words in relayed.done.stdout


def test_its_transcripts_are_readable_but_nothing_trains_on_them(relayed, tmp_path):
    episode = read_shard(relayed.folder / SHARD).episodes[0]
    assert (episode.trainable, episode.calls[-1].messages[-1].content) == (False, "Done.")
    assert "token_ids" not in str(to_trajectory(episode, "name"))
    for place in relayed.folder, relayed.folder / SHARD:
        with pytest.raises(InputError, match=f"{place.name}: is not trainable"):
            next(read_sequences(place))
    with pytest.raises(InputError, match="a run é: is not trainable"):
        smoke(tmp_path, f"--shards={relayed.folder}", "--warm_start_steps=0")


def test_a_finished_run_is_reported_on_and_compared_without_sampling(relayed, smoke_run, verb):
    def reported(place, *flags):
        return json.loads(verb(report, f"--run_dir={place}", "--json", *flags).out)

    assert [reported(relayed.folder)] == read_lines(relayed.folder / "evaluations.jsonl")
    _, warm, final = read_lines(smoke_run[0] / "evaluations.jsonl")
    assert reported(smoke_run[0]) == final
    against = f"--against={smoke_run[0] / 'shards/eval-warm_start-000000.zarr'}"
    paired = reported(smoke_run[0], against)["comparison"]["pass_at_1"]
    assert (paired["before"], paired["change"]["low"]) == (warm["pass_at_1"], final["gain"]["low"])
    printed = verb(report, f"--run_dir={relayed.folder}", f"--against={relayed.folder}")
    assert re.search(r"tokens, both solved +3 +20.00 +20.00 +\+0.00 \(no interval", printed.out)
    assert "is of nobody/no-model" in printed.err
    assert "nobody/no-model: pass@1" in relayed.done.stderr


def test_lines_from_before_the_newer_fields_still_open(relayed, tmp_path, verb):
    shutil.copytree(relayed.folder, tmp_path, dirs_exist_ok=True)
    score = {"pass_at_1": 0.5, "low": 0, "high": 1, "reward_mean": 0.5, "episodes": 2}
    score["failed_episodes"] = 0
    line = score | {"stage": "base", "step": 0, "harnesses": {"00000": score}, "gain": None}
    (tmp_path / "evaluations.jsonl").write_text(json.dumps(line) + "\n")
    assert "loses 100 points" in verb(report, f"--run_dir={tmp_path}").out


def test_a_dead_endpoint_is_an_error_that_leaves_the_earlier_result(tmp_path, verb):
    with serving(endpoint(knows_only_names)) as server:
        flags = "--config=smoke", f"--endpoint={server.url}", f"--run_dir={tmp_path}", "--json"
        first = json.loads(verb(evaluate, *flags).out)
        again = json.loads(verb(evaluate, *flags, f"--against={tmp_path}").out)
    assert (first["comparison"], again["comparison"]["pass_at_1"]["change"]["mean"]) == (None, 0)
    printed = verb(evaluate, *flags)
    assert (printed.out, read_lines(tmp_path / "evaluations.jsonl")) == ("", [first, again])
    assert "16 of 16 episodes failed" in printed.err
    assert read_shard(tmp_path / SHARD).episodes and again["step"] == 1


def questions(path, answers):
    rows = [{"id": n, "question": f"Say {n}.", "answer": a} for n, a in enumerate(answers)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return f"--tasks={path}:held_out=all"


def says_yes(body):
    return completion("\\boxed{yes}")


def test_a_sorted_file_is_sampled_and_an_edited_one_is_not_compared(tmp_path, verb):
    with serving(endpoint(says_yes)) as server:
        flags = f"--endpoint={server.url}", "--model=m", "--harnesses=plain", "--eval_episodes=60"
        tasks = questions(tmp_path / "q.jsonl", ["yes"] * 100 + ["no"] * 100)
        printed = verb(evaluate, *flags, tasks, f"--run_dir={tmp_path / 'a'}")
        result = json.loads(verb(report, f"--run_dir={tmp_path / 'a'}", "--json").out)
        assert result["low"] < 0.5 < result["high"] and "60 of 200 held-out" in printed.out
        assert f"mean reward {result['pass_at_1']:.2f}" in printed.err
        assert "tools" not in server.asked[0].body and len(server.asked[0].body["messages"]) == 1

        questions(tmp_path / "q.jsonl", ["yes"] * 200)
        flags += tasks, f"--run_dir={tmp_path / 'b'}"
        assert "differ under the same ids" in verb(evaluate, *flags, f"--against={tmp_path}/a").err
        assert len(server.asked) == 60
        verb(evaluate, *flags)
    printed = verb(report, f"--run_dir={tmp_path / 'b'}", f"--against={tmp_path / 'a'}")
    assert "differ under the same ids" in printed.err and not printed.out


def test_each_source_is_scored_apart(tmp_path, verb):
    questions(tmp_path / "a.jsonl", ["yes"] * 3)
    (tmp_path / "b.csv").write_text("question,answer\nIs it?,no")
    mix = '[easy]\ntasks = "a.jsonl:held_out=all"\n[hard]\ntasks = "b.csv"\nheld_out = "all"'
    (tmp_path / "mix.toml").write_text(mix)
    with serving(endpoint(says_yes)) as server:
        flags = f"--endpoint={server.url}", "--model=m", "--harnesses=plain", "--eval_episodes=4"
        verb(evaluate, *flags, f"--tasks={tmp_path}/mix.toml", f"--run_dir={tmp_path}/run")
    printed = verb(report, f"--run_dir={tmp_path}/run").out
    assert re.search(r"easy +1.00 .* 3 .*\nhard +0.00 .* 1 ", printed)


def test_a_killed_evaluation_goes_on_from_the_episodes_that_it_finished(tmp_path):
    def dies_at_the_seventh(body):
        if len(server.asked) == 7:
            while len(list(tmp_path.glob("run/unfinished*/*.json"))) < 6:
                time.sleep(0.01)
            first.kill()
        return says_yes(body)

    with serving(endpoint(dies_at_the_seventh)) as server:
        command = [*COMMAND, "evaluate", f"--endpoint={server.url}", "--model=m", "--json"]
        command += ["--harnesses=plain", "--eval_episodes=10", "--concurrency=1"]
        command += [questions(tmp_path / "q.jsonl", ["yes"] * 10), f"--run_dir={tmp_path}/run"]
        first = subprocess.Popen(command)
        assert first.wait() == -9
        result = json.loads(subprocess.check_output(command))
    assert (result["episodes"], result["tasks"], len(server.asked)) == (10, 10, 11)
    assert not list(tmp_path.glob("run/unfinished*"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--against=.", "--against: .* not a run folder"),
        ("--gate_tasks=9", "there is no flag --gate_tasks"),
        ("--model=http://localhost/v1", "address as --endpoint"),
        ("--endpoint=localhost", "expected an address"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sampled(tmp_path, verb, flag, message):
    printed = verb(evaluate, "--config=smoke", f"--run_dir={tmp_path / 'run'}", flag)
    assert re.fullmatch(f"error: .*{message}.*\n", printed.err)
    assert not list(tmp_path.iterdir())


def test_a_flag_file_may_hold_the_flags_of_improve(tmp_path, verb):
    (file := tmp_path / "own.flags").write_text("--gate_tasks=9\n--unit=u\n--eval_episodes=0")
    assert "nothing to evaluate" in verb(evaluate, f"--config={file}").err


def weights_of(model):
    with loadable(str(model)) as folder:
        return safetensors.numpy.load_file(f"{folder}/model.safetensors")


def test_a_run_stands_for_its_latest_checkpoint_and_any_other_can_be_named(smoke_run):
    run = smoke_run[0]
    final, earlier = weights_of(run / "export"), weights_of(run / "checkpoints/0")
    np.testing.assert_equal(weights_of(run), final)
    assert any((earlier[name] != final[name]).any() for name in final)
    with pytest.raises(InputError, match="no such checkpoint; the run has 0, 1, 2, 3, 4"):
        weights_of(run / "checkpoints/7")


@pytest.mark.slow
def test_a_checkpoint_is_evaluated_as_its_run_evaluated_it(smoke_run, tmp_path, verb):
    model = smoke_run[0] / "checkpoints/0"
    flags = "--config=smoke", f"--model={model}", f"--run_dir={tmp_path}", "--json"
    warm_start = read_lines(smoke_run[0] / "evaluations.jsonl")[1]
    assert json.loads(verb(evaluate, *flags).out)["harnesses"] == warm_start["harnesses"]
    assert f"--model={model}\n" in (tmp_path / "config.flags").read_text()


@pytest.mark.slow
def test_our_own_serve_is_an_endpoint(smoke_run, tmp_path, verb, monkeypatch):
    flags = "--config=smoke", f"--model={smoke_run[0] / 'export'}", "--port=0", "--max_turns=999"
    command = [*COMMAND, "serve", *flags, f"--run_dir={tmp_path / 'served'}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            with urllib.request.urlopen(f"{url}/episodes", b"{}") as response:
                opened = json.load(response)
            monkeypatch.setenv("MY_KEY", opened["api_key"])
            flags = f"--endpoint={opened['base_url']}/v1", "--endpoint_key_variable=MY_KEY"
            # Seeds go by order of arrival, so it takes many episodes for one surely to pass.
            flags += "--eval_episodes=128", f"--run_dir={tmp_path / 'run'}"
            printed = verb(evaluate, "--config=smoke", *flags)
            with urllib.request.urlopen(f"{url}/episodes/{opened['id']}") as response:
                true_calls = json.load(response)["calls"]
        finally:
            server.terminate()
    assert "not trainable" in printed.out, printed.err
    episodes = read_shard(tmp_path / "run" / SHARD).episodes
    assert not any(each.failure for each in episodes)
    assert any(each.reward for each in episodes)
    counts = [(len(c.prompt_ids), len(c.sampled_ids)) for each in episodes for c in each.calls]
    assert sorted(counts) == sorted(
        (len(c["prompt_ids"]), len(c["sampled_ids"])) for c in true_calls
    )
