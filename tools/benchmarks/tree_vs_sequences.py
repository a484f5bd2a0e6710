"""The engine's step on a tree, beside the same step on a sequence for each leaf."""

import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from msgspec.structs import replace

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.kernels.tree_attention import TILE
from whiffletree.engine.model.architecture import Architecture, Block
from whiffletree.engine.model.hf_io import random_decoder
from whiffletree.engine.model.layers.attention import Attention
from whiffletree.engine.model.layers.mlp import MLP
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.trainer.algorithms import Metrics, grpo_step
from whiffletree.engine.trainer.step import fresh_state
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.shards import Shard
from whiffletree.rollout.tree import Rows, TokenTree, build_tree, calls_of
from whiffletree.tools.benchmarks.result import Result
from whiffletree.tools.benchmarks.side_by_side import in_turn
from whiffletree.tools.benchmarks.workloads import WORKLOADS, leaves, workload_rollouts

_ROPE = tuple((1e6 ** -np.linspace(0, 1, 64, endpoint=False)).tolist())
_BLOCK = Block(Attention(256, 2, 1, 128, _ROPE, qk_norm=True), MLP(256, 768))
_MODEL = Architecture(8192, 256, (_BLOCK,) * 2, max_positions=40960)


def tree_vs_sequences(
    architecture: Architecture = _MODEL, divisor: int = 16, repeats: int = 11
) -> Iterator[Result]:
    jax.config.update("jax_platforms", "cpu")
    guess = -math.log(architecture.vocab_size)
    shared = [
        [replace(call, logprobs=[guess] * len(call.logprobs)) for call in calls]
        for calls in workload_rollouts(WORKLOADS["cli"], architecture.vocab_size, divisor)
    ]
    unshared = [
        [replace(call, prompt_ids=[number, *call.prompt_ids[1:]]) for call in calls]
        for number, calls in enumerate(shared)
    ]
    layers, hidden_size = len(architecture.blocks), architecture.hidden_size
    setting = f"{layers} layers of width {hidden_size}, 1/{divisor} as long"
    sequence = len(leaves(shared)[0].tokens)
    whole = len(build_tree([call for calls in shared for call in calls]).token)
    # Each side has packs that it fills.
    for name, rollouts, length in (
        ("cli", shared, whole),
        ("unshared", unshared, sequence),
        ("unshared_in_longer_packs", unshared, 2 * sequence),
    ):
        episodes = tuple(
            Episode("task", "harness", tuple(calls), float(number % 2))
            for number, calls in enumerate(rollouts)
        )
        tree = _stepper(architecture, episodes, lambda each: build_tree(calls_of(each)), length)
        apart = _stepper(architecture, episodes, _a_chain_for_each_leaf, sequence)
        ours, theirs = tree(), apart()
        for metric in "logprob_gap", "gradient_norm":
            if not np.isclose(ours[metric], theirs[metric], rtol=1e-3, atol=0):
                raise InfrastructureError(f"{name}: {metric} is {ours[metric]} or {theirs[metric]}")
        our, their = in_turn(tree, apart, repeats=repeats)
        sizes = f"{setting}; {ours['packed_tokens']} tokens against {theirs['packed_tokens']}"
        yield Result(f"tree_vs_sequences/{name}", our, their, their / our, "s a step", sizes)


def _stepper(
    architecture: Architecture,
    episodes: tuple[Episode, ...],
    build: Callable[[Sequence[Episode]], TokenTree],
    length: int,
) -> Callable[[], Metrics]:
    mesh, settings = make_mesh("data=1"), TrainConfig(pack_tokens=math.ceil(length / TILE) * TILE)
    state = fresh_state(random_decoder(architecture, mesh, seed=0), settings.optimiser, mesh)

    def step() -> Metrics:
        nonlocal state
        state, metrics = grpo_step(state, Shard(build(episodes), episodes), None, settings, mesh)
        jax.block_until_ready(state)
        return metrics

    return step


def _a_chain_for_each_leaf(episodes: Sequence[Episode]) -> TokenTree:
    chains, calls = leaves(episode.calls for episode in episodes), calls_of(episodes)
    lengths = [len(chain.tokens) for chain in chains]
    ends = np.cumsum(lengths, dtype=np.int32)
    parent = np.arange(ends[-1], dtype=np.int32) - 1
    parent[starts := ends - lengths] = -1
    node = np.concatenate([c.sampled + int(at) for c, at in zip(chains, starts, strict=True)])
    call = np.repeat(np.arange(len(calls), dtype=np.int32), [len(c.sampled_ids) for c in calls])
    logprob = np.concatenate([each.logprobs for each in calls], dtype=np.float32)
    tokens = np.concatenate([chain.tokens for chain in chains])
    rows = Rows(node, call, logprob, np.zeros_like(call))
    return TokenTree(tokens, parent, np.repeat(ends, lengths), rows)
