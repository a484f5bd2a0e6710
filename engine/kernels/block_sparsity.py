"""Which blocks of queries see which blocks of keys, in a forest laid out depth first."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

type ByBlock = Int[Array, "blocks block"]


def depths(ends: ByBlock) -> ByBlock:
    """A token's ancestors are the tokens before it whose subtrees have not ended."""
    ended = jnp.zeros(ends.size, jnp.int32).at[ends].add(1, mode="drop").cumsum()
    return (jnp.arange(ends.size, dtype=jnp.int32) - ended).reshape(ends.shape)


def live_pairs(ends: ByBlock, window: int | None) -> Bool[Array, "query_blocks key_blocks"]:
    """Exactly the pairs in which some query sees some key."""
    blocks, block = ends.shape
    key = jnp.arange(blocks, dtype=jnp.int32)
    query = key[:, None]
    if window is None:
        return (key <= query) & (query * block < ends.max(1))
    # A key's subtree covers a later block, or its start, or none of it. The key is seen from that
    # block iff the shallowest of the covered tokens is near enough.
    depth, start = depths(ends), query[..., None] * block
    at_end = jax.lax.cummin(depth, 1).ravel()[ends - 1]
    shallowest = jnp.where(start + block <= ends, depth.min(1)[:, None, None], at_end)
    return (key <= query) & ((start < ends) & (shallowest - depth < window)).any(2)


def listed(
    live: Bool[Array, "rows columns"],
) -> tuple[Int[Array, "rows columns"], Int[Array, " rows"]]:
    """For each row, the columns in order with the live ones first, and how many those are."""
    return jnp.argsort(~live, axis=1, stable=True).astype(jnp.int32), live.sum(1, dtype=jnp.int32)
