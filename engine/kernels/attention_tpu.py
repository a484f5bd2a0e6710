"""Tree attention for TPUs, in Pallas.

Each of the three kernels (output, dq, and dk with dv) walks a list of the live (held block,
streamed block) pairs. The list is in scalar memory and its length is a bound of the grid, so an
empty pair costs nothing and a new tree needs no new compilation.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from whiffletree.engine.kernels.attention_types import Attended, Keys, Queries, Scoring, SubtreeEnd
from whiffletree.engine.kernels.block_sparsity import depths, live_pairs

BLOCK = 512
MOST_BLOCKS = 512  # the pairs of so many, at four bytes each, fill half of a chip's scalar memory
_LANES = 128
_HIDDEN = -1e30  # finite, as a row may see no key of its first block

type _ByHead = Float[Array, "heads padded_tokens dim"]
Ref = Any  # Pallas exports no static type for references
_Saved = tuple[Array, Array, Array, "Blocks", Array, Array]


class Blocks(NamedTuple):
    """A tree as the kernels read it. All equal layers share it."""

    subtree_end: Int[Array, "blocks 1 block"]
    """Padded to whole blocks."""
    depth: Int[Array, "blocks 1 block"] | None
    """Only a window needs it."""
    by_query: Int[Array, " pairs"]
    """The live pairs as `held << 16 | streamed`, ascending, and then -1s."""
    by_key: Int[Array, " pairs"]
    live_pairs: Int[Array, ""]


def blocks_of(window: int | None, subtree_end: SubtreeEnd) -> Blocks:
    tokens = len(subtree_end)
    block = min(tokens, BLOCK * math.ceil(tokens / (BLOCK * MOST_BLOCKS)))
    padding = jnp.arange(tokens, tokens + -tokens % block, dtype=jnp.int32) + 1
    ends = jnp.concat([subtree_end, padding]).reshape(-1, block)
    count, live = len(ends), live_pairs(ends, window)
    depth = depths(ends)[:, None] if window else None

    def listed(live: Array) -> Array:
        held, streamed = jnp.nonzero(live, size=count * (count + 1) // 2 + 1, fill_value=-1)
        return held << 16 | streamed

    return Blocks(ends[:, None], depth, listed(live), listed(live.T), live.sum(dtype=jnp.int32))


def _held(pairs: Ref, step: Array) -> Array:
    return lax.shift_right_arithmetic(pairs[step], 16)


def _streamed(pairs: Ref, step: Array) -> Array:
    return lax.bitwise_and(pairs[step], 0xFFFF)


def _is_first(pairs: Ref, step: Array) -> Array:
    return (step == 0) | (_held(pairs, jnp.maximum(step - 1, 0)) != _held(pairs, step))


def _is_last(pairs: Ref, step: Array) -> Array:
    return _held(pairs, step + 1) != _held(pairs, step)


def _times_transposed(a: Array, b: Array) -> Array:
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def _times(a: Array, b: Array) -> Array:
    return jnp.dot(a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _scores(
    scoring: Scoring, held: Ref, streamed: Ref, tree: Sequence[Ref], pairs: Ref, key_axis: int
) -> Array:
    """`tree` has the keys' subtree ends and, with a window, the depths of keys and of queries."""
    (block, dim), step, (end, key_depth, query_depth) = held.shape, pl.program_id(1), tree

    def along(axis: int, row: Ref) -> Array:
        vector: Array = row[...] if axis else row[0][:, None]
        return vector

    places = [
        number(pairs, step) * block + lax.broadcasted_iota(jnp.int32, (block, block), axis)
        for axis, number in enumerate((_held, _streamed))
    ]
    key, query = places[key_axis], places[1 - key_axis]
    scores = _times_transposed(held[...], streamed[...]) * scoring.scale_for(dim)
    visible = (key <= query) & (query < along(key_axis, end))
    if scoring.window:
        visible &= along(1 - key_axis, query_depth) < along(key_axis, key_depth) + scoring.window
    return jnp.where(visible, scoring.capped(scores), _HIDDEN)


