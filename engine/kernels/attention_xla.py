"""Tree attention in plain XLA, one (query block, key block) pair at a time, for any device.

In depth-first order, the queries that see a key block form one contiguous range. So two nested
loops with dynamic bounds visit exactly the live pairs, and need no list of them.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from whiffletree.engine.kernels.attention_types import Keys, Queries, SubtreeEnd

type _Blocks = Float[Array, "blocks kv_heads rows dim"]
type _Ends = Int[Array, "blocks block"]
type _Index = Int[Array, ""]
_Totals = tuple[Array, Array, Array]
_Saved = tuple[Array, Array, Array, Array, Array, Array]


def _to_blocks(x: Queries, block: int, kv_heads: int) -> _Blocks:
    """Query heads that share a key head are stacked as rows, so one product serves them all."""
    tokens, _, dim = x.shape
    x = x.reshape(tokens // block, block, kv_heads, -1, dim)
    return x.transpose(0, 2, 3, 1, 4).reshape(tokens // block, kv_heads, -1, dim)


def _from_blocks(x: _Blocks, like: Queries) -> Queries:
    blocks, kv_heads, _, dim = x.shape
    x = x.astype(like.dtype).reshape(blocks, kv_heads, -1, len(like) // blocks, dim)
    return x.transpose(0, 3, 1, 2, 4).reshape(like.shape)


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
    q: _Blocks, k: _Blocks, ends: _Ends, i: _Index, j: _Index
) -> Float[Array, "kv_heads rows keys"]:
    """Query block i against key block j, with -inf where a key is hidden."""
    _, _, rows, dim = q.shape
    block = ends.shape[1]
    query = i * block + jnp.arange(rows)[:, None] % block
    key = j * block + jnp.arange(block)
    scores = _product("hqd,hkd->hqk", _block(q, i), _block(k, j)) * dim**-0.5
    return jnp.where((key <= query) & (query < _block(ends, j)), scores, -jnp.inf)


def _fold_live_pairs(
    visit: Callable[[_Index, _Index, _Totals], _Totals], ends: _Ends, totals: _Totals
) -> _Totals:
    """Calls `visit(i, j, totals)` wherever query block i sees some key of block j."""
    blocks, block = ends.shape
    stops = (ends.max(1) + block - 1) // block

    def visit_key_block(j: _Index, totals: _Totals) -> _Totals:
        totals = lax.fori_loop(j, _block(stops, j), lambda i, totals: visit(i, j, totals), totals)
        return totals

    totals = lax.fori_loop(0, blocks, visit_key_block, totals)
    return totals


def _forward(
    block: int, q: Queries, k: Keys, v: Keys, subtree_end: SubtreeEnd
) -> tuple[Queries, Float[Array, "blocks kv_heads rows 1"]]:
    queries, keys, values = (_to_blocks(x, block, k.shape[1]) for x in (q, k, v))
    ends = subtree_end.reshape(-1, block)

    def visit(i: _Index, j: _Index, totals: _Totals) -> _Totals:
        out, peak, mass = totals
        scores = _scores(queries, keys, ends, i, j)
        new_peak = jnp.maximum(_block(peak, i), scores.max(-1, keepdims=True))
        decay = jnp.exp(_block(peak, i) - new_peak)
        p = jnp.exp(scores - new_peak)
        new_out = _block(out, i) * decay + _product("hqk,hkd->hqd", p, _block(values, j))
        new_mass = _block(mass, i) * decay + p.sum(-1, keepdims=True)
        return _replace(out, i, new_out), _replace(peak, i, new_peak), _replace(mass, i, new_mass)

    out = jnp.zeros(queries.shape, jnp.float32)
    mass = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    peak = jnp.full_like(mass, -1e30)  # finite, as a row may see no key of its first block
    out, peak, mass = _fold_live_pairs(visit, ends, (out, peak, mass))
    return _from_blocks(out / mass, q), peak + jnp.log(mass)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(block: int, q: Queries, k: Keys, v: Keys, subtree_end: SubtreeEnd) -> Queries:
    """`block` must divide the number of tokens."""
    return _forward(block, q, k, v, subtree_end)[0]


def _save(
    block: int, q: Queries, k: Keys, v: Keys, subtree_end: SubtreeEnd
) -> tuple[Queries, _Saved]:
    out, lse = checkpoint_name(_forward(block, q, k, v, subtree_end), "attention")
    return out, (q, k, v, subtree_end, out, lse)


def _backward(block: int, saved: _Saved, d_out: Queries) -> tuple[Queries, Keys, Keys, None]:
    q, k, v, subtree_end, out, lse = saved
    delta = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)
    queries, keys, values, d_outs, deltas = (
        _to_blocks(x, block, k.shape[1]) for x in (q, k, v, d_out, delta)
    )
    ends = subtree_end.reshape(-1, block)

    def visit(i: _Index, j: _Index, totals: _Totals) -> _Totals:
        dq, dk, dv = totals
        p = jnp.exp(_scores(queries, keys, ends, i, j) - _block(lse, i))
        dp = _product("hqd,hkd->hqk", _block(d_outs, i), _block(values, j))
        ds = p * (dp - _block(deltas, i))
        return (
            _add(dq, i, _product("hqk,hkd->hqd", ds, _block(keys, j))),
            _add(dk, j, _product("hqk,hqd->hkd", ds, _block(queries, i))),
            _add(dv, j, _product("hqk,hqd->hkd", p, _block(d_outs, i))),
        )

    dq, dk, dv = (jnp.zeros(x.shape, jnp.float32) for x in (queries, keys, values))
    dq, dk, dv = _fold_live_pairs(visit, ends, (dq, dk, dv))
    scale = q.shape[-1] ** -0.5
    return _from_blocks(dq * scale, q), _from_blocks(dk * scale, k), _from_blocks(dv, v), None


attend.defvjp(_save, _backward)
