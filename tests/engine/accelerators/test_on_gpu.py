import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from support import read_lines, whiffletree

from whiffletree.engine.model.tiny import make_tiny_model

_BARE = """import sys
sys.modules.update(datasets=None, math_verify=None)  # a GPU machine's image may lack them
from whiffletree.tools.cli import main
main()"""


def the_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("there is no GPU")
    return jax.devices()[0]


@pytest.mark.parametrize(
    "platform",
    [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)],
)
def test_a_run_samples_updates_saves_resumes_and_exports_in_bfloat16(platform, tmp_path):
    on_hopper = platform == "cuda" and the_gpu().compute_capability == "9.0"
    model, run = tmp_path / "model", tmp_path / "run"
    model.mkdir()
    make_tiny_model(model, head_dim=64, num_attention_heads=2, num_key_value_heads=1)

    def train(steps):
        flags = f"--model={model}", f"--run_dir={run}", f"--steps={steps}", "--eval_episodes=0"
        flags += "--mesh=data=1", "--dtype=bfloat16"
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        environment |= {"JAX_PLATFORMS": "cpu"} if platform == "cpu" else {}
        command = sys.executable, "-c", _BARE, "train", "--config=smoke", *flags
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr
        assert "in bfloat16" in done.stderr
        assert f"Tree attention: {'hopper' if on_hopper else 'xla'}" in done.stderr
        return done.stderr, safetensors.numpy.load_file(run / "export/model.safetensors")

    _, first = train(2)
    before = read_lines(run / "metrics.jsonl")
    said, second = train(4)
    metrics = read_lines(run / "metrics.jsonl")
    assert "Resuming after step 2" in said
    assert ([line["step"] for line in metrics], metrics[:2]) == ([1, 2, 3, 4], before)
    assert all(any(line["gradient_norm"] for line in part) for part in (before, metrics[2:]))
    for line in metrics:
        assert line["failed_episodes"] == line["skipped_updates"] == 0
        assert line["logprob_gap"] < 0.01
    assert first.keys() == safetensors.numpy.load_file(model / "model.safetensors").keys()
    for name, weight in second.items():
        assert 0 < np.abs(weight - first[name]).max() < 0.01, name


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention", "experts"])
def test_a_benchmark_runs_at_full_size_and_its_two_sides_agree(name):
    the_gpu()
    done = whiffletree("bench", f"--only={name}", "--json")
    assert done.returncode == 0, done.stderr
    assert all(row["ratio"] for row in json.loads(done.stdout)), done.stdout
