"""Computes a study's metrics from the evaluations of its seeds, and stores them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from whiffletree.proxy.errors import InputError
from whiffletree.proxy.text import decode_text
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.comparison import passed
from whiffletree.rollout.eval.intervals import means_by, paired_change
from whiffletree.rollout.filesystem import Place, check_version, read_if_there, write_whole

FORMAT_VERSION = 1
MODELS = ("warm_start", "single", "multi")
DIFFERENCES = (("multi", "single"), ("single", "warm_start"), ("multi", "warm_start"))
PRIMARY = "multi - single"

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


def outcome(episodes: Mapping[str, Sequence[Sequence[Episode]]]) -> HarnessResults:
    """Summarises each model's episodes, given by seed, on the tasks that every one scored."""
    everything = [e for seeds in episodes.values() for each in seeds for e in each]
    _refuse_edited(everything)
    rates = {model: list(map(_rates, seeds)) for model, seeds in episodes.items()}
    tasks = sorted(set.intersection(*(set(each) for seeds in rates.values() for each in seeds)))
    failed = sum(each.reward is None for each in everything)
    if not tasks:
        return HarnessResults(0, failed, {}, {})
    tables = {
        model: np.array([[each[task] for task in tasks] for each in seeds])
        for model, seeds in rates.items()
    }
    return HarnessResults(
        len(tasks),
        failed,
        {model: metric(table, least=0.0) for model, table in tables.items()},
        {f"{a} - {b}": metric(tables[a] - tables[b], least=-1.0) for a, b in DIFFERENCES},
        {model: [_mean_reward(each, tasks) for each in seeds] for model, seeds in episodes.items()},
        sum(each.verifier_error for each in everything),
    )


def _mean_reward(episodes: Sequence[Episode], tasks: Sequence[str]) -> float:
    means = means_by((each.task, each.reward) for each in episodes if each.reward is not None)
    return float(np.mean([means[task] for task in tasks]))


def _refuse_edited(episodes: Iterable[Episode]) -> None:
    first: dict[str, str] = {}
    for each in episodes:
        if each.task_digest and first.setdefault(each.task, each.task_digest) != each.task_digest:
            raise InputError(f"task {each.task}: was edited between two parts of this study")


def _rates(episodes: Sequence[Episode]) -> dict[str, float]:
    return means_by((each.task, passed(each)) for each in episodes if each.reward is not None)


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
