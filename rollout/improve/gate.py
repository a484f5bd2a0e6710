"""Whether a candidate beat the incumbent, judged on paired episodes. Tasks are the units.

Student's t promotes far too often when a candidate gains a little on most tasks and loses much on
a few that a small sample misses. So differences are kept within -1 and 1, and are tested as if one
more task had been lost outright (Gaffke's test). On rewards of 0 and 1 it is McNemar's exact one.
"""

import collections
import statistics
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from whiffletree.rollout.episode import Episode

ERROR_RATE = 0.05
_DRAWS = 4000

type Pair = tuple[Episode, Episode]
"""The incumbent's episode and the candidate's, on the same task with the same seed."""


class GateConfig(msgspec.Struct, frozen=True, kw_only=True):
    target: Annotated[
        Literal["reward", "tokens", "tool_calls"],
        Meta(description="What a candidate must improve: the reward, or a cost at equal reward."),
    ] = "reward"
    margin: Annotated[
        float,
        Meta(
            gt=0,
            lt=1,
            description="The loss of reward that still counts as equal when --target is a cost.",
        ),
    ] = 0.1
    gate_tasks: Annotated[
        int,
        Meta(
            ge=1,
            le=5000,
            description="The number of unseen held-out tasks that each trial of a candidate uses "
            "up.",
        ),
    ] = 96
    gate_repeats: Annotated[
        int,
        Meta(
            ge=1,
            description="The number of episodes of each task in a trial, for each of the two "
            "harnesses.",
        ),
    ] = 1
    regression_repeats: Annotated[
        int,
        Meta(
            ge=1,
            description="The number of episodes of each regression case, for each of the two "
            "harnesses.",
        ),
    ] = 4
    regression_tolerance: Annotated[
        float,
        Meta(
            ge=0,
            description="The most mean reward that a candidate may lose on any one regression "
            "case.",
        ),
    ] = 0.25

    def flags_unlike(self, other: "GateConfig") -> str:
        own = msgspec.structs.asdict(self).items()
        return " ".join(f"--{name}={value}" for name, value in own if value != getattr(other, name))


class Gain(msgspec.Struct, frozen=True):
    """A mean over tasks and its 95% interval. With no task, nothing is known."""

    mean: float = 0.0
    low: float = -1.0
    high: float = 1.0


class PairedTest(msgspec.Struct, frozen=True):
    gain: Gain
    """The gain in the target: reward, or the share of a task's cost that is saved."""
    reward_gain: Gain
    tasks: int
    failed_pairs: int
    p: float
    promising: bool
    """Whether the means favour the candidate, significantly or not."""


def alpha_of(trial: int) -> float:
    """The significance level of trial 1, 2, ... The levels of all trials sum to `ERROR_RATE`."""
    return ERROR_RATE / (trial * (trial + 1))


def compare(pairs: Sequence[Pair], rules: GateConfig) -> PairedTest:
    """A pair with a failure is left out of the intervals. But a candidate can cause its own
    failures, as by overflowing the context on hard tasks, so the test counts those as lost."""
    whole = [(old, new) for old, new in pairs if old.failure is None and new.failure is None]
    tested = [(old, new) for old, new in pairs if old.failure is None]
    reward_gain = gain = interval(_by_task(whole, _reward_gained))
    rewards, unclipped = _by_task(tested, _reward_gained), _by_task(tested, _reward_difference)
    if rules.target == "reward":
        p, promising = p_value(rewards), min(sum(rewards), sum(unclipped)) > 0
    else:
        cost = _COSTS[rules.target]

        def saved(old: Episode, new: Episode) -> float:
            return (cost(old) - cost(new)) / max(cost(old), cost(new), 1)

        gain, savings = interval(_by_task(whole, saved)), _by_task(tested, saved)
        p = max(p_value(savings), p_value(rewards, -rules.margin))  # both must hold
        cheaper = sum(savings) > 0 and sum(cost(old) - cost(new) for old, new in whole) > 0
        promising = cheaper and min(map(statistics.fmean, (rewards, unclipped))) > -rules.margin
    tasks = len({old.task for old, _ in whole})
    return PairedTest(gain, reward_gain, tasks, len(pairs) - len(whole), p, promising)


def passes(comparison: PairedTest, trial: int) -> bool:
    return comparison.promising and comparison.gain.low > 0 and comparison.p <= alpha_of(trial)


def regressions(pairs: Sequence[Pair], rules: GateConfig) -> list[str]:
    """The cases on which the candidate lost more than is tolerated, or that could not be run."""
    cases = collections.defaultdict[str, list[Pair]](list)
    for old, new in pairs:
        cases[old.task] += [(old, new)] * (old.failure is None)
    least = -rules.regression_tolerance - 1e-9
    return [
        task
        for task, own in cases.items()
        if not own or _by_task(own, _reward_difference)[0] < least
    ]


def interval(differences: Sequence[float]) -> Gain:
    """A Bayesian bootstrap with half a task at each extreme, as in Jeffreys' interval."""
    if not differences:
        return Gain()
    values, counts = np.unique(differences, return_counts=True)
    weights = np.random.default_rng(0).dirichlet([*counts, 0.5, 0.5], _DRAWS)
    low, high = np.quantile(weights @ [*values, -1, 1], [0.025, 0.975])
    return Gain(statistics.fmean(differences), float(low), float(high))


def p_value(differences: Sequence[float], null: float = 0.0) -> float:
    """The chance that the differences and one -1, under flat Dirichlet weights, average at most
    `null`. The weights are exponentials, so this is a race between two chains of waits."""
    gains = [each - null for each in differences if each > null]
    losses = [null - each for each in (*differences, -1.0) if each < null]
    # After each gain: for each place in the chain of losses, the chance that the gains end first.
    chances = [1.0] * len(losses)
    for gain in gains:
        further = 0.0
        for at, loss in enumerate(losses):
            chances[at] = further = (loss * chances[at] + gain * further) / (gain + loss)
    return chances[-1]


def _reward_difference(old: Episode, new: Episode) -> float:
    """An episode whose verifier broke is never the better of the two."""
    assert old.reward is not None and new.reward is not None
    difference = new.reward - old.reward
    broken = new.verifier_error if difference > 0 else old.verifier_error
    return 0.0 if broken else difference


def _reward_gained(old: Episode, new: Episode) -> float:
    return max(-1.0, min(1.0, _reward_difference(old, new)))


def _by_task(pairs: Sequence[Pair], measure: Callable[[Episode, Episode], float]) -> list[float]:
    tasks = collections.defaultdict(list)
    for old, new in pairs:
        tasks[old.task].append(measure(old, new) if new.failure is None else -1.0)
    return [statistics.fmean(each) for each in tasks.values()]


_COSTS: dict[str, Callable[[Episode], int]] = {
    "tokens": lambda each: each.sampled_tokens + sum(len(c.prompt_ids) for c in each.calls),
    "tool_calls": lambda each: each.tool_calls,
}
