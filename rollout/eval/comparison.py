"""Two evaluations, compared on the tasks that they share."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.intervals import Change, means_by, paired_change


class Paired(msgspec.Struct, frozen=True):
    """Means over the same tasks, and the change from the other run to this one."""

    tasks: int
    before: float
    after: float
    change: Change | None
    """None for a single task, or for a count that changed by the same in every task."""


class Comparison(msgspec.Struct, frozen=True):
    against: str
    same_harnesses: bool
    """False if no task ran in the same harness in both, so that the harnesses differ too."""
    pass_at_1: Paired | None
    tool_calls: Paired | None
    """This and `sampled_tokens` cover the passing episodes of tasks that both runs solved."""
    sampled_tokens: Paired | None
    reward: Paired | None = None
    by_ids: bool = True
    """Whether tasks were matched by id alone, for want of digests, so an edit would go unseen."""


def refuse_edited(against: str, before: Sequence[Episode], now: Mapping[str, str]) -> None:
    """`now` has the digest of each task, by its id."""
    edited = {
        each.task
        for each in before
        if each.task_digest and now.get(each.task) not in (None, "", each.task_digest)
    }
    if edited:
        raise InputError(
            f"--against={against}: tasks differ under the same ids ({len(edited)}, such as "
            f"{min(edited)!r}); evaluate both models on the same tasks"
        )


def compare(against: str, before: Sequence[Episode], after: Sequence[Episode]) -> Comparison:
    by_ids = not all(each.task_digest for each in (*before, *after))
    scored = [
        [e if by_ids else replace(e, task=e.task_digest) for e in run if e.reward is not None]
        for run in (before, after)
    ]
    solved = [[each for each in run if passed(each)] for run in scored]
    old, new = ({(each.task, each.harness) for each in run} for run in scored)
    alike = not old.isdisjoint(new)

    def paired(
        runs: list[list[Episode]], measure: Callable[[Episode], float], most: float = float("inf")
    ) -> Paired | None:
        cells = [means_by(((e.task, e.harness * alike), measure(e)) for e in run) for run in runs]
        shared = [cell for cell in cells[0] if cell in cells[1]]
        if not shared:
            return None
        was, now = ([*means_by((cell[0], run[cell]) for cell in shared).values()] for run in cells)
        change = paired_change([b - a for a, b in zip(was, now, strict=True)], most)
        return Paired(len(was), statistics.fmean(was), statistics.fmean(now), change)

    return Comparison(
        against,
        alike,
        paired(scored, passed, 1.0),
        paired(solved, lambda episode: episode.tool_calls),
        paired(solved, lambda episode: episode.sampled_tokens),
        paired(scored, lambda episode: episode.reward or 0.0),
        by_ids,
    )


def passed(episode: Episode) -> bool:
    return episode.reward is not None and episode.reward >= 1
