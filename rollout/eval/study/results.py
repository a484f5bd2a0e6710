"""Computes a study's metrics from the evaluations of its seeds, and stores them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from whiffletree.proxy.errors import InputError
from whiffletree.proxy.text import decode_text
from whiffletree.rollout.eval.comparison import Paired
from whiffletree.rollout.eval.intervals import means_by, paired_change
from whiffletree.rollout.eval.study.summaries import Summary
from whiffletree.rollout.filesystem import Place, check_version, read_if_there, write_whole

FORMAT_VERSION = 1
MODELS = ("warm_start", "single", "multi")
DIFFERENCES = (("multi", "single"), ("single", "warm_start"), ("multi", "warm_start"))
PRIMARY = "multi - single"
MIX = "mix"

type _BySeed = Sequence[Sequence[Summary]]
type _BySeedAndTask = NDArray[np.float64]


class Metric(msgspec.Struct, frozen=True):
    by_seed: list[float]
    mean: float
    low: float | None
    high: float | None
    """The ends of a 95% interval, which takes two seeds and two tasks."""


class HarnessResults(msgspec.Struct, frozen=True):
    """The results in one harness or set of harnesses. With no tasks, there are no metrics."""

    tasks: int
    failed_episodes: int
    pass_at_1: dict[str, Metric]
    differences: dict[str, Metric]
    mean_reward: dict[str, list[float]] = {}
    """By model and then by seed."""
    verifier_errors: int = 0
    tool_calls: dict[str, Paired] = {}
    """For each difference, the calls in an episode, on tasks that both models solved."""
    invalid_calls: dict[str, list[float | None]] = {}
    """The share of calls that were invalid, by model and then by seed; None if it made none."""


class Study(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    planned_seeds: list[int]
    finished_seeds: list[int] = []
    outcomes: dict[str, HarnessResults] = {}
    """The results of the finished seeds, by the harnesses in which the models were evaluated."""
    finished_parts: list[str] = []
    protocol: dict[str, Any]
    tasks_sha256: str
    """A digest of the tasks' ids."""
    content_sha256: str = ""
    files_sha256: dict[str, str] = {}
    """A digest of each CLI's preset, and of each file of code or template that a flag names."""

    @property
    def standing(self) -> str:
        done, planned = len(self.finished_seeds), len(self.planned_seeds)
        return "Partial study: " * (done < planned) + f"{done} of {planned} seeds finished"


class _Stamp(msgspec.Struct):
    format_version: int


def read_study(folder: Place) -> Study | None:
    if (data := read_if_there(path := folder / "study.json")) is None:
        return None
    text = decode_text(data, path)
    try:
        check_version(path, msgspec.json.decode(text, type=_Stamp).format_version, FORMAT_VERSION)
        return msgspec.json.decode(text, type=Study)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: {error}") from error


def write_study(folder: Place, study: Study) -> None:
    write_whole(folder / "study.json", msgspec.json.format(msgspec.json.encode(study)) + b"\n")


def outcomes(seeds: _BySeed) -> dict[str, HarnessResults]:
    """The primary one comes first. Each harness of the mix also has its own."""
    found = {}
    for where in dict.fromkeys(each.evaluated_in for each in seeds[0]):
        own = [[each for each in seed if each.evaluated_in == where] for seed in seeds]
        found[where] = outcome(own)
        for name in sorted({each.harness for each in own[0] if where == MIX}):
            found[name] = outcome([[e for e in seed if e.harness == name] for seed in own])
    return found


def rests_on(study: Study, seeds: _BySeed) -> bool:
    """Whether these summaries give the study's stored results. A file may have lost lines."""

    def figures(results: HarnessResults) -> list[float]:
        rates = (round(rate, 9) for each in results.pass_at_1.values() for rate in each.by_seed)
        return [results.tasks, results.failed_episodes, *rates]

    found = {where: figures(each) for where, each in (outcomes(seeds) if seeds else {}).items()}
    return all(found.get(where) == figures(each) for where, each in study.outcomes.items())


