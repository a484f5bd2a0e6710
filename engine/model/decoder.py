"""One decoder for every family. The caller supplies whatever looks beyond a single token."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from whiffletree.engine.model.architecture import Architecture
from whiffletree.engine.model.scan import scan_layers
from whiffletree.engine.parallel.mesh import EXPERT_STORAGE, STORAGE

type Attend[State] = Callable[[Array, Array, Array, Array, State], tuple[Array, State]]
"""From queries, keys, values, the layer's index and a state, to mixed values and a new state.

Here and below, the index counts only the layers of that kind.
"""
type Recall[State] = Callable[[Array, Array, State], tuple[list[Array], State]]
"""From a convolution's input to that of each token's parent, grandparent and so on, or zeros."""
type Mix[State] = Callable[[Array, Mapping[str, Array], Array, State], tuple[Array, State]]
"""From the experts' input and the layer's weights to their output."""

_KEEP_ATTENTION = jax.checkpoint_policies.save_only_these_names("attention", "routes")
# Norms and activations are cheaper to compute again than to store.
_KEEP_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    _KEEP_ATTENTION, jax.checkpoint_policies.dots_with_no_batch_dims_saveable
)
_LAYER = "model.layers.{}."
_MODULES = {
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "o": "self_attn.o_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "conv_in": "conv.in_proj",
    "conv": "conv.conv",
    "conv_out": "conv.out_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "router": "mlp.gate",
    "expert_gate": "mlp.experts.{}.gate_proj",
    "expert_up": "mlp.experts.{}.up_proj",
    "expert_down": "mlp.experts.{}.down_proj",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "final_norm": "norm",
}
_LFM2_MODULES = _MODULES | {
    "o": "self_attn.out_proj",
    "q_norm": "self_attn.q_layernorm",
    "k_norm": "self_attn.k_layernorm",
    "gate": "feed_forward.w1",
    "up": "feed_forward.w3",
    "down": "feed_forward.w2",
    "attention_norm": "operator_norm",
    "mlp_norm": "ffn_norm",
    "final_norm": "embedding_norm",
}


class Weight(NamedTuple):
    stored_as: str
    """Its Hugging Face name. Each `{}` is a leading axis of ours: the layer, then the expert."""
    shape: tuple[int, ...]
    axes: tuple[str | tuple[str, ...] | None, ...]
    layers: tuple[int, ...] = ()
    """Those that have it."""

    @property
    def stacked(self) -> int:
        return self.stored_as.count("{}")


def weight_table(a: Architecture) -> dict[str, Weight]:
    """The weights that training changes: with an adapter, only its own."""
    if a.adapter is None:
        return base_table(a)
    table, base = {}, base_table(a)
    for name, target in adaptable(a).items():
        if target in a.adapter.targets:
            stored_as, (count, rows, columns), (_, by_row, by_column), layers = base[name]
            stem, rank = "base_model.model." + stored_as.removesuffix("weight"), a.adapter.rank
            table[f"{name}_a"] = Weight(
                f"{stem}lora_A.weight", (count, rank, columns), (None, None, by_column), layers
            )
            table[f"{name}_b"] = Weight(
                f"{stem}lora_B.weight", (count, rows, rank), (None, by_row, None), layers
            )
    return table


def adaptable(a: Architecture) -> dict[str, str]:
    """The matrices that can take an adapter, and what PEFT calls each."""
    # PEFT takes the MLP's names to mean the experts, wherever there are any.
    names = (
        "q",
        "k",
        "v",
        "o",
        "conv_in",
        "conv_out",
        *(() if a.experts else ("gate", "up", "down")),
    )
    table = base_table(a)
    return {name: table[name].stored_as.split(".")[-2] for name in names if name in table}


def base_table(a: Architecture) -> dict[str, Weight]:
    """Matrices keep Hugging Face's [out, in] layout, so neither way needs a transpose."""
    modules = _LFM2_MODULES if a.lfm2_names else _MODULES
    queries, keys = a.heads * a.head_dim, a.kv_heads * a.head_dim
    widening, narrowing = ("tensor", STORAGE), (STORAGE, "tensor")
    table = {
        "embedding": Weight("model.embed_tokens.weight", (a.vocab_size, a.hidden_size), widening),
        "final_norm": Weight(f"model.{modules['final_norm']}.weight", (a.hidden_size,), (None,)),
    }
    if not a.tied_embedding:
        table["head"] = Weight("lm_head.weight", (a.vocab_size, a.hidden_size), widening)

    def add(layers: tuple[int, ...], name: str, shape: tuple[int, ...], axes: Any = ()) -> None:
        stem, count = _LAYER + modules[name], len(layers)
        if layers:
            axes = axes or (None,) * len(shape)
            table[name] = Weight(f"{stem}.weight", (count, *shape), (None, *axes), layers)
        if layers and name in a.biased:
            table[f"{name}_bias"] = Weight(f"{stem}.bias", (count, shape[0]), (None, None), layers)

    for name, size in ("q", queries), ("k", keys), ("v", keys):
        add(a.attention_layers, name, (size, a.hidden_size), widening)
    add(a.attention_layers, "o", (a.hidden_size, queries), narrowing)
    add(a.convolution_layers, "conv_in", (3 * a.hidden_size, a.hidden_size), widening)
    add(a.convolution_layers, "conv", (a.hidden_size, 1, a.taps))
    add(a.convolution_layers, "conv_out", (a.hidden_size, a.hidden_size), narrowing)
    for name in "gate", "up":
        add(a.mlp_layers, name, (a.mlp_width, a.hidden_size), widening)
    add(a.mlp_layers, "down", (a.hidden_size, a.mlp_width), narrowing)
    add(a.expert_layers, "router", (a.experts, a.hidden_size), (None, STORAGE))
    for name in "expert_gate", "expert_up":
        shape = a.experts, a.expert_width, a.hidden_size
        add(a.expert_layers, name, shape, ("expert", "tensor", EXPERT_STORAGE))
    shape = a.experts, a.hidden_size, a.expert_width
    add(a.expert_layers, "expert_down", shape, ("expert", EXPERT_STORAGE, "tensor"))
    for name in "attention_norm", "mlp_norm":
        add(tuple(range(a.layers)), name, (a.hidden_size,))
    for name in "q_norm", "k_norm":
        add(a.attention_layers if a.qk_norm else (), name, (a.head_dim,))
    return table