def _output_kernel(scoring: Scoring, pairs: Ref, *refs: Ref) -> None:
    q, k, v, *tree, out, lse, total, peak, mass = refs
    step = pl.program_id(1)

    @pl.when(_is_first(pairs, step))
    def _() -> None:
        total[...], mass[...] = jnp.zeros_like(total), jnp.zeros_like(mass)
        peak[...] = jnp.full_like(peak, _HIDDEN)

    scores = _scores(scoring, q, k, tree, pairs, key_axis=1)
    new_peak = jnp.maximum(peak[...], scores.max(1, keepdims=True))
    p, decay = jnp.exp(scores - new_peak), jnp.exp(peak[...] - new_peak)
    peak[...], mass[...] = new_peak, decay * mass[...] + p.sum(1, keepdims=True)
    total[...] = decay * total[...] + _times(p, v[...])

    @pl.when(_is_last(pairs, step))
    def _() -> None:
        out[...] = (total[...] / mass[...]).astype(out.dtype)
        # Stored as a row: a column would be padded to a full width of lanes.
        lse[...] = jnp.broadcast_to(peak[...] + jnp.log(mass[...]), (q.shape[0], _LANES)).T[:1]


def _query_kernel(scoring: Scoring, pairs: Ref, *refs: Ref) -> None:
    q, k, v, *tree, d_out, lse, delta, dq, total = refs
    step = pl.program_id(1)

    @pl.when(_is_first(pairs, step))
    def _() -> None:
        total[...] = jnp.zeros_like(total)

    scores = _scores(scoring, q, k, tree, pairs, key_axis=1)
    p = jnp.exp(scores - lse[0][:, None])
    ds = p * (_times_transposed(d_out[...], v[...]) - delta[0][:, None])
    total[...] += _times(scoring.through_cap(ds, scores), k[...])

    @pl.when(_is_last(pairs, step))
    def _() -> None:
        dq[...] = (total[...] * scoring.scale_for(q.shape[1])).astype(dq.dtype)


def _key_kernel(scoring: Scoring, pairs: Ref, *refs: Ref) -> None:
    q, k, v, *tree, d_out, lse, delta, dk, dv, k_total, v_total = refs
    step, member = pl.program_id(1), pl.program_id(2)

    @pl.when(_is_first(pairs, step) & (member == 0))
    def _() -> None:
        k_total[...], v_total[...] = jnp.zeros_like(k_total), jnp.zeros_like(v_total)

    scores = _scores(scoring, k, q, tree, pairs, key_axis=0)
    p = jnp.exp(scores - lse[...])
    v_total[...] += _times(p, d_out[...])
    ds = p * (_times_transposed(v[...], d_out[...]) - delta[...])
    k_total[...] += _times(scoring.through_cap(ds, scores), q[...])

    @pl.when(_is_last(pairs, step) & (member == pl.num_programs(2) - 1))
    def _() -> None:
        dk[...] = (k_total[...] * scoring.scale_for(k.shape[1])).astype(dk.dtype)
        dv[...] = v_total[...].astype(dv.dtype)


class _Specs(NamedTuple):
    query: pl.BlockSpec
    key: pl.BlockSpec
    tree: tuple[pl.BlockSpec | None, ...]
    per_query: pl.BlockSpec


def _specs(q: _ByHead, k: _ByHead, blocks: Blocks, by_key: bool) -> _Specs:
    """By query, the grid is (head, pair); by key, (key head, pair, query head of its group)."""
    block, dim, group = blocks.subtree_end.shape[-1], q.shape[-1], len(q) // len(k)

    def at_query(head: Array, step: Array, *rest: Ref) -> tuple[Array, Array]:
        if by_key:
            return head * group + rest[0], _streamed(rest[-1], step)
        return head, _held(rest[-1], step)

    def at_key(head: Array, step: Array, *rest: Ref) -> tuple[Array, Array]:
        if by_key:
            return head, _held(rest[-1], step)
        return lax.div(head, group), _streamed(rest[-1], step)

    of_key = pl.BlockSpec((None, 1, block), lambda *at: (at_key(*at)[1], 0, 0))
    of_query = pl.BlockSpec((None, 1, block), lambda *at: (at_query(*at)[1], 0, 0))
    return _Specs(
        pl.BlockSpec((None, block, dim), lambda *at: (*at_query(*at), 0)),
        pl.BlockSpec((None, block, dim), lambda *at: (*at_key(*at), 0)),
        (of_key, None, None) if blocks.depth is None else (of_key, of_key, of_query),
        pl.BlockSpec((None, 1, block), lambda *at: (at_query(*at)[0], 0, at_query(*at)[1])),
    )


