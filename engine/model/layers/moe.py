"""A mixture of SwiGLU experts, whose routing in the sampler the trainer can replay."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, UInt16

from whiffletree.engine.kernels.moe_dispatch import Experts, moe_replicated, moe_sharded
from whiffletree.engine.model.layers.base import (
    Cache,
    DecodeStep,
    Hidden,
    Layer,
    LayerWeights,
    Split,
    Step,
    Tree,
    TreePass,
    Weight,
)
from whiffletree.engine.parallel.mesh import EXPERT_STORAGE, STORAGE


@dataclasses.dataclass(frozen=True)
class MoE(Layer):
    hidden_size: int
    intermediate_size: int
    experts: int
    experts_per_token: int
    normalised_gates: bool = False
    """Whether the gates of a token's chosen experts sum to 1."""

    def weights(self) -> dict[str, Weight]:
        count, hidden, inner = self.experts, self.hidden_size, self.intermediate_size
        table = {"router": Weight("mlp.gate.weight", (count, hidden), (None, STORAGE))}
        for name, shape, axes in (
            ("gate", (inner, hidden), ("tensor", EXPERT_STORAGE)),
            ("up", (inner, hidden), ("tensor", EXPERT_STORAGE)),
            ("down", (hidden, inner), (EXPERT_STORAGE, "tensor")),
        ):
            table[f"expert_{name}"] = Weight(
                f"mlp.experts.{{}}.{name}_proj.weight",
                (count, *shape),
                ("expert", *axes),
                active_share=self.experts_per_token / count,
            )
        return table

    def tree_pass(self, tree: Tree) -> TreePass:
        def run(x: Hidden, w: LayerWeights) -> Hidden:
            recorded, count = tree.routes, self.experts_per_token
            if recorded is not None:
                recorded = jax.lax.dynamic_slice_in_dim(recorded, w.index * count, count, axis=2)
            choice, gates = self._route(x, w, recorded)
            # Padding goes to no expert, since it would all crowd into the same ones.
            used = jnp.arange(x.shape[1]) < tree.nodes[:, None]
            choice = jnp.where(used[..., None], choice, self.experts)
            return moe_sharded(x, choice, gates, _experts(w), tree.mesh)

        return run

    def decode_step(self, step: Step) -> DecodeStep:
        def run(x: Hidden, w: LayerWeights, cache: Cache) -> tuple[Hidden, Cache]:
            choice, gates = self._route(x, w)
            wanted = jnp.where(step.used[..., None], choice, self.experts)
            return moe_replicated(x, wanted, gates, _experts(w), step.mesh), {"routes": choice}

        return run

    def routes_per_token(self) -> int:
        return self.experts_per_token

    def splits(self) -> Sequence[Split]:
        return (Split("experts", self.experts, ("expert",)),)

    def _route(
        self, x: Hidden, w: LayerWeights, recorded: UInt16[Array, "rows tokens k"] | None = None
    ) -> tuple[Int[Array, "rows tokens k"], Float[Array, "rows tokens k"]]:
        """Each token's experts and their gates. A valid record replaces the router's choice."""
        logits = jnp.einsum("...d,ed->...e", x, w["router"], preferred_element_type=jnp.float32)
        choice = jax.lax.top_k(jax.lax.stop_gradient(logits), self.experts_per_token)[1]
        if recorded is not None:
            choice = jnp.where((recorded < self.experts).all(-1, keepdims=True), recorded, choice)
        # Saved for the backward pass, where a near tie could otherwise fall the other way.
        choice = checkpoint_name(choice, "routes")
        is_chosen = choice[..., None] == jnp.arange(self.experts)
        chosen = jnp.where(is_chosen, logits[..., None, :], 0).sum(-1)
        total = jax.nn.logsumexp(chosen if self.normalised_gates else logits, -1, keepdims=True)
        return choice, jnp.exp(chosen - total)


def _experts(w: LayerWeights) -> Experts:
    return Experts(w["expert_gate"], w["expert_up"], w["expert_down"])
