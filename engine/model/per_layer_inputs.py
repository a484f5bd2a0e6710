"""Per-layer embeddings: a small input for each block, made from the token alone."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from whiffletree.engine.model.architecture import Architecture
from whiffletree.engine.model.layers.base import COLUMN_PARALLEL, Hidden, Matmul, Weight, rms_norm

NAME = "per_layer_input"
"""A layer finds its block's input among its weights, under this name."""


def weights(a: Architecture) -> dict[str, Weight]:
    if not (size := a.per_layer_input_size):
        return {}
    packed = len(a.blocks) * size
    return {
        "per_layer_embedding": Weight(
            "model.embed_tokens_per_layer.weight", (a.vocab_size, packed), COLUMN_PARALLEL
        ),
        "per_layer_projection": Weight(
            "model.per_layer_model_projection.weight", (packed, a.hidden_size), COLUMN_PARALLEL
        ),
        "per_layer_norm": Weight("model.per_layer_projection_norm.weight", (size,)),
    }


def inputs(
    a: Architecture,
    embed: Callable[[str], Float[Array, "rows tokens size"]],
    weight: Callable[[str], Array],
    x: Hidden,
    matmul: Matmul,
) -> dict[str, Float[Array, "blocks rows tokens size"]]:
    """`embed` looks the tokens up in the table of that name, and `x` is their main embedding."""
    if not (size := a.per_layer_input_size):
        return {}
    shape = *x.shape[:2], len(a.blocks), size
    own = embed("per_layer_embedding").reshape(shape) * size**0.5
    projected = matmul(x, weight("per_layer_projection")).reshape(shape) * a.hidden_size**-0.5
    both = own + rms_norm(projected, weight("per_layer_norm"), a.norm_epsilon)
    return {NAME: jnp.moveaxis(both * 0.5**0.5, 2, 0)}
