import collections
import subprocess
import sys

import numpy as np
import pytest
from support import call, episode, random_episodes

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.reader import Filters, read_sequences, read_trees
from whiffletree.rollout.shards import write_shard
from whiffletree.rollout.store.atif import export_trajectories
from whiffletree.rollout.store.run_folder import RunFolder


def stored(tmp_path, *episodes):
    write_shard(tmp_path / "s.zarr", episodes)
    return tmp_path / "s.zarr"


def masked(sequence):
    return sequence.ids[sequence.loss_mask].tolist()


@pytest.mark.parametrize("seed", range(4))
def test_each_sampled_token_is_masked_in_once_after_its_own_context(tmp_path, seed):
    episodes = random_episodes(seed, groups=10, alphabet=2)
    sampled = collections.Counter(
        (number, e.reward, (*c.prompt_ids, *c.sampled_ids[: at + 1]), logprob)
        for number, e in enumerate(episodes)
        for c in e.calls
        for at, logprob in enumerate(c.logprobs)
    )
    shard = stored(tmp_path, *episodes)
    for per in "leaf", "call":
        assert sampled == collections.Counter(
            (s.episode, s.reward, tuple(s.ids[: at + 1].tolist()), s.logprobs.item(at))
            for s in read_sequences(shard, per)
            for at in np.flatnonzero(s.loss_mask)
        )


def test_turns_that_append_share_a_sequence_and_a_reply_sampled_twice_does_not(tmp_path):
    branching = episode(1, call([1], [2]), call([1, 2, 3], [4]), call([1, 2, 5], [6]))
    shard = stored(tmp_path, branching, episode(0, call([1], [2, 3]), call([1], [2]), task="u"))
    leaves = list(read_sequences(shard))
    assert [(each.task, each.ids.tolist(), masked(each)) for each in leaves] == [
        ("t", [1, 2, 3, 4], [2, 4]),
        ("t", [1, 2, 5, 6], [6]),
        ("u", [1, 2, 3], [2, 3]),
        ("u", [1, 2], [2]),
    ]
    assert leaves[0].versions.tolist() == [-1, 0, -1, 0]
    assert len(list(read_sequences(shard, "call"))) == 5


def test_filters_and_failures_decide_what_is_trained(tmp_path):
    titled = episode(1, call([1], [2]), call([7], [8], role="title"))
    shard = stored(tmp_path, episode(None, call([1], [3])), titled)
    [tree] = read_trees(shard)
    assert tree.row_trained.tolist() == [False, True, False]
    assert tree.row_episode.tolist() == [0, 1, 1]
    assert list(map(masked, read_sequences(shard))) == [[2]]
    both = Filters(train_roles="main,title")
    assert list(map(masked, read_sequences(shard, filters=both))) == [[2], [8]]


def test_a_run_gives_its_training_shards_unless_others_are_asked_for(tmp_path):
    with (run := RunFolder(tmp_path)).claimed("train", {}, ()):
        for name in "step-000002", "eval-base-000000", "step-000001":
            write_shard(run.shard(name), [episode(1)])
    assert [each.name for each in read_trees(str(tmp_path))] == ["step-000001", "step-000002"]
    assert [each.name for each in read_trees(tmp_path, stages=["eval"])] == ["eval-base-000000"]
    with pytest.raises(InputError, match=r"only of \['eval', 'step'\]"):
        next(read_trees(tmp_path, stages=["steps"]))
    with pytest.raises(InputError, match="not a run folder"):
        next(read_trees(tmp_path / "shards"))


def test_a_run_trained_on_another_runs_shards_names_that_run(tmp_path, caplog):
    with (run := RunFolder(tmp_path / "run")).claimed("train", {"shards": "runs/source"}, ()):
        with pytest.raises(InputError, match="its batches are in runs/source"):
            next(read_trees(run.path))
        with pytest.raises(InputError, match="its batches are in runs/source"):
            export_trajectories(run, tmp_path / "none")
        write_shard(run.shard("eval-base-000000"), [episode(1)])
    assert len(list(read_trees(run.path, stages=["eval"]))) == 1
    assert export_trajectories(run, tmp_path / "some") == 1
    assert "its batches are in runs/source" in caplog.text


def test_the_reader_loads_no_jax():
    code = "import sys, whiffletree.rollout.reader; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
