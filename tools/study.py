"""`whiffletree study`"""

import os
import shlex
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta

from whiffletree.engine.jobs.study import run_study
from whiffletree.engine.jobs.study_plan import StudyConfig
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.eval.study.results import PRIMARY, Metric, Study, read_study
from whiffletree.rollout.filesystem import place_of
from whiffletree.tools.display import Terminal, notice, print_json, print_table
from whiffletree.tools.script import JsonFlag, run_script


class _Flags(StudyConfig, frozen=True, kw_only=True):
    so_far: Annotated[
        bool, Meta(description="Report the seeds that have finished, without running any more.")
    ] = False
    json: JsonFlag = False


def _study(flags: _Flags) -> None:
    """Trains in one harness and in many, from a shared warm start, and compares the two.

    It takes the flags of `train`: --harnesses are the multi arm's. The same command resumes it,
    even from a copy of only the files at the top of its folder."""
    settings = StudyConfig(**{name: getattr(flags, name) for name in StudyConfig.__struct_fields__})
    study = read_study(place_of(flags.run_dir)) if flags.so_far else run_study(settings, Terminal)
    if not study:
        raise InputError(f"--run_dir={flags.run_dir}: holds no study")
    (print_json if flags.json else _print_study)(study)
    if study.finished_seeds:
        notice(f"The plot is {shlex.quote(os.path.join(flags.run_dir, 'study.svg'))}")


def _print_study(study: Study) -> None:
    print(f"{study.standing}.")
    if study.finished_seeds:
        seeds = [f"seed {seed}" for seed in study.finished_seeds]
        print_table(["evaluated in", "pass@1 of", *seeds, "mean", "95% interval", ""], _rows(study))
        print("Intervals count both seeds and tasks as random, and need two of each.")
    if rows := list(_call_rows(study)):
        print()
        print_table(["evaluated in", "tool calls of", "both solved", "means", "95% interval"], rows)


def _rows(study: Study) -> Iterator[list[str]]:
    for row, (where, outcome) in enumerate(study.outcomes.items()):
        failed = f", {outcome.failed_episodes} episodes failed" * bool(outcome.failed_episodes)
        broken = f", {outcome.verifier_errors} verifier errors" * bool(outcome.verifier_errors)
        label = f"{where} ({outcome.tasks} tasks{failed}{broken})"
        if not outcome.tasks:
            yield [label]
        for name, metric in (outcome.pass_at_1 | outcome.differences).items():
            cells = _cells(metric, "+.2f" if name in outcome.differences else ".2f")
            yield [label, name, *cells, "primary" * ((row, name) == (0, PRIMARY))]
            label = ""
        for name, by_seed in outcome.mean_reward.items():
            yield ["", f"(mean reward of {name})", *_with_mean(by_seed)]
        for name, shares in outcome.invalid_calls.items():
            yield ["", f"(invalid calls of {name})", *_with_mean(shares)]


def _call_rows(study: Study) -> Iterator[list[str]]:
    for where, outcome in study.outcomes.items():
        for name, calls in outcome.tool_calls.items():
            means, change = f"{calls.after:.2f} - {calls.before:.2f}", calls.change
            interval = f"{change.low:+.2f} to {change.high:+.2f}" if change else "-"
            yield [where, name, str(calls.tasks), means, interval]


def _with_mean(by_seed: Sequence[float | None]) -> list[str]:
    known = [each for each in by_seed if each is not None]
    mean = statistics.fmean(known) if known else None
    return ["-" if each is None else f"{each:.2f}" for each in (*by_seed, mean)]


def _cells(metric: Metric, form: str) -> list[str]:
    interval = "-" if metric.low is None else f"{metric.low:{form}} to {metric.high:{form}}"
    return [*(format(each, form) for each in (*metric.by_seed, metric.mean)), interval]


def main(argv: Sequence[str]) -> None:
    run_script(_Flags, _study, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
