"""gpt-oss's mixture of experts: biases on the router and the experts, and a clamped SwiGLU."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from whiffletree.engine.model.layers.base import Hidden, LayerWeights, Weight
from whiffletree.engine.model.layers.moe import Choice, FusedMoE, Gates, Mix


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    alpha: float
    limit: float

    def __call__(
        self, gate: Float[Array, "*shape"], up: Float[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)


@dataclasses.dataclass(frozen=True)
class BiasedMoE(FusedMoE):
    """Its files hold each matrix as [in, out], with the outputs of gate and up alternating."""

    def weights(self) -> dict[str, Weight]:
        table, count = super().weights(), self.experts
        return table | {
            "router_bias": Weight("mlp.gate.bias", (count,)),
            "expert_gate_up": table["expert_gate_up"]._replace(stored_axes=((0,), (3,), (2, 1))),
            "expert_down": table["expert_down"]._replace(stored_axes=((0,), (2,), (1,))),
            "expert_gate_up_bias": Weight(
                "mlp.experts.gate_up_proj_bias",
                (count, 2, self.intermediate_size),
                ("expert", None, "tensor"),
                active_share=0,
                stored_axes=((0,), (2, 1)),
            ),
            "expert_down_bias": Weight(
                "mlp.experts.down_proj_bias", (count, self.hidden_size), active_share=0
            ),
        }

    def _logits(self, x: Hidden, w: LayerWeights) -> Float[Array, "rows tokens experts"]:
        return super()._logits(x, w) + w["router_bias"]

    def _output(self, x: Hidden, w: LayerWeights, choice: Choice, gates: Gates, mix: Mix) -> Hidden:
        # Added here, since inside an expert each device along `tensor` would add it again.
        shares = (jax.nn.one_hot(choice, self.experts) * gates[..., None]).sum(-2)
        bias = shares.astype(x.dtype) @ w["expert_down_bias"]
        return super()._output(x, w, choice, gates, mix) + bias
