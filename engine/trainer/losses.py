"""Losses, row by row. The step sums them and divides by its count of rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from whiffletree.engine.config import ObjectiveConfig


class RowInputs(NamedTuple):
    output: Array
    """The policy's log-prob, or the critic's value."""
    old_output: Array
    """The same, before the step's first update."""
    sampler_logprob: Array
    reference_logprob: Array
    signal: Array
    """The advantage for the policy, the return for the critic."""


def sft_loss(rows: RowInputs, objective: ObjectiveConfig) -> tuple[Array, dict[str, Array]]:
    return -rows.output, {}


def grpo_loss(rows: RowInputs, objective: ObjectiveConfig) -> tuple[Array, dict[str, Array]]:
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


def value_loss(rows: RowInputs, objective: ObjectiveConfig) -> tuple[Array, dict[str, Array]]:
    """max((V - G)^2, (clip(V, old - c, old + c) - G)^2) / 2, for the return G."""
    value, old, _, _, wanted = rows
    bounded = jnp.clip(value, old - objective.value_clip, old + objective.value_clip)
    clipped = jnp.abs(bounded - wanted) > jnp.abs(value - wanted)
    error = jnp.where(clipped, bounded, value) - wanted
    return error**2 / 2, {"clipped": clipped.astype(jnp.float32)}
