from support import call, episode

from whiffletree.rollout.run_folder import RunFolder
from whiffletree.rollout.shards import write_shard
from whiffletree.rollout.stored import StoredBatches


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
