"""From episodes' rewards to a weight for each loss row."""

import collections
from collections.abc import Sequence

import numpy as np
import scipy  # which loads `signal`, a second's work, only when it is used
from numpy.typing import NDArray

from whiffletree.engine.config import ObjectiveConfig
from whiffletree.rollout.episode import Episode, are_tied
from whiffletree.rollout.filters import trained_calls
from whiffletree.rollout.shards import Shard
from whiffletree.rollout.tree import Floats

type RowNumbers = NDArray[np.intp]
"""Places in the tree's rows, ascending."""


def group_advantages(shard: Shard, rows: RowNumbers, objective: ObjectiveConfig) -> Floats:
    """For each episode, (R - mean) / std over those of its task and harness that have `rows`."""
    groups: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    for index in np.unique(episode_of_row(shard)[rows]).tolist():
        episode = shard.episodes[index]
        groups[episode.task, episode.harness].append(index)
    advantages = np.zeros(len(shard.episodes), np.float32)
    for group in groups.values():
        rewards = _net_rewards([shard.episodes[index] for index in group], objective)
        if not are_tied(rewards):
            advantages[group] = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    return advantages


def generalised_advantages(
    shard: Shard, rows: RowNumbers, values: Floats, objective: ObjectiveConfig
) -> Floats:
    """For each row, A[t] = r[t] + gamma V[t+1] - V[t] + gamma lambda A[t+1]; 0 outside `rows`.

    t counts an episode's `rows` in the order that they were sampled, across observations, forks
    and compactions alike. The reward comes on the last, after which V and A are 0.
    """
    advantages = np.zeros(len(values), np.float32)
    episodes, starts = np.unique(episode_of_row(shard)[rows], return_index=True)
    decay = objective.gamma * objective.gae_lambda
    # A group may be one episode, so a broken verifier ranks last of the whole batch.
    rewards = _net_rewards([shard.episodes[index] for index in episodes], objective)
    for reward, own in zip(rewards, np.split(rows, starts)[1:], strict=True):
        value = values[own].astype(np.float64)
        surprise = np.append(objective.gamma * value[1:], reward) - value
        advantages[own] = scipy.signal.lfilter([1], [1, -decay], surprise[::-1])[::-1]
    return advantages


def trained_rows(shard: Shard, objective: ObjectiveConfig) -> NDArray[np.intp]:
    return np.flatnonzero(_trained_calls(shard.episodes, objective)[shard.tree.rows.call])


def episode_of_row(shard: Shard) -> NDArray[np.intp]:
    calls = [len(episode.calls) for episode in shard.episodes]
    return np.repeat(np.arange(len(calls)), calls)[shard.tree.rows.call]


def _net_rewards(episodes: Sequence[Episode], objective: ObjectiveConfig) -> NDArray[np.float64]:
    """After the penalties. One whose verifier broke gets the least of them."""
    rewards = np.array([_net_reward(each, objective) for each in episodes], np.float64)
    rewards[np.array([each.verifier_error for each in episodes], bool)] = min(rewards, default=0)
    return rewards


def _net_reward(episode: Episode, objective: ObjectiveConfig) -> float:
    assert episode.reward is not None  # a failure has no trained row
    return (
        episode.reward
        - objective.length_penalty * episode.sampled_tokens
        - objective.tool_call_penalty * episode.tool_calls
    )


def _trained_calls(episodes: Sequence[Episode], objective: ObjectiveConfig) -> NDArray[np.bool_]:
    return np.array(
        [on for each in episodes for on in trained_calls(each, objective.filters)], bool
    )
