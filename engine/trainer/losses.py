"""Losses, row by row. The step sums them and divides by its count of rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from whiffletree.engine.config import ObjectiveConfig


class LossInputs(NamedTuple):
    logprob: Array
    old_logprob: Array
    """The same, before the step's first update."""
    sampler_logprob: Array
    reference_logprob: Array
    advantage: Array


def sft_loss(rows: LossInputs, objective: ObjectiveConfig) -> tuple[Array, dict[str, Array]]:
    return -rows.logprob, {}


def grpo_loss(rows: LossInputs, objective: ObjectiveConfig) -> tuple[Array, dict[str, Array]]:
    """-w min(r A, clip(r, 1 - low, 1 + high) A) + beta KL, and metrics. PPO's policy has it too.

    r = policy / old; w = min(old / sampler, cap); KL = q - log q - 1 with q = reference / policy.
    """
    logprob, old, sampler, reference, advantage = rows
    ratio = jnp.exp(logprob - old)
    bounded = jnp.clip(ratio, 1 - objective.clip_low, 1 + objective.clip_high)
    clipped = bounded * advantage < ratio * advantage
    mismatch = old - sampler
    weight = jnp.minimum(jnp.exp(mismatch), objective.importance_cap)
    loss = -weight * jnp.where(clipped, bounded, ratio) * advantage
    metrics = {"logprob_gap": jnp.abs(mismatch), "clipped": clipped.astype(jnp.float32)}
    if objective.kl_weight:
        log_q = reference - logprob
        metrics["kl"] = jnp.expm1(log_q) - log_q
        loss += objective.kl_weight * metrics["kl"]
    return loss, metrics
