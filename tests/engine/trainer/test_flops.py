import dataclasses
import gzip
import re

import jax
import numpy as np
import pytest
from runs import from_export, smoke
from support import (
    SMALL,
    Silent,
    call,
    compilations,
    episode,
    random_episodes,
    read_lines,
    shard_of,
    whiffletree,
)

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.model.architecture import Adapter
from whiffletree.engine.model.hf_io import random_decoder
from whiffletree.engine.model.layers.moe import MoE
from whiffletree.engine.parallel.mesh import make_mesh, packs_at_once
from whiffletree.engine.trainer.algorithms import initial_state, learn
from whiffletree.engine.trainer.flops import Work, gradient_flops, work_of
from whiffletree.engine.trainer.packing import pack_tree
from whiffletree.proxy.errors import InputError

ONE = make_mesh("data=1")
ATTENTION, MLP = 2 * 32 * 32 + 2 * 16 * 32, 3 * 48 * 32  # the matrices of a layer of SMALL


def packed(episodes, length, mesh=ONE):
    tree = shard_of(episodes).tree
    rows = np.arange(len(tree.rows.node))
    return pack_tree(tree, rows, tree.rows.logprob, length, packs_at_once(mesh))


@pytest.mark.parametrize("seed", range(3))
def test_work_counts_the_pairs_that_the_mask_shows(seed):
    mesh = make_mesh("data=2")
    batches, tokens, pairs = packed(random_episodes(seed, 6), 128, mesh), 0, 0
    for batch in batches:
        for ends, nodes in zip(batch.subtree_end, batch.nodes, strict=True):
            query = np.arange(nodes)[:, None]
            tokens += nodes
            pairs += ((query >= query.T) & (query < ends[:nodes])).sum()
    assert work_of(batches, mesh)[:2] == (tokens, pairs)


def test_a_long_path_has_more_pairs_than_32_bits_hold():
    batches = packed([episode(1, call([1] * 2**17, [2]))], 2**17)
    assert work_of(batches, ONE) == (2**17, 2**16 * (2**17 + 1), 1)


def test_flops_count_chosen_experts_and_no_gradient_of_a_frozen_weight():
    def per_token(**changes):
        return gradient_flops(dataclasses.replace(SMALL, **changes), Work(1, 0, 0))

    assert per_token() == 6 * 2 * (ATTENTION + MLP)
    sparse = SMALL.blocks[1]._replace(feed_forward=MoE(32, 16, experts=8, experts_per_token=2))
    blocks = SMALL.blocks[0], sparse
    assert per_token(blocks=blocks) == 6 * (2 * ATTENTION + MLP + 8 * 32 + 2 * 3 * 16 * 32)
    adapted = per_token(adapter=Adapter(4, 8, ("q_proj",)))
    assert adapted == 4 * 2 * (ATTENTION + MLP) + 6 * 2 * (2 * 4 * 32)
    assert gradient_flops(SMALL, Work(0, 10, 1)) == 10 * 12 * 2 * 32 + 6 * 50 * 32


def test_a_group_of_equal_rewards_is_not_computed():
    mixed = [episode(n, call([1, 2, 3], [n, 4])) for n in (0, 1)]
    flat = [episode(1, call([5] * 90, [n, 1]), task="flat") for n in range(3)]
    settings = TrainConfig(pack_tokens=128, epochs=2)
    state = initial_state(random_decoder(SMALL, ONE, 0), settings, ONE)
    _, metrics = learn(state, shard_of(mixed + flat), 1, None, settings, ONE)
    assert (metrics["packed_tokens"], metrics["padding_share"]) == (128, 1 - 5 / 128)
    assert metrics["model_flops"] == 2 * gradient_flops(SMALL, Work(5, 1 + 2 + 3 + 4 + 4, 4))


def test_each_step_logs_its_rates(smoke_run):
    for line in read_lines(smoke_run[0] / "metrics.jsonl"):
        tokens = line["tokens_per_second"] * line["train_seconds"]
        assert 0 < tokens == pytest.approx(line["packed_tokens"] * (1 - line["padding_share"]))
        flops = line["model_flops_per_second"] * line["train_seconds"]
        assert 0 < flops == pytest.approx(line["model_flops"])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_steady_run_compiles_nothing(algorithm, smoke_run, tmp_path, monkeypatch):
    counts = []
    monkeypatch.setattr(Silent, "stepped", lambda *_: counts.append(len(compiled)))
    jax.clear_caches()
    with compilations() as compiled:
        flags = f"--algorithm={algorithm}", "--steps=5", "--groups_per_step=2", "--group_size=4"
        smoke(tmp_path, *from_export(smoke_run), *flags)
    assert counts[0] > 0
    assert compiled[counts[1] : counts[-1]] == []


def test_a_resume_may_ask_for_a_profile(smoke_run, tmp_path):
    flags = *from_export(smoke_run), "--algorithm=sft"
    with pytest.raises(InputError, match="--profile_steps=2-3: write steps"):
        smoke(tmp_path, *flags, "--profile_steps=2-3")
    smoke(tmp_path, *flags, "--steps=1")
    smoke(tmp_path, *flags, "--steps=3", "--profile_steps=2, 9")
    [folder] = (tmp_path / "profiles").iterdir()
    [trace] = folder.rglob("*.trace.json.gz")
    assert folder.name == "step-000002"
    assert b"accumulate" in gzip.decompress(trace.read_bytes())


@pytest.mark.slow
def test_a_second_start_loads_what_the_first_compiled(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("JAX_DEBUG_LOG_MODULES", "jax._src.compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    flags = "--config=smoke", f"--model={tiny_folder}", "--algorithm=sft", "--steps=1"
    flags += "--warm_start_steps=0", "--eval_episodes=0"
    first, second = (whiffletree("train", *flags, f"--run_dir={tmp_path / n}") for n in "ab")
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert "jit_accumulate" in re.findall(r"CACHE MISS for '(\w+)'", first.stderr)
    assert "cache hit for 'jit_accumulate'" in second.stderr and "CACHE MISS" not in second.stderr
    assert list((tmp_path / "whiffletree/compiled").iterdir())
