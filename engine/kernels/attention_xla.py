"""Tree attention in plain XLA, one (query block, key block) pair at a time, for any device.

Two nested loops with dynamic bounds visit exactly the live pairs, so a new tree needs no new
compilation.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from whiffletree.engine.kernels.attention_types import Attended, Keys, Queries, Scoring, SubtreeEnd
from whiffletree.engine.kernels.block_sparsity import ByBlock, depths, listed, live_pairs

type _Blocks = Float[Array, "blocks kv_heads rows dim"]
type _Index = Int[Array, ""]
_Totals = tuple[Array, Array, Array]
_Saved = tuple[Array, Array, Array, "Blocks", Array, Array]


class Blocks(NamedTuple):
    """A tree as the kernel reads it. All equal layers share it."""

    subtree_end: ByBlock
    depth: ByBlock | None
    """Only a window needs it."""
    readers: Int[Array, "key_blocks query_blocks"]
    """For each key block, the query blocks that see it come first."""
    reader_count: Int[Array, " key_blocks"]


def blocks_of(block: int, window: int | None, subtree_end: SubtreeEnd) -> Blocks:
    """`block` must divide the number of tokens."""
    ends = subtree_end.reshape(-1, block)
    return Blocks(ends, depths(ends) if window else None, *listed(live_pairs(ends, window).T))


def _to_blocks(x: Queries, block: int, kv_heads: int) -> _Blocks:
    """Query heads that share a key head are stacked as rows, so one product serves them all."""
    tokens, _, dim = x.shape
    x = x.reshape(tokens // block, block, kv_heads, -1, dim)
    return x.transpose(0, 2, 3, 1, 4).reshape(tokens // block, kv_heads, -1, dim)


def _from_blocks(x: _Blocks, tokens: int) -> Queries:
    blocks, kv_heads, _, dim = x.shape
    x = x.reshape(blocks, kv_heads, -1, tokens // blocks, dim)
    return x.transpose(0, 3, 1, 2, 4).reshape(tokens, -1, dim)


def _block(x: Array, index: _Index) -> Array:
    block: Array = lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
    return block


def _replace(x: Array, index: _Index, value: Array) -> Array:
    x = lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)
    return x


def _add(x: Array, index: _Index, value: Array) -> Array:
    return _replace(x, index, _block(x, index) + value)


def _product(subscripts: str, a: Array, b: Array) -> Array:
    """Multiplies in the type of `b` and accumulates in float32."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _scores(
    scoring: Scoring, q: _Blocks, k: _Blocks, tree: Blocks, i: _Index, j: _Index
) -> Float[Array, "kv_heads rows keys"]:
    """Query block i against key block j, with -inf where a key is hidden."""
    _, _, rows, dim = q.shape
    block = tree.subtree_end.shape[1]
    query = i * block + jnp.arange(rows)[:, None] % block
    key = j * block + jnp.arange(block)
    scores = _product("hqd,hkd->hqk", _block(q, i), _block(k, j)) * scoring.scale_for(dim)
    visible = (key <= query) & (query < _block(tree.subtree_end, j))
    if scoring.window and tree.depth is not None:
        query_depth = jnp.tile(_block(tree.depth, i), rows // block)[:, None]
        visible &= query_depth - _block(tree.depth, j) < scoring.window
    return jnp.where(visible, scoring.capped(scores), -jnp.inf)


def _fold_live_pairs(
    visit: Callable[[_Index, _Index, _Totals], _Totals], tree: Blocks, totals: _Totals
) -> _Totals:
    """Calls `visit(i, j, totals)` wherever query block i sees some key of block j."""

    def visit_key_block(j: _Index, totals: _Totals) -> _Totals:
        readers, count = _block(tree.readers, j), _block(tree.reader_count, j)
        totals = lax.fori_loop(
            0, count, lambda n, so_far: visit(_block(readers, n), j, so_far), totals
        )
        return totals

    totals = lax.fori_loop(0, len(tree.readers), visit_key_block, totals)
    return totals


def _forward(scoring: Scoring, q: Queries, k: Keys, v: Keys, tree: Blocks) -> Attended:
    block = tree.subtree_end.shape[1]
    queries, keys, values = (_to_blocks(x, block, k.shape[1]) for x in (q, k, v))

    def visit(i: _Index, j: _Index, totals: _Totals) -> _Totals:
        out, peak, mass = totals
        scores = _scores(scoring, queries, keys, tree, i, j)
        new_peak = jnp.maximum(_block(peak, i), scores.max(-1, keepdims=True))
        decay = jnp.exp(_block(peak, i) - new_peak)
        p = jnp.exp(scores - new_peak)
        new_out = _block(out, i) * decay + _product("hqk,hkd->hqd", p, _block(values, j))
        new_mass = _block(mass, i) * decay + p.sum(-1, keepdims=True)
        return _replace(out, i, new_out), _replace(peak, i, new_peak), _replace(mass, i, new_mass)

    out = jnp.zeros(queries.shape, jnp.float32)
    mass = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    peak = jnp.full_like(mass, -1e30)  # finite, as a row may see no key of its first block
    out, peak, mass = _fold_live_pairs(visit, tree, (out, peak, mass))
    lse = _from_blocks(peak + jnp.log(mass), len(q))[..., 0]
    return _from_blocks(out / mass, len(q)).astype(q.dtype), lse


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(scoring: Scoring, q: Queries, k: Keys, v: Keys, tree: Blocks) -> Attended:
    return _forward(scoring, q, k, v, tree)


def _save(scoring: Scoring, q: Queries, k: Keys, v: Keys, tree: Blocks) -> tuple[Attended, _Saved]:
    out, lse = checkpoint_name(_forward(scoring, q, k, v, tree), "attention")
    return (out, lse), (q, k, v, tree, out, lse)


def _backward(
    scoring: Scoring, saved: _Saved, cotangents: Attended
) -> tuple[Queries, Keys, Keys, None]:
    (q, k, v, tree, out, lse), (d_out, d_lse) = saved, cotangents
    delta = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True) - d_lse[..., None]
    block = tree.subtree_end.shape[1]
    queries, keys, values, d_outs, deltas, lses = (
        _to_blocks(x, block, k.shape[1]) for x in (q, k, v, d_out, delta, lse[..., None])
    )

    def visit(i: _Index, j: _Index, totals: _Totals) -> _Totals:
        dq, dk, dv = totals
        scores = _scores(scoring, queries, keys, tree, i, j)
        p = jnp.exp(scores - _block(lses, i))
        dp = _product("hqd,hkd->hqk", _block(d_outs, i), _block(values, j))
        ds = scoring.through_cap(p * (dp - _block(deltas, i)), scores)
        return (
            _add(dq, i, _product("hqk,hkd->hqd", ds, _block(keys, j))),
            _add(dk, j, _product("hqk,hqd->hkd", ds, _block(queries, i))),
            _add(dv, j, _product("hqk,hqd->hkd", p, _block(d_outs, i))),
        )

    dq, dk, dv = (jnp.zeros(x.shape, jnp.float32) for x in (queries, keys, values))
    dq, dk, dv = _fold_live_pairs(visit, tree, (dq, dk, dv))
    scale = scoring.scale_for(q.shape[-1])
    dq, dk, dv = (_from_blocks(x.astype(q.dtype), len(q)) for x in (dq * scale, dk * scale, dv))
    return dq, dk, dv, None


attend.defvjp(_save, _backward)
