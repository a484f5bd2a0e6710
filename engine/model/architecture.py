"""A model as a list of blocks of typed layers. It holds sizes, and no arrays."""

import collections
import dataclasses
from typing import NamedTuple

from whiffletree.engine.model.layers.base import Layer


@dataclasses.dataclass(frozen=True)
class Adapter:
    """LoRA: each target W acts as W + (alpha / rank) B A."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    """The last parts of Hugging Face's module names, such as `q_proj`."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Block(NamedTuple):
    """One of Hugging Face's `model.layers`. Each of its layers computes `x += layer(norm(x))`."""

    mixer: Layer
    feed_forward: Layer


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    blocks: tuple[Block, ...]
    max_positions: int
    norm_epsilon: float = 1e-6
    tied_embedding: bool = True
    renamed_modules: tuple[tuple[str, str], ...] = ()
    """Pairs of a module's usual Hugging Face name and the name that this family gives it."""
    adapter: Adapter | None = None
    prefix: str = "model."
    """What the decoder's Hugging Face names begin with. Inside a vision wrapper it is longer."""
    zero_centred_norms: bool = False
    """Whether a norm scales by 1 + weight."""
    embedding_scale: float = 1
    per_layer_input_size: int = 0
    """The size of each block's own embedding of a token, if the model has those."""
    logit_cap: float | None = None
    """A final logit z becomes `cap * tanh(z / cap)`, before any temperature."""
    norms_after: bool = False
    """Whether a block computes `x += norm(layer(x))`, with no norm before the layer."""

    def __post_init__(self) -> None:
        # A layer finds its part of a token's routes by counting the layers that equal it.
        if sum(layer.routes_per_token() > 0 for layer in self.layers) > 1:
            raise ValueError("all layers that choose experts must be equal")

    @property
    def layers(self) -> collections.Counter[Layer]:
        """The distinct layers in order of first use, and how often each is used."""
        return collections.Counter(layer for block in self.blocks for layer in block)

    @property
    def route_width(self) -> int:
        """How many experts a token chooses on its way through all layers; 0 for a dense model."""
        return sum(count * layer.routes_per_token() for layer, count in self.layers.items())

    @property
    def recurrent(self) -> bool:
        return any(layer.state() for layer in self.layers)

    @property
    def lookback(self) -> int:
        return max(layer.lookback() for layer in self.layers)
