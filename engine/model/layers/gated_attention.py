"""Qwen3.5's attention: `q_proj` also gives a gate for each head's output."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from whiffletree.engine.model.layers.attention import Attention
from whiffletree.engine.model.layers.base import (
    DecodeStep,
    Hidden,
    LayerWeights,
    Step,
    Tree,
    TreePass,
    Weight,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GatedWeights(LayerWeights):
    """Gives plain attention its queries, and gates what it sends to `o_proj`."""

    q: Float[Array, "rows tokens queries"]
    gate: Float[Array, "rows tokens queries"]

    def linear(self, name: str, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        if name == "q":
            return self.q
        return super().linear(name, x * jax.nn.sigmoid(self.gate) if name == "o" else x)


@dataclasses.dataclass(frozen=True)
class GatedAttention(Attention):
    def weights(self) -> dict[str, Weight]:
        table = super().weights()
        for name in table.keys() & {"q", "q_bias"}:
            rows, *columns = table[name].shape
            table[name] = table[name]._replace(shape=(2 * rows, *columns))
        return table

    def tree_pass(self, tree: Tree) -> TreePass:
        attend = super().tree_pass(tree)
        return lambda x, w: attend(x, self._gated(x, w))

    def decode_step(self, step: Step) -> DecodeStep:
        attend = super().decode_step(step)
        return lambda x, w, cache: attend(x, self._gated(x, w), cache)

    def _gated(self, x: Hidden, w: LayerWeights) -> LayerWeights:
        by_head = w.linear("q", x).reshape(*x.shape[:2], self.heads, -1)
        q, gate = (half.reshape(*x.shape[:2], -1) for half in jnp.split(by_head, 2, -1))
        return _GatedWeights(**vars(w), q=q, gate=gate)
