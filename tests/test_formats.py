"""What earlier releases stored still opens, and what later ones store is refused."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import optax
import pytest
import runs
import zarr
from jax.flatten_util import ravel_pytree
from runs import DATA, exported
from safetensors.numpy import load_file
from support import Silent

from whiffletree.engine.config import EvalConfig, TrainConfig
from whiffletree.engine.jobs.evaluate import evaluate
from whiffletree.engine.jobs.train import train
from whiffletree.engine.model.hf_io import abstract_decoder
from whiffletree.engine.model.hub import read_architecture
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.runtime.export import export_run
from whiffletree.engine.trainer import checkpoints
from whiffletree.engine.trainer.algorithms import initial_state
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.eval.reports import StoredEvaluation, logged_evaluations
from whiffletree.rollout.reader import read_sequences
from whiffletree.rollout.shards import FORMAT_VERSION, read_shard
from whiffletree.rollout.store.atif import export_trajectories
from whiffletree.rollout.store.replay import StoredBatches
from whiffletree.rollout.store.run_folder import RunFolder, flattened
from whiffletree.rollout.tasks import load_tasks
from whiffletree.tools.findings import print_findings
from whiffletree.tools.flags import parse

unpack = runs.unpack
VERSIONS = range(1, FORMAT_VERSION + 1)
NEWER = "format version 99 is not one that this whiffletree reads.*upgrade"


@pytest.fixture(params=VERSIONS)
def run(request, unpack):
    run = RunFolder(unpack(f"run_with_shards_{request.param}"))
    assert zarr.open_group(run.shard("step-000001")).attrs["format_version"] == request.param
    return run


def settings_of(run, *flags):
    return parse(TrainConfig, [f"--config={run.path / 'config.flags'}", *flags])


def shapes_of(run):
    mesh = make_mesh("data=1")
    model = abstract_decoder(read_architecture(run.export), mesh)
    return initial_state(model, settings_of(run), mesh)


def test_a_runs_flags_logs_and_shards_open_and_agree(run, tmp_path):
    stored, now = run.settings("train"), flattened(settings_of(run))
    assert {name for name in stored if now.get(name) != stored[name]} <= {"train_summaries"}
    [metrics], sequences = run.metrics.read(), list(read_sequences(run.path))
    assert metrics["reward_mean"] == np.mean([each.reward for each in sequences]) == 0.5
    assert metrics["sampled_tokens"] == sum(each.loss_mask.sum() for each in sequences)
    base, final = logged_evaluations(run)
    assert (base.stage, final.stage, final.gain.over) == ("base", "final", "base")
    assert StoredEvaluation(str(run.path)).report().pass_at_1 == final.pass_at_1 == 0.5
    assert export_trajectories(run, tmp_path / "atif") == 2 + 6 + 2


def test_a_checkpoint_opens_and_gives_the_export_that_was_stored(run, tmp_path):
    assert export_run(run, tmp_path / "again", "float32") == 1
    np.testing.assert_equal(load_file(tmp_path / "again/model.safetensors"), exported(run.path))
    stamp = json.loads((tmp_path / "again/whiffletree.json").read_text())
    assert stamp == {"format_version": 1, "step": 1}
    assert json.loads((tmp_path / "again/generation_config.json").read_text())["top_k"] > 50
    with checkpoints.Checkpoints(run.checkpoints) as stored:
        state = stored.state(1, shapes_of(run))
    assert optax.tree.get(state.adam, "count") == 1


@pytest.mark.parametrize("name", ["run_with_shards_2", "run_split_by_id"])
def test_the_optimisers_of_a_stored_checkpoint_are_restored_and_saved_again_alike(unpack, name):
    run = RunFolder(unpack(name))
    with checkpoints.Checkpoints(run.checkpoints) as stored:
        stored.save(2, state := stored.state(1, shapes_of(run)))
        assert stored._open(2)[1] == stored._open(1)[1] != {}  # each array's name and checksum
    for learner in filter(None, [state, state.critic]):
        mean, variance = (ravel_pytree(optax.tree.get(learner.adam, n))[0] for n in ("mu", "nu"))
        assert mean.any()
        np.testing.assert_allclose(variance, 0.02 * (mean / 0.1) ** 2, 1e-4)  # after one update


def test_a_shard_with_every_array_opens(unpack):
    shard = read_shard(unpack("every_array.zarr"))
    scored, failed = shard.episodes
    first, second = scored.calls
    assert (scored.reward, scored.detail, failed.failure) == (0.5, "half", "no sandbox")
    assert (second.prompt_ids, second.sampled_ids, second.follows) == ([1, 2, 3, 4, 5], [6], 0)
    assert (first.logprobs, shard.tree.rows.version.tolist()) == ([-0.5, -0.25], [0, 1, 1])
    assert (first.messages[0].content, first.tools[0].name) == ("Café?", "bash")
    assert np.frombuffer(second.routes, "<u2").tolist() == [6, 7, 8, 300]
    assert [(f.path, f.data, f.kind) for f in scored.files] == [
        ("a.txt", b"a\n", "file"),
        ("b", None, "deleted"),
    ]


def test_a_stored_order_of_batches_is_kept(run):
    shutil.copy(DATA / "batches.json", run.path)
    shutil.copytree(run.shard("eval-base-000000"), run.shard("step-000002"))
    assert len(StoredBatches(run, run, 1).shard(2).episodes) == 6


@pytest.mark.parametrize(
    "flag", ["--lora_rank=2", "--minibatches=2", "--train_roles=main", "--loss=a", "--advantage=a"]
)
def test_a_flag_that_an_old_run_lacks_cannot_change_how_it_trains(unpack, flag):
    run = RunFolder(unpack("run_with_shards_1"))
    with (
        pytest.raises(InputError, match=f"holds a run with {flag.partition('=')[0]}="),
        run.claimed("train", flattened(settings_of(run, flag)), ()),
    ):
        pass


@pytest.mark.slow
def test_a_run_resumes_from_its_own_flags(run):
    before, [first] = exported(run.path), run.metrics.read()
    assert train(settings_of(run, "--steps=2"), Silent())[-1].step == 2
    kept, second = run.metrics.read()
    assert kept == first and second["logprob_gap"] < 1e-4
    moved = max(abs(weight - before[name]).max() for name, weight in exported(run.path).items())
    assert 0 < moved < 0.02  # one step of Adam, at a rate of 0.01


def test_a_run_that_knew_tasks_by_id_keeps_its_split_and_then_knows_them_by_content(unpack):
    def resume(steps):
        train(settings_of(run, f"--steps={steps}"), Silent())

    def evaluated(name):
        return {each.task for each in read_shard(run.shard(name)).episodes}

    run, source = RunFolder(unpack("run_split_by_id")), Path("twins.py")
    assert flattened(settings_of(run)).items() >= run.settings().items()
    text, first = source.read_text(), exported(run.path)
    by_id = {task.id for task in load_tasks("twins.py:tasks", split_by_id=True).held_out}
    assert by_id != {task.id for task in load_tasks("twins.py:tasks").held_out}
    source.write_text(text.replace("t{n}", "task{n}"))
    with pytest.raises(InputError, match="other tasks"):
        resume(2)
    source.write_text(text)
    assert not (run.path / "tasks.sha256").read_text().startswith("content:")
    for steps in 2, 3:
        resume(steps)
        assert (run.path / "tasks.sha256").read_text().startswith("content:")
        assert evaluated(f"eval-final-{steps:06}") == evaluated("eval-base-000000") == by_id
    source.write_text(text.replace("Say", "Shout"))
    with pytest.raises(InputError, match="other tasks"):
        resume(4)
    export_run(run, run.export, "float32", step=1)
    np.testing.assert_equal(exported(run.path), first)


def test_a_run_and_an_evaluation_that_knew_tasks_by_id_open_whole(unpack, tmp_path):
    for name, episodes in ("run_split_by_id", 4 + 6 + 4), ("evaluation_by_ids", 6):
        run = RunFolder(unpack(name))
        assert export_trajectories(run, tmp_path / f"{name} as atif") == episodes
        stored = run.evaluations.read()[-1]
        logged, afresh = logged_evaluations(run)[-1], StoredEvaluation(name).report()
        assert msgspec.json.decode(msgspec.json.encode(logged))["pass_at_k"] == stored["pass_at_k"]
        assert afresh.pass_at_1 == logged.pass_at_1 == stored["pass_at_1"]
    assert flattened(parse(EvalConfig, [f"--config={name}/config.flags"])).items() >= (
        run.settings("evaluate").items()
    )


def test_a_comparison_with_an_evaluation_that_has_no_digests_says_that_it_went_by_ids(
    unpack, capsys
):
    def evaluate_again():
        flags = "--config=evaluation_by_ids/config.flags", "--against=evaluation_by_ids"
        print_findings(result := evaluate(parse(EvalConfig, flags), Silent()))
        assert result.comparison.pass_at_1.tasks == result.tasks
        return capsys.readouterr().out

    unpack("run_split_by_id")  # for its model and tasks
    run = RunFolder(unpack("evaluation_by_ids"))
    [first] = run.evaluations.read()
    assert "went by ids" in evaluate_again()
    assert "went by ids" not in evaluate_again()  # which is against the one before it
    assert run.evaluations.read()[0] == first


def test_a_newer_version_of_each_format_is_refused(unpack, tmp_path, monkeypatch):
    run = RunFolder(unpack("run_with_shards_2"))
    with checkpoints.Checkpoints(run.checkpoints) as stored, monkeypatch.context() as later:
        state = stored.state(1, shapes_of(run))
        later.setattr(checkpoints, "FORMAT_VERSION", 99)
        stored.save(2, state)
    with pytest.raises(InputError, match=f"checkpoints/2: {NEWER}"):
        export_run(run, tmp_path / "out", "float32")

    zarr.open_group(run.shard("step-000001")).attrs["format_version"] = 99
    with pytest.raises(InputError, match=f"step-000001.zarr: {NEWER}"):
        next(read_sequences(run.path))

    (run.export / "whiffletree.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=f"whiffletree.json: {NEWER}"):
        read_architecture(run.export)

    (run.path / "run.json").write_text('{"format_version": 99}')
    for opening in (
        lambda: next(read_sequences(run.path)),
        lambda: export_trajectories(run, tmp_path / "out"),
        lambda: export_run(run, tmp_path / "out", "float32"),
        lambda: StoredEvaluation(str(run.path)),
    ):
        with pytest.raises(InputError, match=f"run.json: {NEWER}"):
            opening()
