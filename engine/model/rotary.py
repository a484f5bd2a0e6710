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


def rope_frequencies(rope: Mapping[str, Any], dim: int) -> tuple[float, ...]:
    """From the `rope_parameters` of a transformers configuration, to rotate `dim` of each head."""
    if (kind := rope["rope_type"]) not in ("default", "linear", "llama3", "yarn", "proportional"):
        raise InputError(f"the rotary scaling {kind} is not supported")
    if (factor := 1 if kind == "default" else rope.get("factor", 1)) is None:
        raise InputError(f"the rotary scaling {kind} needs a factor")
    plain = rope["rope_theta"] ** -(np.arange(0, dim, 2) / dim)
    kept = np.zeros_like(plain)
    if kind == "llama3":  # it slows only the waves that turn few times within the original context
        turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    elif kind == "yarn":
        kept = _kept_by_yarn(rope, dim)
    elif kind == "proportional":  # the slowest waves stand still
        plain[int(rope.get("partial_rotary_factor", 1) * dim // 2) :] = 0
    return tuple((plain * (kept + (1 - kept) / factor)).tolist())


def _kept_by_yarn(rope: Mapping[str, Any], dim: int) -> Float[np.ndarray, " waves"]:
    """1 for the waves that turn often within the original context, falling to 0 for slow ones."""

    def wave_that_turns(times: float) -> float:
        period = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return dim / 2 * math.log(period, rope["rope_theta"])

    fast, slow = map(wave_that_turns, (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1))
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, dim - 1)
    return 1 - np.clip((np.arange(dim // 2) - fast) / (slow - fast or 1e-3), 0, 1)


def rope_scale(rope: Mapping[str, Any]) -> float:
    """YaRN also lengthens what it rotates, which sharpens attention over a longer context."""
    if rope["rope_type"] != "yarn":
        return 1
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth


def rotation(
    position: Int[Array, "rows tokens"],
    frequencies: Sequence[float],
    scale: float = 1,
    batch_invariant: bool = False,
) -> Rotate:
    """Rotates two dimensions for each frequency, from the start of a head, and leaves the rest.

    With `batch_invariant`, a token's result has the same bits in whichever row it is.
    """
    angles = position[..., None, None] * jnp.array(frequencies, jnp.float32)
    cos, sin = jnp.cos(angles) * scale, jnp.sin(angles) * scale
    times = _unfused_product if batch_invariant else jnp.multiply

    def rotate(x: Heads) -> Heads:
        low, high, rest = jnp.split(x, (len(frequencies), 2 * len(frequencies)), -1)
        halves = times(low, cos) - times(high, sin), times(high, cos) + times(low, sin)
        return jnp.concat((*halves, rest), axis=-1).astype(x.dtype)

    return rotate


def _unfused_product(x: Float[Array, "..."], y: Float[Array, "..."]) -> Float[Array, "..."]:
    """The bound changes no value, but keeps the compiler from making a fused multiply-add.

    On a CPU it may do that for only the last rows of a loop, which then round differently.
    """
    return jnp.minimum(x * y, np.finfo(np.float32).max)
