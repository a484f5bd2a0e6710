"""PPO's critic: the value of the context from which each token was sampled."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from whiffletree.engine.model.decoder import Decoder
from whiffletree.engine.model.params import weight_table
from whiffletree.engine.trainer.forward import tree_hidden
from whiffletree.engine.trainer.losses.protocol import LossOutputs, PerRow
from whiffletree.engine.trainer.packing import TreeBatch


class Critic(NamedTuple):
    body: Decoder | None
    """Without a body, the head reads the policy's hidden states and sends no gradient into them."""
    head: Float[Array, " hidden"]
    bias: Float[Array, ""]


def body_from(policy: Decoder, copy: Callable[[Any], Any]) -> Decoder:
    """The policy without its output matrix, for which a critic has no use."""
    arrays = {each: policy.weight(name) for name, each in weight_table(policy.architecture).items()}
    headless = dataclasses.replace(policy.architecture, tied_embedding=True)
    return Decoder.made(headless, lambda weight: copy(arrays[weight]), policy.base)


def target_values(
    critic: Critic, policy: Decoder | None, batch: TreeBatch, mesh: Mesh, remat: bool
) -> Float[Array, "packs targets"]:
    """The value of the context before each target. `policy` is for a critic that has no body."""
    if critic.body is None:
        assert policy is not None
        hidden = tree_hidden(jax.lax.stop_gradient(policy), batch, mesh, remat)
    else:  # Its routers are its own, so it does not replay the sampler's choice of experts.
        hidden = tree_hidden(critic.body, dataclasses.replace(batch, routes=None), mesh, remat)
    values = jnp.einsum("ptd,d->pt", hidden, critic.head, preferred_element_type=jnp.float32)
    return jnp.take_along_axis(values + critic.bias, batch.source, axis=1)


def value_loss(value: PerRow, old_value: PerRow, returns: PerRow, clip: float) -> LossOutputs:
    """max((V - G)^2, (clip(V, old - c, old + c) - G)^2) / 2 for the return G, and its metrics."""
    bounded = jnp.clip(value, old_value - clip, old_value + clip)
    clipped = jnp.abs(bounded - returns) > jnp.abs(value - returns)
    error = jnp.where(clipped, bounded, value) - returns
    return error**2 / 2, {"clipped": clipped.astype(jnp.float32)}
