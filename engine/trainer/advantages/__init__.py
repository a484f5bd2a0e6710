"""From episodes' rewards to advantages: within a group for GRPO, and against a critic for PPO."""

import collections
from collections.abc import Sequence

import numpy as np
import scipy  # Importing `scipy.signal` takes a second, so it is left until its first use.
from jaxtyping import Int

from whiffletree.engine.config import ObjectiveConfig
from whiffletree.engine.trainer.advantages.protocol import (
    AdvantageEstimator,
    AdvantageInputs,
    PerEpisode,
)
from whiffletree.engine.trainer.advantages.standardised import standardised_advantages
from whiffletree.engine.trainer.packing import PerTreeRow, RowNumbers
from whiffletree.rollout.episode import Episode, are_tied
from whiffletree.rollout.filters import trained_calls
from whiffletree.rollout.shards import Shard

ESTIMATORS: dict[str, AdvantageEstimator] = {
    "standardised": standardised_advantages,
}
"""The choices of `--advantage`."""


def group_advantages(shard: Shard, rows: RowNumbers, objective: ObjectiveConfig) -> PerEpisode:
    """Applies the estimator that `--advantage` names to each pair of a task and a harness.

    An episode with none of `rows` is in no group, and its advantage is 0.
    """
    groups: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    for index in np.unique(episode_of_row(shard)[rows]).tolist():
        episode = shard.episodes[index]
        groups[episode.task, episode.harness].append(index)
    estimate = ESTIMATORS[objective.advantage]
    advantages = np.zeros(len(shard.episodes), np.float32)
    for group in groups.values():
        episodes = [shard.episodes[index] for index in group]
        rewards = _net_rewards(episodes, objective)
        if not are_tied(rewards):
            advantages[group] = estimate(AdvantageInputs(rewards, episodes), objective)
    return advantages


def generalised_advantages(
    shard: Shard, rows: RowNumbers, values: PerTreeRow, objective: ObjectiveConfig
) -> PerTreeRow:
    """GAE: A[t] = r[t] + gamma V[t+1] - V[t] + gamma lambda A[t+1], and 0 outside `rows`.

    t counts an episode's `rows` in the order that they were sampled, across observations, forks
    and compactions alike. The reward comes on the last, after which V and A are 0.
    """
    advantages = np.zeros(len(values), np.float32)
    episodes, starts = np.unique(episode_of_row(shard)[rows], return_index=True)
    decay = objective.gamma * objective.gae_lambda
    # A group may have one episode, so one whose verifier broke ranks last in the whole batch.
    rewards = _net_rewards([shard.episodes[index] for index in episodes], objective)
    for reward, own in zip(rewards, np.split(rows, starts)[1:], strict=True):
        value = values[own].astype(np.float64)
        td_error = np.append(objective.gamma * value[1:], reward) - value
        advantages[own] = scipy.signal.lfilter([1], [1, -decay], td_error[::-1])[::-1]
    return advantages


def trained_rows(shard: Shard, objective: ObjectiveConfig) -> RowNumbers:
    trained = [on for each in shard.episodes for on in trained_calls(each, objective.filters)]
    return np.flatnonzero(np.array(trained, bool)[shard.tree.rows.call])


def episode_of_row(shard: Shard) -> Int[np.ndarray, " tree_rows"]:
    calls = [len(episode.calls) for episode in shard.episodes]
    return np.repeat(np.arange(len(calls)), calls)[shard.tree.rows.call]


def _net_rewards(episodes: Sequence[Episode], objective: ObjectiveConfig) -> PerEpisode:
    """The rewards less the penalties. An episode whose verifier broke gets the lowest of them."""
    rewards = np.array([_net_reward(each, objective) for each in episodes], np.float64)
    rewards[np.array([each.verifier_error for each in episodes], bool)] = min(rewards, default=0)
    return rewards


def _net_reward(episode: Episode, objective: ObjectiveConfig) -> float:
    assert episode.reward is not None  # A failed episode has no trained row.
    return (
        episode.reward
        - objective.length_penalty * episode.sampled_tokens
        - objective.tool_call_penalty * episode.tool_calls
    )
