import itertools

import numpy as np
import pytest
from scipy import stats
from support import call, episode

from whiffletree.proxy.chat import Message, Tool, ToolCall
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.comparison import compare
from whiffletree.rollout.eval.invalid_calls import CallCounts
from whiffletree.rollout.eval.scores import evaluation, paired_gain, score, spread


def attempts(rewards):
    return [episode(reward, task=str(task)) for task, reward in enumerate(rewards)]


def test_pass_at_1_counts_full_rewards_and_leaves_failures_out():
    found = score(attempts([1, 1, 1, 0.9, 0, 0, 0, 0, None]))
    wilson = stats.binomtest(3, 8).proportion_ci(method="wilson")
    assert (found.pass_at_1, found.episodes, found.failed_episodes) == (3 / 8, 8, 1)
    assert (found.low, found.high) == pytest.approx(wilson)
    assert score(attempts([None])).pass_at_1 is None


def test_repeats_that_always_agree_do_not_narrow_the_interval():
    once = attempts([1, 0, 0, 1])
    assert score(once * 10).low == score(once).low


def test_a_gain_is_paired_by_task():
    before, after = [0, 0, 0, 1, 1, 0, 1, 0, 0, 0], [1, 0, 1, 1, 0, 1, 1, 1, 0, 0]
    gain = paired_gain("base", attempts([*before, None]), attempts([*after, 1])[::-1])
    assert gain.mean == pytest.approx(0.3)
    assert (gain.low, gain.high) == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval()
    )


def test_a_few_unchanged_tasks_do_not_prove_that_nothing_changed():
    gain = paired_gain("base", attempts([0] * 6), attempts([0] * 6))
    assert (gain.low, gain.high) == (-0.5, 0.5)


def drawn(rng, chances, repeats, harness="h"):
    passes = rng.random((len(chances), repeats)) < np.asarray(chances)[:, None]
    return [
        Episode(str(task), harness, (), float(each))
        for task, own in enumerate(passes.tolist())
        for each in own
    ]


@pytest.mark.parametrize(
    ("tasks", "repeats", "a", "b"),
    [
        (40, 1, 1, 2),
        (30, 4, 0.3, 0.3),
        (30, 4, 0.4, 2.5),
        (50, 8, 0.1, 2),
        (20, 8, 12, 8),
        (12, 4, 2, 1),
    ],
)
def test_intervals_cover_about_95_percent_when_tasks_repeat_and_differ(tasks, repeats, a, b):
    """A task's chance of a pass is drawn from Beta(a, b)."""
    rng, covered = np.random.default_rng(0), []
    at_k = 1 - stats.beta(b, a).moment(repeats)
    for _ in range(500):
        found = score(drawn(rng, rng.beta(a, b, tasks), repeats))
        best = found.pass_at_k.get(repeats, found)
        covered.append((found.low <= a / (a + b) <= found.high, best.low <= at_k <= best.high))
    once, several = np.mean(covered, axis=0)
    assert 0.93 <= once <= 0.98
    assert 0.93 <= several <= 0.99


@pytest.mark.parametrize(("tasks", "repeats", "lift"), [(60, 1, 0), (60, 1, 0.3), (15, 4, 0.2)])
def test_a_paired_interval_covers_about_95_percent(tasks, repeats, lift):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        chances = rng.beta(0.5, 0.5, tasks)
        runs = (drawn(rng, each, repeats) for each in (chances, chances + lift * (1 - chances)))
        gain = paired_gain("base", *runs)
        covered.append(gain.low <= lift / 2 <= gain.high)
    assert 0.93 <= np.mean(covered) <= 0.97


def test_pass_at_k_is_the_share_of_all_picks_within_a_harness_that_hold_a_pass():
    rewards = {("a", "x"): [1, 0, 0, 0, 1], ("a", "y"): [0] * 5, ("b", "x"): [0, 0, 1, 0, None]}
    found = score([episode(r, task=t, harness=h) for (t, h), own in rewards.items() for r in own])

    def picked(own, k):
        return np.mean([max(each) for each in itertools.combinations(own, k)])

    assert list(found.pass_at_k) == [2, 4, 5]
    for k in 2, 4:
        expected = (picked(rewards["a", "x"], k) / 2 + picked(rewards["b", "x"][:4], k)) / 2
        assert found.pass_at_k[k].mean == pytest.approx(expected)
    assert found.pass_at_k[5].mean == 0.5  # task b has too few scored attempts


