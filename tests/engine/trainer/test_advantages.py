import numpy as np
import pytest
from msgspec.structs import replace
from support import call, episode, random_episodes, shard_of

from whiffletree.engine.config import ObjectiveConfig
from whiffletree.engine.trainer.advantages import (
    episode_of_row,
    generalised_advantages,
    group_advantages,
    trained_rows,
)
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.filters import Filters


def advantages(*episodes, rows=None, **objective):
    shard, objective = shard_of(episodes), ObjectiveConfig(**objective)
    rows = trained_rows(shard, objective) if rows is None else np.array(rows)
    return pytest.approx(group_advantages(shard, rows, objective).tolist(), abs=1e-4)


def gae(episodes, values, rows=None, **objective):
    shard, objective = shard_of(episodes), ObjectiveConfig(**objective)
    rows = trained_rows(shard, objective) if rows is None else np.array(rows)
    found = generalised_advantages(shard, rows, np.array(values, np.float32), objective)
    return pytest.approx(found.tolist(), abs=1e-6)


def test_each_task_and_harness_is_its_own_group_whatever_the_sizes():
    mixed = [episode(r, task="a") for r in (1, 0, 1, 0)]
    flat = [episode(5.1, task="a", harness="other")] * 3
    assert advantages(*mixed, *flat, episode(1, task="alone")) == [1, -1, 1, -1, 0, 0, 0, 0]


def test_the_baseline_counts_episodes_not_branches():
    branching = episode(1, call([1], [2]), call([1], [3]), call([1], [4, 5]))
    assert advantages(branching, episode(0)) == [1, -1]
    assert episode_of_row(shard_of([branching, episode(0)])).tolist() == [0, 0, 0, 0, 1]


def test_a_failure_is_in_neither_the_baseline_nor_the_loss():
    episodes = [episode(1), episode(None), episode(1)]
    assert advantages(*episodes) == [0, 0, 0]
    assert gae(episodes, [0.25] * 3) == [0.75, 0, 0.75]
    assert trained_rows(shard_of(episodes), ObjectiveConfig()).tolist() == [0, 2]


def test_an_episode_with_no_trained_row_moves_no_baseline():
    assert advantages(episode(9), episode(1), episode(0), rows=[1, 2]) == [0, 1, -1]
    assert advantages(episode(1), episode(0), rows=[1]) == [0, 0]


def test_an_episode_with_no_call_is_not_a_score():
    assert advantages(episode(1), Episode("t", "h", (), 0.0), episode(1)) == [0, 0, 0]


def test_summaries_are_trained_only_on_request_and_else_move_no_baseline():
    episodes = [episode(1, call([1], [2], role="summary")), episode(0)]
    assert advantages(*episodes) == [0, 0]
    assert trained_rows(shard_of(episodes), ObjectiveConfig()).tolist() == [1]
    assert advantages(*episodes, filters=Filters(train_roles="main,summary")) == [1, -1]
    assert trained_rows(
        shard_of(episodes), ObjectiveConfig(filters=Filters(train_roles="main,summary"))
    ).tolist() == [0, 1]


def test_penalties_apply_only_on_request():
    wordy, busy = episode(1, call([1], [2] * 9)), episode(1, call([1], [2], tool_calls=4))
    assert advantages(wordy, busy) == [0, 0]
    assert advantages(wordy, busy, length_penalty=0.01) == [-1, 1]
    assert advantages(wordy, busy, tool_call_penalty=0.1) == [1, -1]
    assert gae([busy], [0], tool_call_penalty=0.1) == [0.6]


def test_at_gamma_and_lambda_of_one_the_advantage_is_reward_less_value():
    episodes = random_episodes(0)
    rewards = np.array([each.reward for each in episodes for _ in range(each.sampled_tokens)])
    values = np.random.default_rng(0).normal(size=len(rewards))
    assert gae(episodes, values) == (rewards - values).tolist()


def test_at_lambda_of_zero_it_looks_one_token_ahead_and_never_into_the_next_episode():
    episodes = [episode(1, call([1], [2, 3])), episode(0, call([1], [2, 3]))]
    assert gae(episodes, [0.1, 0.4, 0.1, 0.4], gamma=0.5, gae_lambda=0) == [0.1, 0.6, 0.1, -0.4]


@pytest.mark.parametrize(
    "second",
    [
        pytest.param(call([1, 2], [3]), id="the next token"),
        pytest.param(call([1, 2, 7, 7, 7], [3]), id="after an observation"),
        pytest.param(call([1], [3]), id="on another branch of a fork"),
        pytest.param(call([8, 8], [3]), id="in a new tree after a compaction"),
    ],
)
def test_credit_goes_back_through_time_wherever_the_next_sampled_token_lies(second):
    episodes = [episode(1, call([1], [2]), second)]
    first = (0.9 * 0.5 - 0.2) + 0.9 * 0.8 * 0.5
    assert gae(episodes, [0.2, 0.5], gamma=0.9, gae_lambda=0.8) == [first, 0.5]


@pytest.mark.parametrize("rows", [[0, 1], [0, 2], [1, 2]])
def test_a_row_that_is_not_trained_neither_discounts_nor_lends_its_value(rows):
    episodes = [episode(1, call([1], [2]), call([1, 2], [3]), call([1, 2, 3], [4]))]
    values, expected = np.full(3, 100.0), np.zeros(3)
    values[rows], expected[rows] = 0, (0.25, 1)
    assert gae(episodes, values, rows, gamma=0.5, gae_lambda=0.5) == expected.tolist()


@pytest.mark.parametrize("reward", [1, -3, 0.1 + 0.2, 5000, 0])
def test_rewards_that_differ_only_by_rounding_give_no_update(reward):
    rounded = float(np.nextafter(np.float32(reward), np.float32(-9)))
    assert advantages(episode(reward), episode(rounded), episode(reward)) == [0, 0, 0]
    assert advantages(episode(reward), episode(reward - 0.1)) == [1, -1]


def test_a_broken_verifier_ranks_no_higher_than_any_episode_whatever_the_penalties():
    rng = np.random.default_rng(0)
    for _ in range(20):
        sound = [episode(rng.normal(-1), call([1], [2] * rng.integers(1, 9))) for _ in range(3)]
        shard = shard_of([replace(episode(0), verifier_error=True), *sound])
        objective = ObjectiveConfig(length_penalty=rng.choice([0, 0.5]))
        rows = trained_rows(shard, objective)
        by_group = group_advantages(shard, rows, objective)
        by_critic = generalised_advantages(shard, rows, np.zeros(len(rows), np.float32), objective)
        assert by_group[0] == by_group[1:].min() < 0 and by_critic[0] == by_critic[1:].min() < 0
