"""Runs that meet prompts that are too long, verifiers that break, or too few stored batches."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import runs
from runs import brief

from whiffletree.proxy.errors import InfrastructureError, InputError
from whiffletree.rollout.store.run_folder import RunFolder

unpack = runs.unpack
TASKS = """
from tasks import Task, TaskSet, even

async def typo(sandbox, last_message):
    return Verdikt(1)

def of(prompt=lambda n: "Hi", verifier=lambda n: even):
    return TaskSet([Task(f"t{n}", f"{prompt(n)} {n}", verifier(n)) for n in range(5)], [])

def one_long(): return of(prompt=lambda n: "x y" * 2000 * (n == 3))
def all_long(): return of(prompt=lambda n: "x y" * 2000)
def one_broken(): return of(verifier=lambda n: typo if n == 3 else even)
def all_broken(): return of(verifier=lambda n: typo)
"""


@pytest.fixture
def run(unpack, caplog, monkeypatch):
    unpack("run_with_shards_2")
    Path("odd.py").write_text(TASKS)
    monkeypatch.delitem(sys.modules, "tasks", raising=False)
    monkeypatch.setattr(logging.getLogger("whiffletree"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("whiffletree"), "handlers", [caplog.handler])
    return RunFolder("run")


def test_long_prompts_are_counted_and_left_out_and_the_first_is_named(run, caplog):
    brief("--tasks=odd.py:one_long", "--steps=10")
    metrics = run.metrics.read()
    assert [(line["episodes"], line["failed_episodes"]) for line in metrics] == [(6, 0)] * 10
    assert sum(line["long_prompts"] > 0 for line in metrics) == 2
    assert caplog.text.count("The prompt of task t3 in harness 00000 does not fit") == 1


def test_a_run_in_which_no_prompt_fits_says_so(run):
    with pytest.raises(InputError, match="--max_context=1024: none of the prompts"):
        brief("--tasks=odd.py:all_long", "--group_size=2")


def test_a_broken_verifier_is_shown_once_and_a_step_of_nothing_else_stops_the_run(run, caplog):
    brief("--tasks=odd.py:one_broken", "--steps=2", "--groups_per_step=5", "--group_size=2")
    assert caplog.text.count("The verifier of task t3 broke") == 1
    assert "in typo" in caplog.text
    with pytest.raises(InfrastructureError, match=r"broke in all 6 .*Verdikt"):
        brief("--tasks=odd.py:all_broken", "--run_dir=other")
    assert not RunFolder("other").export.exists()


def test_stored_batches_repeat_and_failures_are_imitated_only_if_asked_for(run):
    flags = "--shards=run_with_shards_2", "--algorithm=sft", "--steps=2"
    with pytest.raises(InputError, match="--repeat_shards"):
        brief(*flags)
    brief(*flags, "--repeat_shards")
    assert [(line["episodes"], line["reward_mean"]) for line in run.metrics.read()] == [(3, 1)] * 2
    brief(*flags, "--steps=1", "--sft_min_reward=0", "--run_dir=all")
    assert RunFolder("all").metrics.read()[0]["episodes"] == 6


@pytest.mark.slow
def test_the_compile_cache_keeps_to_its_cap(tmp_path):
    script = (
        "import jax\n"
        "from whiffletree.engine.runtime import policy\n"
        "policy.COMPILE_CACHE_BYTES = 20_000\n"
        "policy.keep_compilations()\n"
        "for size in range(1, 30): jax.jit(lambda x: x * 2)(jax.numpy.ones(size))\n"
    )
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    sizes = [each.stat().st_size for each in (tmp_path / "whiffletree/compiled").glob("*-cache")]
    assert 10_000 < sum(sizes) <= 20_000
