"""How much work packs hold, and how many FLOPs their gradient takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from whiffletree.engine.model.architecture import Architecture
from whiffletree.engine.model.layers.base import Weight
from whiffletree.engine.model.params import base_table, weight_table
from whiffletree.engine.parallel import placement
from whiffletree.engine.trainer.packing import TreeBatch


class Work(NamedTuple):
    """What packs hold, apart from their padding."""

    tokens: int
    pairs: int
    """Pairs of a query and a key that it sees."""
    targets: int


def work_of(batches: Sequence[TreeBatch], mesh: Mesh) -> Work:
    """The work in all hosts' packs. Every process must call it."""
    own = np.sum(
        [(b.nodes, b.position.sum(1, np.int64) + b.nodes, b.targets) for b in batches], axis=0
    )
    # Devices hold 32 bits, and a long path has more pairs than that.
    halves: list[Any] = [half.T.astype(np.int32) for half in np.divmod(own, 2**24)]
    high, low = (
        placement.fetched(half).sum(0, np.int64) for half in placement.placed(halves, mesh)
    )
    return Work(*(high * 2**24 + low).tolist())


def gradient_flops(a: Architecture, work: Work) -> int:
    """The FLOPs of a forward and a backward pass, with nothing recomputed.

    A product with a weight is made three times, or twice if the weight is frozen.
    """

    def per_token(weight: Weight) -> int:
        is_matrix = weight.stacked and len(weight.shape) > 2
        return round(math.prod(weight.shape) * weight.active_share) if is_matrix else 0

    trained = weight_table(a)
    products = sum(
        (6 if name in trained else 4) * per_token(weight)
        for name, weight in (base_table(a) | trained).items()
    )
    others = sum(count * layer.flops(work.tokens, work.pairs) for layer, count in a.layers.items())
    head = (4 if a.adapter else 6) * a.vocab_size * a.hidden_size
    return products * work.tokens + 3 * others + head * work.targets