def test_the_worst_harness_stands_out_from_chance_only_if_it_is_worse():
    rng = np.random.default_rng(0)

    def found(drop):
        chances = rng.uniform(0.4, 1, 30)
        return spread([e for h in "abcd" for e in drawn(rng, chances - drop * (h == "c"), 2, h)])

    real = found(0.4)
    assert (real.worst, real.gap > real.by_chance) == ("c", True)
    alarms = [each.gap > each.by_chance for each in map(found, [0] * 100)]
    assert 0 < sum(alarms) <= 8
    assert evaluation("base", 0, attempts([1, 0])).spread is None


def test_invalid_calls_are_told_apart():
    properties = {"how": {"enum": ["r", "w"]}, "lines": {"items": {"type": ["integer", "null"]}}}
    tools = (Tool("edit", "", {"properties": properties, "required": ["how"]}), Tool("any"))
    valid = [("edit", {"how": "r", "lines": [1, 2.0, None]}), ("any", {"at": "all"})]
    bad = [{}, {"how": "x"}, {"how": "r", "lines": [True]}, {"how": "r", "more": 1}, "how"]

    def saying(content, calls=(), **fields):
        reply = Message("assistant", content, tool_calls=tuple(ToolCall(*each) for each in calls))
        return call([1], [2], messages=(reply,), **fields)

    calls = (
        saying("", valid, tools=tools),
        saying('<tool_call>{"name": ', [("nope", {})], follows=0),
        saying("", [("edit", each) for each in bad], follows=1),
        saying("", [("nope", {})], follows=1, role="undelivered"),
    )
    assert score([episode(0, *calls)]).calls == CallCounts(2, 1, 1, 5)
    assert score([episode(0)]).calls is None


def costing(reward, task, tool_calls, harness="h"):
    own = call([1], [2] * 10 * tool_calls, tool_calls=tool_calls)
    return episode(reward, own, task=task, harness=harness)


def test_costs_are_compared_only_where_both_runs_passed():
    before = [costing(1, "a", 4), costing(0, "a", 50), costing(1, "b", 6), costing(1, "c", 90)]
    after = [costing(1, "a", 3), costing(1, "b", 2), costing(0, "c", 1), costing(1, "d", 70)]
    found = compare("old", before, [*after, costing(1, "a", 99, harness="other")])
    assert (found.tool_calls.tasks, found.tool_calls.before, found.tool_calls.after) == (2, 5, 2.5)
    assert found.sampled_tokens.change.mean == -25
    expected = stats.ttest_rel([1, 1, 0], [0.5, 1, 1]).pvalue
    assert (found.pass_at_1.tasks, found.pass_at_1.change.p_value) == (3, pytest.approx(expected))


def test_equal_changes_bound_a_pass_rate_but_not_a_count():
    before, after = ([costing(1, str(task), calls) for task in range(6)] for calls in (1, 3))
    found = compare("old", before, after)
    assert (found.pass_at_1.change.low, found.pass_at_1.change.high) == pytest.approx((-0.5, 0.5))
    assert (found.tool_calls.change, found.sampled_tokens.change) == (None, None)
    assert (found.sampled_tokens.before, found.sampled_tokens.after) == (10, 30)


def test_runs_with_no_harness_in_common_are_paired_by_task():
    found = compare("old", [costing(0, "a", 1, "x")], [costing(1, "a", 1, "y")])
    assert (found.same_harnesses, found.pass_at_1.after, found.tool_calls) == (False, 1, None)
    assert compare("old", [costing(1, "a", 1)], [costing(1, "b", 1)]).pass_at_1 is None


def test_a_task_whose_verifier_always_breaks_does_not_raise_a_negative_mean():
    sound = [Episode(task, "h", (), reward) for task, reward in (("a", -1.0), ("b", -3.0))]
    broken = Episode("c", "h", (), 0.0, verifier_error=True)
    assert evaluation("final", 1, [*sound, broken]).reward_mean == pytest.approx(-7 / 3)
