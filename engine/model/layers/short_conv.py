"""LFM2's gated short convolution, over each token and its nearest ancestors."""

import dataclasses

import jax.numpy as jnp

from whiffletree.engine.model.layers.base import (
    COLUMN_PARALLEL,
    ROW_PARALLEL,
    Cache,
    CacheArray,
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
class ShortConv(Layer):
    hidden_size: int
    kernel_size: int
    bias: bool = False

    def weights(self) -> dict[str, Weight]:
        size = self.hidden_size
        return {
            **linear("conv_in", "conv.in_proj", (3 * size, size), COLUMN_PARALLEL, self.bias),
            "conv": Weight("conv.conv.weight", (size, 1, self.kernel_size)),
            **({"conv_bias": Weight("conv.conv.bias", (size,))} if self.bias else {}),
            **linear("conv_out", "conv.out_proj", (size, size), ROW_PARALLEL, self.bias),
        }

    def tree_pass(self, tree: Tree) -> TreePass:
        def run(x: Hidden, w: LayerWeights) -> Hidden:
            x, gate = _input_and_gate(x, w)
            return _output([x, *tree.ancestors(x, self.lookback())], gate, w)

        return run

    def decode_step(self, step: Step) -> DecodeStep:
        def run(x: Hidden, w: LayerWeights, cache: Cache) -> tuple[Hidden, Cache]:
            x, gate = _input_and_gate(x, w)
            inputs = cache["inputs"].at[w.index, step.slots].set(x, mode="drop")
            earlier = step.ancestors(inputs, w.index, self.lookback())
            return _output([x, *earlier], gate, w), {"inputs": inputs}

        return run

    def cache(self, slots: int) -> dict[str, CacheArray]:
        """Every token's input is kept, so that a request can branch off after any of them."""
        return {"inputs": CacheArray((slots, self.hidden_size), (None, "tensor"))}

    def lookback(self) -> int:
        return self.kernel_size - 1


def _input_and_gate(x: Hidden, w: LayerWeights) -> tuple[Hidden, Hidden]:
    input_gate, output_gate, x = jnp.split(w.linear("conv_in", x), 3, -1)
    return input_gate * x, output_gate


def _output(inputs: list[Hidden], gate: Hidden, w: LayerWeights) -> Hidden:
    """`inputs` are those of each token, its parent and so on: the kernel's order, reversed."""
    kernel = w["conv"][:, 0, ::-1].T.astype(jnp.float32)
    total = sum(factor * each for factor, each in zip(kernel, inputs, strict=True))
    total = jnp.asarray(total + w.arrays.get("conv_bias", 0), gate.dtype)
    return w.linear("conv_out", gate * total)
