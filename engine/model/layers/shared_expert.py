"""Qwen3.5's mixture of experts: the routed ones, plus a gated MLP that every token goes through."""

import dataclasses

import jax

from whiffletree.engine.model.layers.base import Hidden, LayerWeights, Weight
from whiffletree.engine.model.layers.mlp import MLP
from whiffletree.engine.model.layers.moe import Choice, FusedMoE, Gates, Mix


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedExpertMoE(FusedMoE):
    shared_size: int

    def weights(self) -> dict[str, Weight]:
        # It takes no adapter, since PEFT reads these modules' names as those of the routed experts.
        shared = {
            f"shared_{name}": weight._replace(
                stored_as=weight.stored_as.replace("mlp.", "mlp.shared_expert."), adaptable=False
            )
            for name, weight in MLP(self.hidden_size, self.shared_size).weights().items()
        }
        gate = Weight("mlp.shared_expert_gate.weight", (1, self.hidden_size))
        return super().weights() | shared | {"shared_share": gate}

    def _output(self, x: Hidden, w: LayerWeights, choice: Choice, gates: Gates, mix: Mix) -> Hidden:
        inner = jax.nn.silu(w.linear("shared_gate", x)) * w.linear("shared_up", x)
        shared = jax.nn.sigmoid(w.linear("shared_share", x)) * w.linear("shared_down", inner)
        return super()._output(x, w, choice, gates, mix) + shared
