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
from whiffletree.engine.model.layers.gated_attention import GatedAttention
from whiffletree.engine.model.layers.gated_delta import GatedDelta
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
# One period of Qwen3.5's layers, with its sizes of heads.
_QWEN3_5 = Architecture(
    8192,
    256,
    (Block(GatedDelta(256, 1, 2, 128, 128, kernel_size=4), _BLOCK.feed_forward),) * 3
    + (Block(GatedAttention(256, 2, 1, 256, _ROPE[::2], qk_norm=True), _BLOCK.feed_forward),),
    max_positions=40960,
    zero_centred_norms=True,
)


def tree_vs_sequences(
    architecture: Architecture = _MODEL,
    divisor: int = 16,
    repeats: int = 11,
    recurrent: Architecture | None = _QWEN3_5,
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
    sequence = len(leaves(shared)[0].tokens)
    whole = len(build_tree([call for calls in shared for call in calls]).token)
    # Each side has packs that it fills.
    for name, model, rollouts, length in (
        *([("qwen3_5", recurrent, shared, whole)] if recurrent else []),
        ("cli", architecture, shared, whole),
        ("unshared", architecture, unshared, sequence),
        ("unshared_in_longer_packs", architecture, unshared, 2 * sequence),
    ):
        setting = f"{len(model.blocks)} layers of width {model.hidden_size}, 1/{divisor} as long"
        episodes = tuple(
            Episode("task", "harness", tuple(calls), float(number % 2))
            for number, calls in enumerate(rollouts)
        )
        tree = _stepper(model, episodes, lambda each: build_tree(calls_of(each)), length)
        apart = _stepper(model, episodes, _a_chain_for_each_leaf, sequence)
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
