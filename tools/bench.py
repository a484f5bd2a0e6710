"""`whiffletree bench`"""

import importlib
import sys
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from whiffletree.proxy.errors import InputError, suggest
from whiffletree.tools.benchmarks.apart import Failure, apart, attempt
from whiffletree.tools.benchmarks.result import Result, not_measured
from whiffletree.tools.display import notice, print_json, print_table
from whiffletree.tools.script import JsonFlag, run_script

_BENCHMARKS = (
    "train_pass",
    "attention",
    "experts",
    "decode",
    "cpu_step",
    "cpu_decode",
    "tree_vs_sequences",
    "proxy_latency",
    "shard_bytes",
    "scaling",
    "overlap",
)
"""Each benchmark is a function in the module of the same name."""
_PARTS = ("train_pass/whitebox", "train_pass/cli", "train_pass/rewriting")


class _Flags(Struct, frozen=True):
    only: Annotated[
        str,
        Meta(
            description="The benchmarks to run, separated by commas; by default, all. Choose from "
            f"{', '.join(_BENCHMARKS)}, or a part such as {_PARTS[1]}."
        ),
    ] = ""
    json: JsonFlag = False


def _bench(flags: _Flags) -> None:
    """Times whiffletree beside a baseline in the same run. A ratio above 1 is better.

    train_pass, attention, experts and decode need a GPU. Most others download SmolLM2-135M.
    """
    names = list(filter(None, map(str.strip, flags.only.split(",")))) or _BENCHMARKS
    for name in names:
        if name not in (known := _BENCHMARKS + _PARTS):
            raise InputError(f"--only: there is no benchmark {name!r}{suggest(name, known)}")
    results: list[Result] = []
    for name in dict.fromkeys(names):
        notice(f"Running {name}")
        rows = apart(_rows, name)
        results += [not_measured(name, "", rows.cause)] if isinstance(rows, Failure) else rows
    if flags.json:
        return print_json(results)
    print_table(["name", "ours", "baseline", "unit", "ratio", "setting"], map(_cells, results))


def _rows(name: str) -> list[Result]:
    """Prints each row as it comes, so that a run that is cut short still shows its results."""
    rows, (function, *parts) = [], name.split("/")

    def run() -> None:
        module = importlib.import_module(f"whiffletree.tools.benchmarks.{function}")
        for row in getattr(module, function)(*parts):
            print("  ".join(_cells(row)), file=sys.stderr, flush=True)
            rows.append(row)

    if failure := attempt(run):
        rows.append(not_measured(name, "", failure.cause))
    return rows


def _cells(row: Result) -> list[str]:
    ours, baseline = ("-" if x is None else f"{x:.4g}" for x in (row.ours, row.baseline))
    ratio = "-" if row.ratio is None else f"{row.ratio:.2f}"
    return [row.name, ours, baseline, row.unit, ratio, row.setting]


def main(argv: Sequence[str]) -> None:
    run_script(_Flags, _bench, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
