"""Rotary position embeddings (RoPE)."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from whiffletree.proxy.errors import InputError

type Heads = Float[Array, "rows tokens heads head_dim"]
type Rotate = Callable[[Heads], Heads]


def rope_frequencies(rope: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    """From the `rope_parameters` of a transformers configuration."""
    if (kind := rope["rope_type"]) not in ("default", "linear", "llama3"):
        raise InputError(f"the rotary scaling {kind} is not supported")
    plain = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
    kept = np.zeros_like(plain)
    if kind == "llama3":  # it slows only the waves that turn few times within the original context
        turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    factor = 1 if kind == "default" else rope["factor"]
    return tuple((plain * (kept + (1 - kept) / factor)).tolist())


def rotation(
    position: Int[Array, "rows tokens"], frequencies: Sequence[float], batch_invariant: bool = False
) -> Rotate:
    """With `batch_invariant`, a token's result has the same bits in whichever row it is."""
    angles = position[..., None, None] * jnp.array(frequencies, jnp.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    times = _unfused_product if batch_invariant else jnp.multiply

    def rotate(x: Heads) -> Heads:
        low, high = jnp.split(x, 2, -1)
        halves = times(low, cos) - times(high, sin), times(high, cos) + times(low, sin)
        return jnp.concat(halves, axis=-1).astype(x.dtype)

    return rotate


def _unfused_product(x: Float[Array, "..."], y: Float[Array, "..."]) -> Float[Array, "..."]:
    """The bound changes no value, but keeps the compiler from making a fused multiply-add.

    On a CPU it may do that for only the last rows of a loop, which then round differently.
    """
    return jnp.minimum(x * y, np.finfo(np.float32).max)
