"""Whether a server's log-probs show that it holds the weights that it was given."""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

_ROUNDING = 2e-5
"""Rounding in float32 alone can make two implementations differ by this much."""
_CLEAR_MOVE = 1e-3


class Probe(msgspec.Struct, frozen=True):
    """Keep the ids the same from one version to the next, so that a lost small step is seen."""

    ids: list[int]
    logprobs: list[float]
    """The trainer's log-prob of each id but the first, at temperature 1."""
    tolerance: float
    """The largest `ProbeResult.gap` that passes."""

    def __post_init__(self) -> None:
        if not 0 < len(self.logprobs) == len(self.ids) - 1:
            raise ValueError("a probe has a log-prob for each of its ids but the first")


class ProbeResult(msgspec.Struct, frozen=True):
    """The log-probs that a server gave for a probe."""

    probe: Probe
    logprobs: list[float]

    @property
    def gap(self) -> float:
        """The 90th percentile of the differences, since rounding can throw a few tokens far off."""
        gaps = np.abs(np.subtract(self.logprobs, self.probe.logprobs))
        return float(np.quantile(gaps, 0.9)) if np.isfinite(gaps).all() else np.inf

    def objection(self, earlier: Iterable[Probe], last: "ProbeResult | None") -> str | None:
        """Why the server seems not to hold the new weights, or None if it does.

        `earlier` has the probes of other versions, and `last` is this server's previous result.
        """
        probe, ids = self.probe, self.probe.ids
        if self.gap > probe.tolerance:
            return (
                f"a tenth of its log-probs are {self.gap:.3g} or more from the trainer's, "
                f"past the tolerance of {probe.tolerance:g}"
            )
        # A step can be smaller than the tolerance. With the factor of 2, noise that is as near
        # to one version as to the other raises no alarm.
        off = _distance(self.logprobs, probe.logprobs)
        others = [_distance(self.logprobs, each.logprobs) for each in earlier if each.ids == ids]
        if others and off > max(2 * min(others), _ROUNDING):
            return "its log-probs are those of an earlier version"
        # A step can be smaller than the noise too, yet new weights change the last digits.
        if (
            last
            and (last.probe.ids, last.logprobs) == (ids, self.logprobs)
            and _distance(last.probe.logprobs, probe.logprobs) > _CLEAR_MOVE
        ):
            return "its log-probs did not move, though the trainer's did"
        return None


def _distance(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The mean difference, without the largest tenth."""
    gaps = np.sort(np.abs(np.subtract(ours, theirs)))
    return float(gaps[: len(gaps) - len(gaps) // 10].mean())