def outcome(seeds: _BySeed) -> HarnessResults:
    """Compares the models on the tasks that every one of them scored in every seed."""
    everything = [each for seed in seeds for each in seed]
    _refuse_edited(everything)
    failed = sum(each.reward is None for each in everything)
    scored = {
        model: [[e for e in seed if e.model == model and e.reward is not None] for seed in seeds]
        for model in MODELS
    }
    tasks = set.intersection(*({e.task for e in seed} for own in scored.values() for seed in own))
    if not tasks:
        return HarnessResults(0, failed, {}, {})
    kept = {m: [[e for e in seed if e.task in tasks] for seed in own] for m, own in scored.items()}
    rates = {model: _table(own, lambda each: each.passed) for model, own in kept.items()}
    rewards = {model: _table(own, lambda each: each.reward or 0) for model, own in kept.items()}
    return HarnessResults(
        len(tasks),
        failed,
        {model: metric(table, least=0.0) for model, table in rates.items()},
        {f"{a} - {b}": metric(rates[a] - rates[b], least=-1.0) for a, b in DIFFERENCES},
        {model: table.mean(axis=1).tolist() for model, table in rewards.items()},
        sum(each.verifier_error for each in everything),
        {f"{a} - {b}": each for a, b in DIFFERENCES if (each := _tool_calls(kept[b], kept[a]))},
        {model: list(map(_invalid_share, own)) for model, own in kept.items()},
    )


def _table(seeds: _BySeed, measure: Callable[[Summary], float]) -> _BySeedAndTask:
    means = (means_by((each.task, measure(each)) for each in seed) for seed in seeds)
    return np.array([[each[task] for task in sorted(each)] for each in means])


def _tool_calls(before: _BySeed, after: _BySeed) -> Paired | None:
    """Each seed counts once, by its mean over the tasks that both of its models solved."""
    means, count = [], 0
    for pair in zip(before, after, strict=True):
        old, new = (
            means_by(((e.task, e.harness), e.tool_calls) for e in seed if e.passed) for seed in pair
        )
        if shared := [(old[cell], new[cell]) for cell in old if cell in new]:
            means.append(np.mean(shared, axis=0))
            count += len(shared)
    if not means:
        return None
    was, now = np.mean(means, axis=0).tolist()
    return Paired(count, was, now, paired_change([float(b - a) for a, b in means]))


def _invalid_share(seed: Sequence[Summary]) -> float | None:
    calls = sum(each.valid_calls + each.invalid_calls for each in seed)
    return sum(each.invalid_calls for each in seed) / calls if calls else None


def _refuse_edited(summaries: Iterable[Summary]) -> None:
    first: dict[str, str] = {}
    for each in summaries:
        if each.task_digest and first.setdefault(each.task, each.task_digest) != each.task_digest:
            raise InputError(f"task {each.task}: was edited between two parts of this study")


def metric(table: _BySeedAndTask, least: float) -> Metric:
    """The mean of values from `least` to 1, with seeds and tasks as crossed random effects."""
    by_seed, by_task, mean = table.mean(axis=1), table.mean(axis=0), float(table.mean())
    if min(table.shape) < 2:
        return Metric(by_seed.tolist(), mean, None, None)
    (seeds, tasks), rest = table.shape, table - by_seed[:, None] - by_task + mean
    noise = (rest**2).sum() / ((seeds - 1) * (tasks - 1)) / table.size
    # The spread of the seeds holds the noise already, so the tasks add only what is beyond it.
    of_seeds, of_tasks = by_seed.var(ddof=1) / seeds, max(0, by_task.var(ddof=1) / tasks - noise)
    # Each has its own quantile: a pooled one (Satterthwaite's) covers too little with few seeds.
    reach = float(_student(seeds) ** 2 * of_seeds + _student(tasks) ** 2 * of_tasks) ** 0.5
    # Seeds may agree by luck, and a few tasks may all miss a rare kind (the rule of three).
    alone = paired_change(by_task.tolist())
    reach = max(reach, alone.high - alone.mean if alone else 0, 3 / tasks)
    return Metric(by_seed.tolist(), mean, max(least, mean - reach), min(1.0, mean + reach))


def _student(count: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975))
