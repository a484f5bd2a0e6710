import pytest
from support import call, episode

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.shards import write_shard
from whiffletree.rollout.store.replay import StoredBatches
from whiffletree.rollout.store.run_folder import RunFolder


def folders(tmp_path):
    (tmp_path / "run").mkdir()
    return RunFolder(tmp_path / "source"), RunFolder(tmp_path / "run")


def served(source, name, task, reward=1.0):
    write_shard(source.shard(f"episode-{name}"), [episode(reward, call([1, 2], [3]), task=task)])


def test_served_episodes_are_grouped_by_task_and_keep_their_order_on_a_resume(tmp_path):
    source, run = folders(tmp_path)
    for name, task, reward in zip("bcdef", "xyxzy", (1.0, 1.0, 0.0, None, 0.0), strict=True):
        served(source, name, task, reward)

    def order():
        batches = StoredBatches(source, run, groups_per_step=1)
        assert batches.has_groups()
        return ["".join(each.task for each in batches.shard(n).episodes) for n in (1, 2, 3)]

    assert order() == ["xx", "yy", "xx"]
    run.metrics.append({"step": 1})
    served(source, "a", "w")
    assert order() == ["xx", "yy", "xx"]


def test_no_batch_comes_twice_unasked_and_a_longer_run_takes_what_the_source_gained(tmp_path):
    source, run = folders(tmp_path)
    served(source, "b", "x")
    with pytest.raises(InputError, match="only 1; pass --steps=1, or --repeat_shards"):
        StoredBatches(source, run, 1, needed=2)
    StoredBatches(source, run, 1, needed=1)
    run.metrics.append({"step": 1})
    served(source, "a", "y")
    batches = StoredBatches(source, run, 1, needed=2)
    assert [batches.shard(step).episodes[0].task for step in (1, 2)] == ["x", "y"]


def test_only_episodes_that_earn_enough_are_imitated(tmp_path):
    source, run = folders(tmp_path)
    for step, rewards in enumerate([(0.0, 0.5), (0.0, 1.0, None, 0.5)], 1):
        episodes = [episode(each, call([1, 2], [3 + n])) for n, each in enumerate(rewards)]
        write_shard(source.shard(f"step-{step:06}"), episodes)
    shard = StoredBatches(source, run, 1, 1, min_reward=1).shard(1)
    assert ([e.reward for e in shard.episodes], shard.tree.token.tolist()) == ([1], [1, 2, 4])
    assert len(StoredBatches(source, run, 1, 2, min_reward=0.5).shard(2).episodes) == 2
    with pytest.raises(InputError, match="no episodes that reach --sft_min_reward=2"):
        StoredBatches(source, run, 1, 1, min_reward=2)


def test_lone_episodes_are_no_groups_and_an_empty_marker_is_a_shard_still_being_written(tmp_path):
    source, run = folders(tmp_path)
    for name, task in zip("abc", "xyx", strict=True):
        served(source, name, task)
    (source.shard("episode-c") / "zarr.json").write_bytes(b"")
    batches = StoredBatches(source, run, groups_per_step=9)
    assert (len(batches.shard(1).episodes), batches.has_groups()) == (2, False)


def test_the_shards_of_discarded_steps_are_dropped(tmp_path):
    _, run = folders(tmp_path)
    for name in (
        "eval-base-000000",
        "eval-step-000001",
        "eval-final-000009",
        "step-000001",
        "step-000002",
    ):
        write_shard(run.shard(name), [episode(1.0)])
    run.discard_after(1)
    assert run.shard_names() == ["eval-base-000000", "eval-step-000001", "step-000001"]
