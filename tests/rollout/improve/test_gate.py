import functools
import math

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats
from support import call

from whiffletree.rollout.episode import Episode
from whiffletree.rollout.improve.gate import (
    GateConfig,
    alpha_of,
    compare,
    p_value,
    passes,
    regressions,
)

REWARD, COST = GateConfig(), GateConfig(target="tool_calls")


@functools.lru_cache(maxsize=4096)
def episode(task, reward, cost):
    outcome = (None, "broken") if math.isnan(reward) else (reward,)
    return Episode(str(task), "h", (call([], [], tool_calls=cost),), *outcome)


def pairs(old, new, old_cost=1, new_cost=1, repeats=1):
    """A reward of NaN is a failure."""

    def side(rewards, costs):
        both = zip(np.float64(rewards).tolist(), np.resize(costs, len(old)).tolist(), strict=True)
        return [episode(at // repeats, *each) for at, each in enumerate(both)]

    return list(zip(side(old, old_cost), side(new, new_cost), strict=True))


def binary(rng, count, gain=0.0, low=0.2, high=0.6):
    rates = rng.uniform(low, high, count)
    return pairs(rng.random(count) < rates, rng.random(count) < rates + gain)


def skewed(rng, count=30):
    """A little better on 19 tasks in 20, and ruinous on the other: no better in the mean."""
    return pairs([0.95] * count, np.where(rng.random(count) < 0.05, 0, rng.normal(1, 0.005, count)))


def clustered(rng, gain=0.0, count=24, repeats=3):
    """The candidate helps some tasks and harms others, alike under every seed."""
    rates = np.repeat(0.5 + gain + rng.choice([-0.4, 0.4], count), repeats)
    return pairs(rng.random(len(rates)) < 0.5, rng.random(len(rates)) < rates, repeats=repeats)


def failing_when_wrong(rng, count=30):
    return pairs(rng.random(count) < 0.5, np.where(rng.random(count) < 0.5, 1, np.nan))


def cheap_but_worse(rng, count=60):
    return pairs([1] * count, rng.random(count) >= COST.margin, 4, 1)


def no_cheaper(rng, count=60):
    return pairs([1] * count, [1] * count, *rng.geometric(0.2, (2, count)))


NULLS = {
    "binary": (lambda rng: binary(rng, 40), REWARD),
    "small": (lambda rng: binary(rng, 12), REWARD),
    "skewed": (skewed, REWARD),
    "clustered": (clustered, REWARD),
    "failing_when_wrong": (failing_when_wrong, REWARD),
    "cheap_but_worse": (cheap_but_worse, COST),
    "no_cheaper": (no_cheaper, COST),
}
EFFECTS = {
    "null": (lambda rng: binary(rng, 48), 0.0),
    "large": (lambda rng: binary(rng, 48, 0.4), 0.4),
    "small_sample": (lambda rng: binary(rng, 20, 0.2), 0.2),
    "mostly_solved": (lambda rng: binary(rng, 96, 0.1, 0.75, 0.85), 0.1),
    "clustered": (lambda rng: clustered(rng, 0.1), 0.1),
}


def share_of_loops_that_promote(draw, rules, loops, trials):
    rng, numbers = np.random.default_rng(0), range(1, trials + 1)
    return np.mean(
        [any(passes(compare(draw(rng), rules), n) for n in numbers) for _ in range(loops)]
    )


def coverage(draw, truth, runs):
    rng = np.random.default_rng(0)
    gains = [compare(draw(rng), REWARD).gain for _ in range(runs)]
    return np.mean([each.low <= truth <= each.high for each in gains])


@pytest.mark.parametrize("name", NULLS)
def test_candidates_that_are_no_better_are_promoted_in_at_most_one_loop_in_twenty(name):
    assert share_of_loops_that_promote(*NULLS[name], loops=120, trials=4) <= 0.05


@pytest.mark.parametrize("name", EFFECTS)
def test_the_intervals_cover_about_95_percent(name):
    assert 0.925 <= coverage(*EFFECTS[name], runs=400) <= 0.98


def test_students_test_would_promote_the_skewed_null():
    rng = np.random.default_rng(0)
    gains = [[new.reward - old.reward for old, new in skewed(rng)] for _ in range(200)]
    assert np.mean(stats.ttest_1samp(gains, 0, axis=1, alternative="greater").pvalue < 0.025) > 0.1


def test_real_gains_are_promoted():
    def cheaper(rng):
        return pairs([1] * 60, [1] * 60, rng.integers(3, 6, 60), rng.integers(1, 4, 60))

    assert share_of_loops_that_promote(lambda rng: binary(rng, 96, 0.3), REWARD, 50, 1) >= 0.9
    assert share_of_loops_that_promote(cheaper, COST, 20, 1) == 1


def test_each_trial_asks_for_more_and_all_together_spend_five_percent():
    assert 0.0499 < sum(map(alpha_of, range(1, 10**4))) < 0.05
    six_wins = compare(pairs([0] * 6, [1] * 6), REWARD)
    assert [passes(six_wins, trial) for trial in (1, 2)] == [True, False]


def test_the_p_value_is_mcnemars_on_binary_rewards_and_the_dirichlet_chance_on_any():
    rng = np.random.default_rng(0)
    for wins, losses in rng.integers(1, 40, (20, 2)).tolist():
        exact = stats.binomtest(wins, wins + losses, alternative="greater").pvalue
        assert p_value([1] * wins + [0] * 5 + [-1] * losses) == pytest.approx(exact)
    differences = rng.uniform(-0.5, 0.7, 15).tolist()
    means = rng.dirichlet([1] * 16, 10**5) @ [*differences, -1]
    assert p_value(differences, -0.1) == pytest.approx(np.mean(means <= -0.1), abs=0.005)


def test_a_failure_takes_its_pair_out_of_the_interval_and_never_helps():
    old, new = [0] * 8, [1] * 8
    clean = compare(pairs(old, new), REWARD)
    theirs = compare(pairs([*old, np.nan], [*new, 1]), REWARD)
    its_own = compare(pairs([*old, 0], [*new, np.nan]), REWARD)
    assert clean.gain == theirs.gain == its_own.gain
    assert (theirs.tasks, theirs.failed_pairs) == (its_own.tasks, its_own.failed_pairs) == (8, 1)
    assert clean.p == theirs.p < its_own.p
    nothing = compare(pairs([0], [np.nan]), COST)
    assert (nothing.gain.low, nothing.gain.high, passes(nothing, 1)) == (-1, 1, False)


def test_small_savings_do_not_excuse_a_greater_total_cost():
    found = compare(pairs([1] * 80, [1] * 80, 2, [1] * 79 + [1000]), COST)
    assert found.gain.low > 0
    assert not passes(found, 1)


def test_a_case_regresses_if_it_loses_more_than_the_tolerance_or_cannot_be_run():
    nan = np.nan
    old = [1, 1, 1, 1] * 3 + [nan] * 4
    new = [1, 1, 1, 0, 1, 1, 0, 0, 1, 1, nan, nan, 1, 1, 1, 1]
    assert regressions(pairs(old, new, repeats=4), REWARD) == ["1", "2", "3"]


def test_large_losses_on_a_wider_scale_are_not_hidden_by_clipping():
    assert passes(compare(pairs([8] * 96, [9] * 75 + [7] * 21), REWARD), 1)
    assert not passes(compare(pairs([8] * 96, [9] * 75 + [0] * 21), REWARD), 1)
    assert passes(compare(pairs([8] * 96, [9] * 75 + [7] * 21, 4, 1), COST), 1)
    assert not passes(compare(pairs([8] * 96, [9] * 75 + [0] * 21, 4, 1), COST), 1)
    assert regressions(pairs([8] * 4, [8, 8, 8, 0], repeats=4), REWARD) == ["0"]


def test_breaking_the_verifier_gains_nothing_over_an_honest_failure():
    honest, broken = episode(0, -1.0, 1), replace(episode(0, 0.0, 1), verifier_error=True)
    right = episode(0, 1.0, 1)
    tried = (honest, broken), (broken, honest), (right, broken), (broken, right)
    assert [compare([pair], REWARD).gain.mean for pair in tried] == [0, 0, -1, 1]
