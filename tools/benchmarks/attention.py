"""One layer's tree attention on a GPU, forward and backward, beside FlexAttention."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from whiffletree.engine.kernels.tree_attention import attention_path, tree_attention
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.tools.benchmarks import gpu
from whiffletree.tools.benchmarks.apart import Failure, apart, attempt
from whiffletree.tools.benchmarks.environments import python_with
from whiffletree.tools.benchmarks.gpu import Timing
from whiffletree.tools.benchmarks.result import Result, not_measured
from whiffletree.tools.benchmarks.side_by_side import TORCH, peer
from whiffletree.tools.benchmarks.workloads import WORKLOADS, workload_tree

_REPEATS, _COMPARED_EVERY = 10, 16


class AttentionSizes(NamedTuple):
    heads: int = 16
    kv_heads: int = 8
    head_dim: int = 128
    divisor: int = 1


def attention() -> Iterator[Result]:
    if isinstance(card := gpu.find_gpu(), str):
        yield from measure(tuple(WORKLOADS), AttentionSizes(), f"{card}, Qwen3-1.7B's heads")
    else:
        yield from (not_measured(f"attention/{name}", "seconds", card.cause) for name in WORKLOADS)


def measure(workloads: tuple[str, ...], sizes: AttentionSizes, setting: str) -> Iterator[Result]:
    for name in workloads:
        batch = gpu.one_pack(workload_tree(WORKLOADS[name], 1000, sizes.divisor), sizes.divisor)
        inputs = batch.subtree_end, sizes
        yield gpu.compared(
            f"attention/{name}", apart(_ours, *inputs), attempt(_theirs, *inputs), setting
        )


def _operands(tokens: int, sizes: AttentionSizes) -> list[NDArray[np.float32]]:
    """Queries, keys, values and the output's gradient. Each side rounds them to bfloat16."""
    rng, heads = (
        np.random.default_rng(0),
        (sizes.heads, sizes.kv_heads, sizes.kv_heads, sizes.heads),
    )
    return [rng.standard_normal((1, tokens, each, sizes.head_dim), np.float32) for each in heads]


def both_passes(attend: Any, q: Array, k: Array, v: Array, d_out: Array, ends: Array) -> Any:
    out, pull = jax.vjp(lambda *qkv: attend(*qkv, ends), q, k, v)
    return out, *pull(d_out)


def _ours(subtree_end: NDArray[np.int32], sizes: AttentionSizes) -> Timing:
    mesh = make_mesh("data=1")
    path = attention_path(mesh, sizes.head_dim, jnp.bfloat16)
    operands = [jnp.asarray(x).astype(jnp.bfloat16) for x in _operands(subtree_end.size, sizes)]
    attend = functools.partial(tree_attention, mesh=mesh, path=path)
    compiled = jax.jit(functools.partial(both_passes, attend))
    run = functools.partial(compiled, *operands, jnp.asarray(subtree_end))
    found = (np.asarray(x[:, ::_COMPARED_EVERY], np.float32) for x in run())
    answer = dict(zip(("outputs", "dq", "dk", "dv"), found, strict=True))
    return Timing(gpu.seconds_of(run, _REPEATS), answer, f"{path} attention")


def _theirs(subtree_end: NDArray[np.int32], sizes: AttentionSizes) -> Timing | Failure:
    with peer(python_with("torch", TORCH), "torch_tree") as call:
        call("start", memory_share=gpu.MEMORY_SHARE)
        found = call(
            "attention",
            operands=_operands(subtree_end.size, sizes),
            subtree_end=subtree_end[0],
            every=_COMPARED_EVERY,
            repeats=_REPEATS,
        )
    return Failure(found) if isinstance(found, str) else Timing(*found)
