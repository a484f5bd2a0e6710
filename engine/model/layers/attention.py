"""Grouped-query attention with rotary positions."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from whiffletree.engine.kernels.attention_types import PLAIN, Scoring
from whiffletree.engine.kernels.cached_attention import cached_attention, within_window
from whiffletree.engine.kernels.tree_attention import (
    Sinks,
    attention_over,
    attention_path,
)
from whiffletree.engine.model.layers.base import (
    COLUMN_PARALLEL,
    ROW_PARALLEL,
    Cache,
    CacheArray,
    DecodeStep,
    Hidden,
    Layer,
    LayerWeights,
    Split,
    Step,
    Tree,
    TreePass,
    Weight,
    linear,
)
from whiffletree.engine.model.rotary import Heads, Rotate, rotation


@dataclasses.dataclass(frozen=True)
class Attention(Layer):
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rope_frequencies: tuple[float, ...]
    """With fewer than `head_dim / 2`, only the start of each head is rotated."""
    qk_norm: bool = False
    biased: tuple[str, ...] = ()
    """Those of q, k, v and o that have a bias."""
    rope_scale: float = 1
    scoring: Scoring = PLAIN
    """The sliding window, and the scale and cap of the logits."""
    sinks: bool = False
    """Whether each head learns a logit that takes weight in every softmax, and has no value."""
    norm_across_heads: bool = False
    """Whether `qk_norm` takes all of a token's heads as one vector."""

    def weights(self) -> dict[str, Weight]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        table: dict[str, Weight] = {}
        for name, shape, axes in (
            ("q", (queries, self.hidden_size), COLUMN_PARALLEL),
            ("k", (keys, self.hidden_size), COLUMN_PARALLEL),
            ("v", (keys, self.hidden_size), COLUMN_PARALLEL),
            ("o", (self.hidden_size, queries), ROW_PARALLEL),
        ):
            table |= linear(name, f"self_attn.{name}_proj", shape, axes, name in self.biased)
        for name, whole in (("q_norm", queries), ("k_norm", keys)) if self.qk_norm else ():
            size = whole if self.norm_across_heads else self.head_dim
            table[name] = Weight(f"self_attn.{name}.weight", (size,))
        if self.sinks:
            table["sinks"] = Weight("self_attn.sinks", (self.heads,))
        return table

    def tree_pass(self, tree: Tree) -> TreePass:
        path = attention_path(tree.mesh, self.head_dim, tree.dtype)
        attend = attention_over(tree.subtree_end, tree.mesh, path, self.scoring)
        rotate = rotation(tree.position, self.rope_frequencies, self.rope_scale)
        return lambda x, w: _output(attend(*self._qkv(x, w, rotate), self._sinks(w)), w)

    def decode_step(self, step: Step) -> DecodeStep:
        rotate = rotation(
            step.position, self.rope_frequencies, self.rope_scale, batch_invariant=True
        )
        window = self.scoring.window
        plan = within_window(step.plan, step.position, window) if window else step.plan

        def run(x: Hidden, w: LayerWeights, cache: Cache) -> tuple[Hidden, Cache]:
            q, k, v = self._qkv(x, w, rotate)
            at = w.index, jnp.arange(self.kv_heads), step.slots[..., None]
            keys = cache["keys"].at[at].set(k, mode="drop")
            values = cache["values"].at[at].set(v, mode="drop")
            attended = cached_attention(
                q, keys, values, w.index, step.position, plan, self.scoring, self._sinks(w)
            )
            return _output(attended, w), {"keys": keys, "values": values}

        return run

    def cache(self, slots: int) -> dict[str, CacheArray]:
        by_head = CacheArray((self.kv_heads, slots, self.head_dim), ("tensor",))
        return {"keys": by_head, "values": by_head}

    def flops(self, tokens: int, pairs: int) -> int:
        if self.scoring.window:  # a little too many, as tokens near a root see less than a window
            pairs = min(pairs, tokens * self.scoring.window)
        return 4 * self.heads * self.head_dim * pairs

    def splits(self) -> Sequence[Split]:
        return (
            Split("key-value heads", self.kv_heads, ("tensor",)),
            Split("attention heads", self.heads, ("sequence", "tensor")),
        )

    def _sinks(self, w: LayerWeights) -> Sinks:
        return w["sinks"] if self.sinks else None

    def _qkv(self, x: Hidden, w: LayerWeights, rotate: Rotate) -> tuple[Heads, Heads, Heads]:
        q, k, v = (w.linear(name, x).reshape(*x.shape[:2], -1, self.head_dim) for name in "qkv")
        if self.qk_norm:
            q, k = _normed(w, "q_norm", q), _normed(w, "k_norm", k)
        return rotate(q), rotate(k), v


def _normed(w: LayerWeights, name: str, x: Heads) -> Heads:
    """Over each head or over them all, as the size of the norm's weight says."""
    return w.norm(name, x.reshape(*x.shape[:2], -1, len(w[name]))).reshape(x.shape)


def _output(attended: Heads, w: LayerWeights) -> Hidden:
    return w.linear("o", attended.reshape(*attended.shape[:2], -1))


def attention_kernels(layers: Iterable[Layer], mesh: Mesh, dtype: DTypeLike) -> str:
    """The names of the tree attention kernels that these layers train with, to tell the user."""
    sizes = {layer.head_dim for layer in layers if isinstance(layer, Attention)}
    paths = {size: attention_path(mesh, size, dtype) for size in sorted(sizes)}
    if len(set(paths.values())) > 1:
        return " + ".join(f"{path} (heads of {size})" for size, path in paths.items())
    return next(iter(paths.values()), "no")
