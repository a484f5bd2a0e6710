"""The clipped surrogate loss of PPO and GRPO, with a truncated importance weight."""

import jax.numpy as jnp

from whiffletree.engine.config import ObjectiveConfig
from whiffletree.engine.trainer.losses.protocol import LossInputs, LossOutputs


def clipped_loss(rows: LossInputs, objective: ObjectiveConfig) -> LossOutputs:
    """-w min(r A, clip(r, 1 - low, 1 + high) A); r = policy / old, w = min(old / sampler, cap)."""
    ratio = jnp.exp(rows.logprob - rows.old_logprob)
    bounded = jnp.clip(ratio, 1 - objective.clip_low, 1 + objective.clip_high)
    clipped = bounded * rows.advantage < ratio * rows.advantage
    weight = jnp.minimum(jnp.exp(rows.old_logprob - rows.sampler_logprob), objective.importance_cap)
    loss = -weight * jnp.where(clipped, bounded, ratio) * rows.advantage
    return loss, {"clipped": clipped.astype(jnp.float32)}
