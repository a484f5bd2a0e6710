"""The optimiser. Its state is made, sharded and saved alike for whichever Optax chain is here."""

from typing import Any

import jax
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from whiffletree.engine.config import OptimiserConfig
from whiffletree.engine.parallel.mesh import sharding

type _Number = Float[Array, ""] | float


def transformation(
    config: OptimiserConfig, rate: _Number = 0.0, clip: _Number = 1.0
) -> optax.GradientTransformation:
    """`rate` and `clip` are arguments of each update, so changing them never recompiles.

    `clip` scales the gradient down to its limit. `optax.clip_by_global_norm` would compute the norm
    a second time and, on a CPU at least, hold a second copy of the whole gradient.
    """
    return optax.chain(
        optax.scale(clip),
        optax.adamw(rate, config.adam_beta1, config.adam_beta2, weight_decay=config.weight_decay),
    )


def abstract_state(weights: Any, config: OptimiserConfig, mesh: Mesh) -> optax.OptState:
    """An array of a weight's shape is sharded as that weight is. The others are replicated."""

    def replicated(array: Any) -> Any:
        return array.update(sharding=sharding(mesh))

    def beside(array: Any, weight: Any) -> Any:
        is_alike = array.shape == weight.shape
        return array.update(sharding=weight.sharding) if is_alike else replicated(array)

    chain = transformation(config)
    shapes = jax.eval_shape(chain.init, weights)
    return optax.tree.map_params(chain, beside, shapes, weights, transform_non_params=replicated)


def first_state(weights: Any, config: OptimiserConfig, mesh: Mesh) -> optax.OptState:
    """Each device makes only its own part, so the whole state is never in one place."""
    where = jax.tree.map(lambda array: array.sharding, abstract_state(weights, config, mesh))
    return jax.jit(transformation(config).init, out_shardings=where)(weights)
