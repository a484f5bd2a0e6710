"""The policy's losses, row by row. The step sums them and divides by its count of rows."""

import jax.numpy as jnp

from whiffletree.engine.config import ObjectiveConfig
from whiffletree.engine.trainer.losses.clipped import clipped_loss
from whiffletree.engine.trainer.losses.protocol import Loss, LossInputs, LossOutputs

LOSSES: dict[str, Loss] = {
    "clipped": clipped_loss,
}
"""The choices of `--loss`."""

ZERO_WITHOUT_ADVANTAGE = {"clipped"}
"""These losses are 0 on a row whose advantage is 0, so GRPO need not compute such rows."""


def rl_loss(rows: LossInputs, objective: ObjectiveConfig) -> LossOutputs:
    """The loss that `--loss` names, with the KL term and the metrics that every run logs.

    KL = q - log q - 1, where q = reference / policy.
    """
    loss, own_metrics = LOSSES[objective.loss](rows, objective)
    gap = jnp.abs(rows.old_logprob - rows.sampler_logprob)
    metrics = {"clipped": jnp.zeros_like(gap), **own_metrics, "logprob_gap": gap}
    if objective.kl_weight:
        log_q = rows.reference_logprob - rows.logprob
        metrics["kl"] = jnp.expm1(log_q) - log_q
        loss += objective.kl_weight * metrics["kl"]
    return loss, metrics


def sft_loss(rows: LossInputs, objective: ObjectiveConfig) -> LossOutputs:
    return -rows.logprob, {}
