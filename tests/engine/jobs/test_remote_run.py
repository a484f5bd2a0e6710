import json
import signal
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from s3_server import holding_objects, s3_server, s3_url  # noqa: F401
from support import COMMAND, Silent, whiffletree

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.jobs.train import train
from whiffletree.engine.model.hub import locate
from whiffletree.engine.runtime.export import export_run
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.filesystem import names_in
from whiffletree.rollout.reader import read_sequences
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.tools.flags import parse

pytestmark = pytest.mark.slow

FLAGS = [
    *("--config=smoke", "--mesh=data=1", "--algorithm=sft", "--warm_start_steps=1"),
    *("--steps=4", "--eval_episodes=0", "--kl_weight=0.1", "--keep_shards=3"),
]


def untimed(run):
    return [{k: v for k, v in line.items() if "_second" not in k} for line in run.metrics.read()]


def weights(folder):
    return safetensors.numpy.load((folder / "model.safetensors").read_bytes())


def test_a_run_on_s3_is_killed_resumes_and_equals_the_local_one(s3_url, tmp_path):  # noqa: F811
    local, remote = RunFolder(tmp_path / "local"), RunFolder(s3_url)
    train(parse(TrainConfig, [*FLAGS, f"--run_dir={local.path}"]), Silent())
    flags = *FLAGS, f"--run_dir={s3_url}"
    with subprocess.Popen(
        [*COMMAND, "train", *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        said = []
        assert any(said.append(line) or "sft 3/4" in line for line in process.stderr), said
        process.send_signal(signal.SIGSTOP)
        try:
            with (
                pytest.raises(InputError, match="another process"),
                remote.claimed("train", {}, ()),
            ):
                pass
        finally:
            process.kill()
    resumed = whiffletree("train", *flags)
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming after step" in resumed.stderr
    assert "waiting" not in resumed.stderr
    assert f"{s3_url}/export" in resumed.stdout

    assert untimed(remote) == untimed(local)
    assert any(line["gradient_norm"] for line in untimed(remote))
    np.testing.assert_equal(weights(remote.export), weights(local.export))
    # A step that was logged but not saved when the kill came leaves its line among the discarded.
    only_remote = {".lease", "discarded-metrics.jsonl"}
    assert set(names_in(remote.path)) - only_remote == set(names_in(local.path)) - {".lock"}
    assert holding_objects(remote.checkpoints) == ["3", "4"]
    assert remote.shard_names() == ["step-000002", "step-000003", "step-000004"]
    ids = ([each.ids.tolist() for each in read_sequences(run.path)] for run in (remote, local))
    assert next(ids) == next(ids) != []

    assert export_run(remote, remote.path / "again", "float32") == 4
    np.testing.assert_equal(weights(remote.path / "again"), weights(local.export))
    assert json.loads((remote.path / "again/config.json").read_bytes())["dtype"] == "float32"
    np.testing.assert_equal(weights(locate(f"{s3_url}/export")), weights(local.export))