def times_transposed(x: Array, matrix: Array) -> Array:
    return jnp.einsum("...i,oi->...o", x, matrix)


def _rounded(x: Array, y: Array) -> Array:
    """A product that cannot be fused into a sum, behind a bound that changes no value.

    A CPU may fuse it in a loop's last rows alone, and a token's bits would depend on its row.
    """
    return jnp.minimum(x * y, np.finfo(np.float32).max)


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
    def head(self) -> Array:
        return self.weight("embedding" if self.architecture.tied_embedding else "head")

    def __call__[State](
        self,
        tokens: Array,
        positions: Array,
        attend: Attend[State],
        state: State,
        *,
        recall: Recall[State] | None = None,
        mix: Mix[State] | None = None,
        remat: bool = False,
        forward_only: bool = False,
        multiply: Callable[[Array, Array], Array] = times_transposed,
        place: Callable[[Array], Array] = lambda x: x,
        place_embedding: Callable[[Array], Array] = lambda x: x,
    ) -> tuple[Array, State]:
        """Final hidden states, [rows, tokens, width]. `place` pins them to their devices.

        `forward_only` reads weights where they lie, which would make a gradient slow.
        """
        a = self.architecture
        angles = positions[..., None, None] * jnp.array(a.rope_frequencies, jnp.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        layers_of = {n: w.layers for n, w in (base_table(a) | weight_table(a)).items() if w.stacked}

        def norm(x: Array, scale: Array) -> Array:
            wide = x.astype(jnp.float32)
            wide *= jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + a.norm_epsilon)
            return (wide * scale).astype(x.dtype)

        def rotate(x: Array) -> Array:
            (low, high), times = jnp.split(x, 2, -1), _rounded if forward_only else jnp.multiply
            halves = times(low, cos) - times(high, sin), times(high, cos) + times(low, sin)
            return jnp.concat(halves, axis=-1).astype(x.dtype)

        def layer(carry: tuple[Array, State], inputs: dict[str, Any]) -> tuple[Array, State]:
            (x, state), w = carry, inputs
            if forward_only:
                w = {n: self.weight(n)[inputs[n]] for n in layers_of if n in inputs}

            def project(name: str, x: Array) -> Array:
                y = multiply(x, w[name])
                if a.adapter and f"{name}_a" in w:
                    y += (x @ w[f"{name}_a"].T * a.adapter.scale) @ w[f"{name}_b"].T
                return y + w[f"{name}_bias"] if name in a.biased else y

            h = norm(x, w["attention_norm"])
            if "conv" in w:
                assert recall is not None
                before, after, h = jnp.split(project("conv_in", h), 3, -1)
                earlier, state = recall(h := before * h, inputs["convolution_index"], state)
                kernel = w["conv"][:, 0, ::-1].T.astype(jnp.float32)
                mixed = sum(tap * each for tap, each in zip(kernel, [h, *earlier], strict=True))
                mixed = jnp.asarray(mixed + w.get("conv_bias", 0), x.dtype)
                x = place(x + project("conv_out", after * mixed))
            else:
                q, k, v = (project(n, h).reshape(*tokens.shape, -1, a.head_dim) for n in "qkv")
                if a.qk_norm:
                    q, k = norm(q, w["q_norm"]), norm(k, w["k_norm"])
                mixed, state = attend(rotate(q), rotate(k), v, inputs["attention_index"], state)
                x = place(x + project("o", mixed.reshape(*tokens.shape, -1)))
            h = norm(x, w["mlp_norm"])
            if "router" in w:
                assert mix is not None
                h, state = mix(h, w, inputs["expert_index"], state)
            else:
                h = project("down", jax.nn.silu(project("gate", h)) * project("up", h))
            return place(x + h), state

        members = layers_of | {
            "attention_index": a.attention_layers,
            "convolution_index": a.convolution_layers,
            "expert_index": a.expert_layers,
        }
        stacks = {name: jnp.arange(len(layers)) for name, layers in members.items()}
        if not forward_only:
            stacks |= {name: self.weight(name) for name in layers_of}
        # Through float32, so that the gradients of a frequent token are not summed in bfloat16.
        embedding = place_embedding(self.weight("embedding"))
        embedded = embedding.astype(jnp.float32)[tokens].astype(self.head.dtype)
        x, state = scan_layers(
            jax.checkpoint(layer, policy=_KEEP_ATTENTION if remat else _KEEP_PRODUCTS),
            (place(embedded), state),
            stacks,
            [frozenset(name for name in members if n in members[name]) for n in range(a.layers)],
        )
        return norm(x, self.weight("final_norm")), state


def trainable[T](tree: T) -> T:
    """Without the frozen bases of its decoders."""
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
