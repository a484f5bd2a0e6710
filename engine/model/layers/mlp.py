"""The gated feed-forward layer (SwiGLU)."""

import dataclasses

import jax

from whiffletree.engine.model.layers.base import (
    COLUMN_PARALLEL,
    ROW_PARALLEL,
    DecodeStep,
    Hidden,
    Layer,
    LayerWeights,
    Step,
    Tree,
    TreePass,
    Weight,
    linear,
)


@dataclasses.dataclass(frozen=True)
class MLP(Layer):
    hidden_size: int
    intermediate_size: int
    bias: bool = False

    def weights(self) -> dict[str, Weight]:
        shape = self.intermediate_size, self.hidden_size
        return {
            **linear("gate", "mlp.gate_proj", shape, COLUMN_PARALLEL, self.bias),
            **linear("up", "mlp.up_proj", shape, COLUMN_PARALLEL, self.bias),
            **linear("down", "mlp.down_proj", shape[::-1], ROW_PARALLEL, self.bias),
        }

    def tree_pass(self, tree: Tree) -> TreePass:
        return _swiglu

    def decode_step(self, step: Step) -> DecodeStep:
        return lambda x, w, cache: (_swiglu(x, w), cache)


def _swiglu(x: Hidden, w: LayerWeights) -> Hidden:
    return w.linear("down", jax.nn.silu(w.linear("gate", x)) * w.linear("up", x))
