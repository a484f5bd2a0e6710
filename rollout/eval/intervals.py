"""95% intervals from one value for each task. Tasks, not episodes, are the independent units."""

import collections
import statistics
from collections.abc import Collection, Iterable

import msgspec

_Z = statistics.NormalDist().inv_cdf(0.975)
_ODD_TASKS = 0.125  # Chosen by simulation. With 0, intervals on lopsided tasks cover only 90%.


class Estimate(msgspec.Struct, frozen=True):
    mean: float
    low: float
    high: float


class Change(Estimate, frozen=True):
    p_value: float
    """Two-sided, against no change."""


def means_by[K](values: Iterable[tuple[K, float]]) -> dict[K, float]:
    grouped = collections.defaultdict(list)
    for key, value in values:
        grouped[key].append(value)
    return {key: statistics.fmean(each) for key, each in grouped.items()}


def share(rates: Collection[float], trials: int) -> Estimate:
    """Wilson's interval, on as many trials as the spread of the rates is worth (Korn and Graubard).

    That is one for each rate if repeats of a task always agree, and never more than `trials`.
    """
    rate, worth = statistics.fmean(rates), float(len(rates))
    if trials > len(rates) > 1 and 0 < rate < 1:
        # Near 0 or 1, a sample that missed the few odd tasks looks more even than the truth.
        unseen = _ODD_TASKS * (1 - 2 * rate) ** 2 / len(rates)
        variance = (_variance(rates) + unseen) / len(rates) * (_student(len(rates)) / _Z) ** 2
        worth = max(worth, rate * (1 - rate) / max(variance, rate * (1 - rate) / trials))
    spread = _Z**2 / worth
    centre = (rate + spread / 2) / (1 + spread)
    half = (spread * rate * (1 - rate) + spread**2 / 4) ** 0.5 / (1 + spread)
    return Estimate(rate, max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half)))


def paired_change(changes: Collection[float], most: float = float("inf")) -> Change | None:
    """Student's interval and test, for changes of at most `most` either way.

    None under two changes, or if they are all equal and have no bound.
    """
    from scipy.special import stdtr

    if (count := len(changes)) < 2:
        return None
    mean, reach = statistics.fmean(changes), _student(count)
    error = (_variance(changes) / count) ** 0.5
    if error < 1e-12:  # Equal changes do not make the mean certain, so use the rule of three.
        if most == float("inf"):  # That rule needs a bound on the size of a change.
            return None
        error = 3 / count / reach
    low, high = max(-most, mean - reach * error), min(most, mean + reach * error)
    return Change(mean, low, high, 2 * float(stdtr(count - 1, -abs(mean) / error)))


def _variance(values: Collection[float]) -> float:
    mean = statistics.fmean(values)  # `statistics.variance` works in fractions, which is slow
    return sum((each - mean) ** 2 for each in values) / (len(values) - 1)


def _student(count: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975))
