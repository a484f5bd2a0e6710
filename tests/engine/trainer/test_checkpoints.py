import shutil
import sys
import time
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from full_disk import on_a_small_disk
from support import SMALL, Silent

from whiffletree.engine.config import OptimiserConfig, TrainConfig
from whiffletree.engine.jobs.train import train
from whiffletree.engine.model.hf_io import abstract_decoder, random_decoder
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.trainer.checkpoints import Checkpoints
from whiffletree.engine.trainer.step import fresh_state
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.filesystem import COMMITTED, names_in
from whiffletree.rollout.reader import read_trees
from whiffletree.rollout.tasks.toy import colours
from whiffletree.tools.flags import parse

ONE = make_mesh("data=1")


@pytest.fixture(scope="module")
def state():
    return fresh_state(random_decoder(SMALL, ONE, 0), OptimiserConfig(), ONE)


@pytest.fixture(scope="module")
def saved(state, tmp_path_factory):
    with Checkpoints(folder := tmp_path_factory.mktemp("saved")) as checkpoints:
        checkpoints.save(1, state)
    shutil.copytree(folder / "1", folder / "2")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "checkpoints")


def assert_restores(checkpoints, step, state):
    found = checkpoints.state(
        step, fresh_state(abstract_decoder(SMALL, ONE), OptimiserConfig(), ONE)
    )
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(each)) for each in (found, state)))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:1000])


@pytest.mark.parametrize("damage", [flip, truncate, lambda path: path.unlink()])
def test_a_damaged_checkpoint_is_refused_with_the_way_back(folder, damage, caplog):
    files = (each for each in (folder / "2/weights").rglob("*") if each.is_file())
    damage(max(files, key=lambda each: each.stat().st_size))
    remedy = r"checkpoints/2: cannot be read; .* delete it to go back to step 1"
    with Checkpoints(folder) as checkpoints, pytest.raises(InputError, match=remedy) as raised:
        checkpoints.weights(checkpoints.latest, SMALL, ONE)
    assert "\n" not in str(raised.value)
    assert "Traceback" not in caplog.text


def test_what_a_kill_left_is_passed_over_and_cleared_by_the_next_save(folder, state, caplog):
    (folder / "2" / COMMITTED).unlink()
    shutil.copytree(folder / "2", folder / "0")
    shutil.copytree(folder / "1", folder / "3.orbax-checkpoint-tmp")
    (folder / "warm_start").mkdir()
    with Checkpoints(folder, keep=2) as checkpoints:
        assert checkpoints.latest == 1
        assert "checkpoints/2: it is not finished" in caplog.text
        assert len(names_in(folder)) == 5  # a reader removes nothing: another may be saving
        checkpoints.save(2, state)
        assert_restores(checkpoints, checkpoints.latest, state)
    assert names_in(folder) == ["1", "2", "warm_start"]


def test_a_save_that_fails_in_the_background_is_raised_and_prunes_nothing(
    folder, state, monkeypatch
):
    def break_off(temporary, **options):
        raise OSError("Read-only file system")

    monkeypatch.setattr("orbax.checkpoint._src.path.atomicity.on_commit_callback", break_off)
    with Checkpoints(folder, keep=1) as checkpoints:
        checkpoints.save(3, state)
        checkpoints._saving.exception()
        with pytest.raises(OSError, match=r"checkpoints/3: not saved.*Read-only file system"):
            checkpoints.check()
    assert names_in(folder) == ["1", "2"]


def test_a_save_that_takes_hours_finishes(tmp_path, state, monkeypatch):
    began_earlier = types.SimpleNamespace(time=lambda: time.time() - 5 * 3600)
    handler = "orbax.checkpoint.experimental.v1._src.handlers.pytree_handler"
    monkeypatch.setattr(f"{handler}.time", began_earlier)
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        assert_restores(checkpoints, checkpoints.latest, state)


@pytest.mark.slow
def test_a_full_disk_is_reported_in_one_line_and_the_last_checkpoint_stays(tmp_path):
    done = on_a_small_disk(tmp_path, "2m", sys.executable, __file__, tmp_path)
    assert done.stderr == ""
    assert done.stdout.splitlines() == [
        f"{tmp_path}/2: not saved; earlier checkpoints stay: No space left on device",
        "['1', 'filler']",
        "['2']",
    ]


@pytest.mark.slow
def test_a_resume_at_the_end_of_an_epoch_skips_no_data_and_no_step(tmp_path):
    def run(name, steps):
        flags = [
            *("--config=smoke", "--mesh=data=1", "--warm_start_steps=0", "--eval_episodes=0"),
            *("--groups_per_step=6", "--harnesses_per_task=1", "--group_size=2", "--max_turns=1"),
            *("--max_reply_tokens=4", f"--steps={steps}", f"--run_dir={tmp_path / name}"),
        ]
        train(parse(TrainConfig, flags), Silent())
        shards = read_trees(tmp_path / name)
        return [[(e.task, e.harness, e.calls) for e in shard.episodes] for shard in shards]

    epoch = run("resumed", 2)
    assert len({task for step in epoch for task, *_ in step}) == len(colours().train) == 2 * 6
    resumed = run("resumed", 4)
    assert len(resumed) == 4
    assert resumed == run("straight", 4)


def fill_the_disk_between_saves(folder):
    state = fresh_state(random_decoder(SMALL, ONE, 0), OptimiserConfig(), ONE)
    with Checkpoints(folder, keep=1) as checkpoints:
        checkpoints.save(1, state)
        checkpoints.wait()
        (folder / "filler").write_bytes(bytes(shutil.disk_usage(folder).free - 50_000))
        try:
            checkpoints.save(2, state)
            checkpoints.wait()
        except OSError as error:
            print(error)
        print(names_in(folder))
        assert_restores(checkpoints, checkpoints.latest, state)
        (folder / "filler").unlink()
        checkpoints.save(2, state)
    print(names_in(folder))


if __name__ == "__main__":
    fill_the_disk_between_saves(Path(sys.argv[1]))
