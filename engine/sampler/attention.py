"""Attention over the key-value pool, by a plan of reads.

A softmax is summed in parts, each scaled by a whole power of two. Such scaling is exact, and a
CPU adds the parts in order, so there a row's result does not depend on the rest of its batch.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from whiffletree.engine.sampler.attention_plan import AttentionPlan, Reads

type _Sums = tuple[Array, Array, Array]
"""Weighted values, their weights, and the power of two by which both are to be multiplied."""
_LOWEST = -(2.0**20)


def attend(
    q: Array, keys: Array, values: Array, layer: Array, positions: Array, plan: AttentionPlan
) -> Array:
    """`q` is [rows, tokens, heads, dim]; the pool is [layers, kv_heads, slots, dim]."""
    (rows, count, _, dim), kv_heads = q.shape, keys.shape[1]
    grouped = q.reshape(rows, count, kv_heads, -1, dim).swapaxes(1, 2)
    wide = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def add(reads: Reads, batch: Array, sums: _Sums) -> _Sums:
        block, seated = jnp.asarray(reads.block)[batch], jnp.asarray(reads.rows)[batch]
        slots, starts = jnp.asarray(plan.slots)[block], jnp.asarray(plan.starts)[block]
        at = layer, jnp.arange(kv_heads)[:, None], slots[:, None]
        k, v = (pool.at[at].get(mode="promise_in_bounds") for pool in (keys, values))
        queries = grouped.at[seated].get(mode="clip").swapaxes(1, 2)
        scores = wide("bhstgd,bhkd->bhstgk", queries, k) * (math.log2(math.e) / math.sqrt(dim))
        reach = positions.at[seated].get(mode="clip") - starts[:, None, None]
        visible = jnp.arange(slots.shape[1]) <= reach[:, None, :, :, None, None]
        scores = jnp.where(visible, scores, -jnp.inf)
        power = jnp.ceil(jnp.maximum(scores.max(-1, keepdims=True), _LOWEST))
        weights = jnp.exp2(scores - power)
        mixed = wide("bhstgk,bhkd->bhstgd", weights.astype(q.dtype), v)
        part = (x.swapaxes(1, 2) for x in (mixed, weights.sum(-1, keepdims=True), power))
        return _merged(sums, seated, *part)

    zeros = jnp.zeros(grouped.shape, jnp.float32)
    sums = zeros, zeros[..., :1], zeros[..., :1] + _LOWEST
    for reads in plan.reads:
        sums = jax.lax.fori_loop(0, reads.batches, functools.partial(add, reads), sums)
    mixed = sums[0] / jnp.where(sums[1] == 0, 1, sums[1])  # a padding row reads nothing
    return mixed.swapaxes(1, 2).reshape(q.shape).astype(q.dtype)


def _merged(sums: _Sums, rows: Array, mixed: Array, mass: Array, power: Array) -> _Sums:
    highest = sums[2].at[rows].max(power, mode="drop")
    old = _power_of_two(sums[2] - highest)
    new = _power_of_two(power - highest.at[rows].get(mode="clip"))
    return (
        (sums[0] * old).at[rows].add(mixed * new, mode="drop"),
        (sums[1] * old).at[rows].add(mass * new, mode="drop"),
        highest,
    )


def _power_of_two(exponent: Array) -> Array:
    """Exact, which `exp2` is not, for whole exponents up to 0. Very low ones give 0."""
    biased = jnp.clip(exponent + 127, 0, 127).astype(jnp.int32)
    return jax.lax.bitcast_convert_type(biased << 23, jnp.float32)
