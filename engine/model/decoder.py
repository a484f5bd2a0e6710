"""One decoder for every family: an embedding, the architecture's blocks, and a final norm."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, UInt16

from whiffletree.engine.model.architecture import Architecture, Block
from whiffletree.engine.model.layers.base import (
    Cache,
    Hidden,
    Layer,
    LayerWeights,
    Matmul,
    Step,
    Tree,
    Weight,
    rms_norm,
    times_transposed,
)
from whiffletree.engine.model.params import BLOCK_NORMS, base_table, weight_table
from whiffletree.engine.model.scan import scan_blocks
from whiffletree.engine.parallel.mesh import PACKS, sharding
from whiffletree.proxy.errors import InputError

type Routes = UInt16[Array, "rows tokens route_width"]
type Caches = tuple[Cache, ...]
"""One for each of `Architecture.layers`, in that order."""

_KEEP_ATTENTION = jax.checkpoint_policies.save_only_these_names("attention", "routes")
# Norms and activations are cheaper to compute again than to store.
_KEEP_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    _KEEP_ATTENTION, jax.checkpoint_policies.dots_with_no_batch_dims_saveable
)
_INDICES = "layer indices"


@struct.dataclass
class Decoder:
    """Computes in the type of its weights, with norms, rotations and gates in float32.

    With an adapter, its own weights are the adapter's, and `base` holds the frozen ones.
    """

    architecture: Architecture = struct.field(pytree_node=False)
    weights: dict[str, Array]
    base: "Decoder | None" = None

    @staticmethod
    def made(
        architecture: Architecture, make: Callable[[Weight], Any], base: "Decoder | None" = None
    ) -> "Decoder":
        weights = {name: make(weight) for name, weight in weight_table(architecture).items()}
        return Decoder(architecture, weights, base)

    def on(self, base: "Decoder | None") -> "Decoder":
        """The same weights, over another base or none."""
        return Decoder(self.architecture, self.weights, base)

    def weight(self, name: str) -> Array:
        if self.base is not None and name not in self.weights:
            return self.base.weight(name)
        return self.weights[name]

    @property
    def head(self) -> Float[Array, "vocab hidden"]:
        return self.weight("embedding" if self.architecture.tied_embedding else "head")

    def tree_pass(self, tokens: Int[Array, "packs tokens"], tree: Tree, remat: bool) -> Hidden:
        """The final hidden states of the trainer's packs."""
        a = self.architecture
        if a.route_width and tree.routes is not None and tree.routes.shape[-1] != a.route_width:
            raise InputError(
                f"the sampler recorded {tree.routes.shape[-1]} experts for each token, and this "
                f"model chooses {a.route_width}: they are not the same model"
            )

        def pin(x: Array, *axes: str | tuple[str, ...]) -> Array:
            pinned: Array = jax.lax.with_sharding_constraint(x, sharding(tree.mesh, *axes))
            return pinned

        def run(block: Block, x: Hidden, arrays: dict[str, Array]) -> Hidden:
            for layer, norm, w in self._layers_of(block, arrays, times_transposed):
                x = pin(x + passes[layer](w.norm(norm, x), w), PACKS, "sequence")
            return x

        tokens, position = (pin(each, PACKS, "sequence") for each in (tokens, tree.position))
        passes = {layer: layer.tree_pass(tree._replace(position=position)) for layer in a.layers}
        # Gathered first, since otherwise every device would look up the tokens of every pack.
        x = pin(self._embed(pin(self.weight("embedding"), "tensor"), tokens), PACKS, "sequence")
        policy = _KEEP_ATTENTION if remat else _KEEP_PRODUCTS
        x = self._scan(jax.checkpoint(run, policy=policy, static_argnums=(0,)), x, self.weight)
        return rms_norm(x, self.weight("final_norm"), a.norm_epsilon, a.zero_centred_norms)

    def decode_step(
        self, tokens: Int[Array, "rows tokens"], step: Step, caches: Caches, matmul: Matmul
    ) -> tuple[Hidden, Caches, Routes]:
        """The final hidden states of a sampler's call, the caches after it, and its routes."""
        a = self.architecture
        steps = {layer: layer.decode_step(step) for layer in a.layers}
        type Carry = tuple[Hidden, Caches, Array]

        def run(block: Block, carry: Carry, numbers: dict[str, Array]) -> Carry:
            x, caches, routes = carry
            by_layer = dict(zip(steps, caches, strict=True))
            arrays = {n: at if n == _INDICES else self.weight(n)[at] for n, at in numbers.items()}
            for layer, norm, w in self._layers_of(block, arrays, matmul):
                change, cache = steps[layer](w.norm(norm, x), w, by_layer[layer])
                if layer.routes_per_token():
                    routes = routes.at[:, :, w.index].set(cache.pop("routes").astype(routes.dtype))
                x, by_layer[layer] = x + change, cache
            return x, tuple(by_layer.values()), routes

        per_layer = max(layer.routes_per_token() for layer in a.layers)
        routes = jnp.zeros((*tokens.shape, a.route_width // (per_layer or 1), per_layer), "uint16")
        start: Carry = self._embed(self.weight("embedding"), tokens), caches, routes
        # The scans run over numbers, and `run` indexes the weights. Splitting the weights
        # between the scans suits a gradient, but here it would copy them in every call.
        x, caches, routes = self._scan(run, start, lambda name: jnp.arange(len(self.weight(name))))
        hidden = rms_norm(x, self.weight("final_norm"), a.norm_epsilon, a.zero_centred_norms)
        return hidden, caches, routes.reshape(*tokens.shape, a.route_width)

    def _embed(
        self, table: Float[Array, "vocab hidden"], tokens: Int[Array, "rows tokens"]
    ) -> Hidden:
        # Through float32, so that the gradients of a frequent token are not summed in bfloat16.
        return table.astype(jnp.float32)[tokens].astype(self.head.dtype)

    def _scan[Carry](
        self,
        run: Callable[[Block, Carry, dict[str, Array]], Carry],
        carry: Carry,
        stack: Callable[[str], Array],
    ) -> Carry:
        """Gives `run` each block's entry of `stack(name)`, for every weight that the block has."""
        a = self.architecture
        table = base_table(a) | weight_table(a)
        users = {name: {a.blocks[n] for n in w.blocks} for name, w in table.items() if w.blocks}
        stacks = {name: stack(name) for name in users}
        order = [layer for block in a.blocks for layer in block]
        indices = [order[:at].count(layer) for at, layer in enumerate(order)]
        stacks[_INDICES] = jnp.array(indices).reshape(len(a.blocks), -1)
        return scan_blocks(run, carry, a.blocks, stacks, users | {_INDICES: set(a.blocks)})

    def _layers_of(
        self, block: Block, arrays: Mapping[str, Array], matmul: Matmul
    ) -> Iterator[tuple[Layer, str, LayerWeights]]:
        """Each layer of a block, with the name of the norm before it and its weights."""
        a = self.architecture
        scale = a.adapter.scale if a.adapter else None
        for layer, norm, index in zip(block, BLOCK_NORMS, arrays[_INDICES], strict=True):
            w = LayerWeights(arrays, index, a.norm_epsilon, scale, matmul, a.zero_centred_norms)
            yield layer, norm, w


def trainable[T](tree: T) -> T:
    """The same pytree without the frozen bases of its decoders."""
    part: T = jax.tree.map(lambda x: x.on(None) if _is_decoder(x) else x, tree, is_leaf=_is_decoder)
    return part


def completed[T](part: T, like: T) -> T:
    """The inverse of `trainable`, with the bases of `like`."""
    whole: T = jax.tree.map(
        lambda x, other: x.on(other.base) if _is_decoder(x) else x, part, like, is_leaf=_is_decoder
    )
    return whole


def _is_decoder(node: object) -> bool:
    return isinstance(node, Decoder)
