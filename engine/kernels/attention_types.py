"""What every attention kernel takes: the arrays of one pack, and how a score is made."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

type Queries = Float[Array, "tokens heads dim"]
"""Attention's output has the same shape."""
type Keys = Float[Array, "tokens kv_heads dim"]
"""Values have the same shape."""
type SubtreeEnd = Int[Array, " tokens"]
type Attended = tuple[Queries, Float[Array, "tokens heads"]]
"""The output, and the log-sum-exp of each query's scores. Both have gradients."""


@dataclasses.dataclass(frozen=True)
class Scoring:
    window: int | None = None
    """A token sees itself and its nearest `window - 1` ancestors."""
    scale: float | None = None
    """Multiplies the product of a query and a key. By default it is `dim ** -0.5`."""
    cap: float | None = None
    """A scaled product s becomes `cap * tanh(s / cap)`."""

    def scale_for(self, dim: int) -> float:
        return self.scale or dim**-0.5

    def capped(self, scores: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jnp.tanh(scores * (1 / self.cap)) * self.cap if self.cap else scores

    def through_cap(
        self, gradient: Float[Array, "*shape"], capped: Float[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        """The gradient before the cap, from that after it. `capped` may be -inf where hidden."""
        if not self.cap:
            return gradient
        return gradient * jnp.maximum(1 - capped * capped * self.cap**-2, 0)


PLAIN = Scoring()