def _launch(
    kernel: Callable[..., None],
    scoring: Scoring,
    grid: tuple[int | Array, ...],
    specs: _Specs,
    operands: Sequence[Any],
    results: Sequence[tuple[Any, pl.BlockSpec]],
    scratch_widths: Sequence[int],
    interpret: Any,
) -> list[Array]:
    """The operands are the pairs, q, k, v, the tree's three and, backward, d_out, lse and delta."""
    block, (query, key, tree, per_query) = operands[4].shape[-1], specs
    found: list[Array] = pl.pallas_call(
        functools.partial(kernel, scoring),
        [jax.ShapeDtypeStruct(like.shape, like.dtype) for like, _ in results],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid,
            in_specs=[query, key, key, *tree, query, per_query, per_query][: len(operands) - 1],
            out_specs=[spec for _, spec in results],
            scratch_shapes=[pltpu.VMEM((block, width), jnp.float32) for width in scratch_widths],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=(pltpu.PARALLEL, *[pltpu.ARBITRARY] * (len(grid) - 1))
        ),
        interpret=interpret,
        name=f"tree_attention{kernel.__name__.removesuffix('_kernel')}",
    )(*operands)
    return found


def _by_head(x: Queries, blocks: Blocks) -> _ByHead:
    return jnp.pad(x.swapaxes(0, 1), ((0, 0), (0, blocks.subtree_end.size - len(x)), (0, 0)))


def _by_token(x: _ByHead, like: Queries) -> Queries:
    return x[:, : len(like)].swapaxes(0, 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(
    interpret: Any, scoring: Scoring, q: Queries, k: Keys, v: Keys, blocks: Blocks
) -> Attended:
    """`interpret` is passed on to `pallas_call`."""
    return _forward(interpret, scoring, q, k, v, blocks)[0]


def _forward(
    interpret: Any, scoring: Scoring, q: Queries, k: Keys, v: Keys, blocks: Blocks
) -> tuple[Attended, _Saved]:
    queries, keys, values = (_by_head(x, blocks) for x in (q, k, v))
    heads, tokens, dim = queries.shape
    specs = _specs(queries, keys, blocks, by_key=False)
    per_query = jax.ShapeDtypeStruct((heads, 1, tokens), jnp.float32)
    found = _launch(
        _output_kernel,
        scoring,
        (heads, blocks.live_pairs),
        specs,
        (blocks.by_query, queries, keys, values, blocks.subtree_end, blocks.depth, blocks.depth),
        [(queries, specs.query), (per_query, specs.per_query)],
        (dim, 1, 1),
        interpret,
    )
    out, lse = checkpoint_name(found, "attention")
    return (_by_token(out, q), _by_token(lse[:, 0], q)), (q, k, v, blocks, out, lse)


def _backward(
    interpret: Any, scoring: Scoring, saved: _Saved, cotangents: Attended
) -> tuple[Queries, Keys, Keys, None]:
    (q, k, v, blocks, out, lse), (d_out, d_lse) = saved, cotangents
    queries, keys, values, d_out = (_by_head(x, blocks) for x in (q, k, v, d_out))
    delta = (out.astype(jnp.float32) * d_out).sum(-1)[:, None]
    delta -= _by_head(d_lse[..., None], blocks).mT
    operands = (
        queries,
        keys,
        values,
        blocks.subtree_end,
        blocks.depth,
        blocks.depth,
        d_out,
        lse,
        delta,
    )
    heads, kv_heads, dim = len(queries), len(keys), q.shape[-1]
    specs = _specs(queries, keys, blocks, by_key=False)
    [dq] = _launch(
        _query_kernel,
        scoring,
        (heads, blocks.live_pairs),
        specs,
        (blocks.by_query, *operands),
        [(queries, specs.query)],
        (dim,),
        interpret,
    )
    specs = _specs(queries, keys, blocks, by_key=True)
    dk, dv = _launch(
        _key_kernel,
        scoring,
        (kv_heads, blocks.live_pairs, heads // kv_heads),
        specs,
        (blocks.by_key, *operands),
        [(keys, specs.key), (values, specs.key)],
        (dim, dim),
        interpret,
    )
    return _by_token(dq, q), _by_token(dk, k), _by_token(dv, v), None


attend.defvjp(_forward, _backward)
