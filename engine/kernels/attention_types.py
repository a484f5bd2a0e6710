"""The arrays that every tree attention kernel takes: those of one pack."""

from jaxtyping import Array, Float, Int

type Queries = Float[Array, "tokens heads dim"]
"""Attention's output has the same shape."""
type Keys = Float[Array, "tokens kv_heads dim"]
"""Values have the same shape."""
type SubtreeEnd = Int[Array, " tokens"]
