"""What an evaluation's episodes show: pass rates by harness, and what lies behind them."""

import collections
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from typing import Literal

import msgspec
import numpy as np

from whiffletree.harness_space.space import STANDARD, Space
from whiffletree.rollout.episode import Episode, with_broken_ranked_last
from whiffletree.rollout.eval.behaviours import Behaviours
from whiffletree.rollout.eval.comparison import Comparison, compare, passed
from whiffletree.rollout.eval.effects import Effect, component_effects
from whiffletree.rollout.eval.intervals import Estimate, means_by, share
from whiffletree.rollout.eval.invalid_calls import CallCounts, count_calls

type Stage = Literal["base", "warm_start", "step", "final"]
_SHUFFLES = 199


class Score(msgspec.Struct, frozen=True):
    """The rates and the mean reward are None when no episode was scored."""

    pass_at_1: float | None
    low: float | None
    high: float | None
    reward_mean: float | None
    episodes: int
    failed_episodes: int
    pass_at_k: dict[int, Estimate] = {}
    """For k above 1, where every task had that many attempts in each of its harnesses."""
    calls: CallCounts | None = None
    tasks: int | None = None
    """The number of tasks with a scored episode."""
    verifier_errors: int = 0


class StageGain(msgspec.Struct, frozen=True):
    over: Stage
    mean: float
    low: float
    high: float


class Spread(msgspec.Struct, frozen=True):
    worst: str
    best: str
    gap: float
    """The difference between the best and the worst harness's pass@1."""
    by_chance: float
    """Harnesses that do not differ show a wider gap than this in 5% of evaluations."""


class Evaluation(Score, frozen=True, kw_only=True):
    stage: Stage
    step: int
    harnesses: dict[str, Score]
    gain: StageGain | None = None
    trainable: bool = True
    spread: Spread | None = None
    effects: list[Effect] = []
    comparison: Comparison | None = None
    behaviours: Behaviours | None = None
    held_out_tasks: int | None = None
    """The number of held-out tasks from which the evaluated ones were drawn."""
    sources: dict[str, Score] = {}
    trained_in: Score | None = None
    """The score in the harnesses that were trained in, if others were evaluated too."""


def shard_name(stage: Stage, step: int) -> str:
    return f"eval-{stage}-{step:06}"


def evaluation(
    stage: Stage,
    step: int,
    episodes: Sequence[Episode],
    space: Space = STANDARD,
    held_out_tasks: int | None = None,
    trained_in: Collection[str] = (),
) -> Evaluation:
    """Computes the parts of an evaluation that need neither a judge nor another run."""
    episodes = with_broken_ranked_last(episodes)
    at_home = [each for each in episodes if each.harness in trained_in]
    return Evaluation(
        **msgspec.structs.asdict(score(episodes)),
        stage=stage,
        step=step,
        harnesses=_scores_by(episodes, lambda each: each.harness),
        trainable=all(episode.trainable for episode in episodes),
        spread=spread(episodes),
        effects=component_effects(episodes, space),
        held_out_tasks=held_out_tasks,
        sources=_scores_by(episodes, lambda each: each.source),
        trained_in=score(at_home) if 0 < len(at_home) < len(episodes) else None,
    )


def _scores_by(episodes: Sequence[Episode], key: Callable[[Episode], str]) -> dict[str, Score]:
    names = sorted(set(filter(None, map(key, episodes))))
    return {name: score([each for each in episodes if key(each) == name]) for name in names}


def score(episodes: Sequence[Episode]) -> Score:
    scored = [each for each in episodes if each.reward is not None]
    failed = len(episodes) - len(scored)
    if not scored:
        return Score(None, None, None, None, 0, failed)
    attempts = collections.defaultdict(list)
    for each in scored:
        attempts[each.task, each.harness].append(passed(each))
    fewest = min(collections.Counter((each.task, each.harness) for each in episodes).values())
    most = min(fewest, max(map(len, attempts.values())))  # failures may have left fewer
    ks = sorted({most, *(2**power for power in range(most.bit_length()))})
    once, *more = (_pass_at(k, attempts) for k in ks)
    reward = statistics.fmean(each.reward or 0.0 for each in scored)
    # Shards of format 1 hold no messages.
    has_texts = any(call.messages for each in scored for call in each.calls)
    calls = count_calls(scored) if has_texts else None
    pass_at_k = dict(zip(ks[1:], more, strict=True))
    tasks, broken = len({each.task for each in scored}), sum(e.verifier_error for e in scored)
    return Score(
        once.mean, once.low, once.high, reward, len(scored), failed, pass_at_k, calls, tasks, broken
    )


def _pass_at(k: int, attempts: dict[tuple[str, str], list[bool]]) -> Estimate:
    """Unbiased: the share of all picks of k attempts that hold a pass (Chen et al., 2021)."""
    rates = means_by(
        (task, 1 - math.comb(own.count(False), k) / math.comb(len(own), k))
        for (task, _), own in attempts.items()
        if len(own) >= k
    )
    return share(rates.values(), sum(len(own) // k for own in attempts.values()))


def spread(episodes: Sequence[Episode]) -> Spread | None:
    """Compares the best and worst of two or more harnesses with the gap after shuffling."""
    cells = means_by(((e.task, e.harness), passed(e)) for e in episodes if e.reward is not None)
    order = sorted(cells)
    names, harness = np.unique([name for _, name in order], return_inverse=True)
    if len(names) < 2:
        return None
    task = np.unique([name for name, _ in order], return_inverse=True)[1]
    rates, counts = np.array([cells[cell] for cell in order]), np.bincount(harness)
    # Where tasks meet several harnesses, a result stays with its task.
    block = task if np.bincount(task).min() > 1 else np.zeros_like(task)
    rng = np.random.default_rng(0)
    shuffled = (rates[np.argsort(block + rng.random(len(block)))] for _ in range(_SHUFFLES))
    gaps = [np.ptp(np.bincount(harness, each) / counts) for each in shuffled]
    seen, by_chance = np.bincount(harness, rates) / counts, np.quantile(gaps, 0.95, method="higher")
    worst, best = str(names[seen.argmin()]), str(names[seen.argmax()])
    return Spread(worst, best, round(float(np.ptp(seen)), 12), round(float(by_chance), 12))


def paired_gain(
    over: Stage, before: Sequence[Episode], after: Sequence[Episode]
) -> StageGain | None:
    """Student's interval on the change in pass rate; None with fewer than two shared tasks."""
    paired = compare(over, before, after).pass_at_1
    if not paired or not paired.change:
        return None
    return StageGain(over, paired.change.mean, paired.change.low, paired.change.high)
