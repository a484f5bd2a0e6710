"""What a workspace should hold at the end, judged outside the sandbox."""

import itertools
import shlex
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import msgspec

from whiffletree.harness_space.sandbox import FileError, Sandbox
from whiffletree.rollout.task import Verdict

_TESTS_PER_COMMAND = 100


class Unchanged(msgspec.Struct, frozen=True):
    data: bytes

    def accepts(self, data: bytes) -> bool:
        return data == self.data


class Lines(msgspec.Struct, frozen=True):
    """Space at the end of a line, or of the file, does not count."""

    lines: tuple[str, ...]
    ordered: bool = True

    def accepts(self, data: bytes) -> bool:
        found = split_lines(data.decode(errors="replace"))
        return found == self.lines if self.ordered else sorted(found) == sorted(self.lines)


class Number(msgspec.Struct, frozen=True):
    value: float

    def accepts(self, data: bytes) -> bool:
        try:
            return float(data) == self.value
        except ValueError:
            return False


class Json(msgspec.Struct, frozen=True):
    value: Any

    def accepts(self, data: bytes) -> bool:
        try:
            return bool(msgspec.json.decode(data) == self.value)
        except (ValueError, RecursionError):
            return False


class Absent(msgspec.Struct, frozen=True):
    pass


class Folder(msgspec.Struct, frozen=True):
    pass


type Expectation = Unchanged | Lines | Number | Json | Absent | Folder


class ExpectedWorkspace(msgspec.Struct, frozen=True):
    """A verifier that gives 1 if every path is as expected. Other paths are not looked at."""

    paths: Mapping[str, Expectation]

    async def __call__(self, sandbox: Sandbox, last_message: str) -> Verdict:
        fault = await _find_misplaced(sandbox, self.paths)
        for path, expectation in self.paths.items():
            if not fault and not isinstance(expectation, Absent | Folder):
                fault = await _find_wrong_content(sandbox, path, expectation)
        return Verdict(0.0, fault) if fault else Verdict(1.0)


def split_lines(text: str) -> tuple[str, ...]:
    return tuple(line.rstrip() for line in text.rstrip().splitlines())


async def _find_misplaced(sandbox: Sandbox, paths: Mapping[str, Expectation]) -> str | None:
    """Batches its tests, since each command takes time in proportion to the workspace's size."""
    tests: dict[str, str] = {}
    for path, expectation in paths.items():
        quoted = shlex.quote(path)
        if isinstance(expectation, Folder):
            tests[f"test -d {quoted}"] = f"{path}: should be a folder"
        elif isinstance(expectation, Absent):
            # In a folder that cannot be searched, nothing seems to exist.
            for parent in map(str, PurePosixPath(path).parents[:-1]):
                above = shlex.quote(parent)
                tests[f"test ! -d {above} || test -x {above}"] = f"{parent}: cannot be searched"
            tests[f"test ! -e {quoted} && test ! -L {quoted}"] = f"{path}: should not exist"
    for batch in itertools.batched(tests, _TESTS_PER_COMMAND):
        lines = (f"{test} || {{ echo {at}; exit 1; }}" for at, test in enumerate(batch))
        outcome = await sandbox.run("\n".join(lines))
        if (failed := outcome.stdout.strip()).isdecimal():
            return tests[batch[int(failed)]]
        if outcome.exit_code:
            return f"the workspace could not be checked: {outcome.stderr.strip()}"
    return None


async def _find_wrong_content(
    sandbox: Sandbox, path: str, expectation: Unchanged | Lines | Number | Json
) -> str | None:
    # Parsing takes many times a file's size, and here that is the trainer's memory.
    if isinstance(expectation, Unchanged):
        most = len(expectation.data)
    else:
        most = 2**16 + 16 * len(repr(expectation))
    try:
        data = await sandbox.read(path, most + 1)
    except FileError as error:
        return str(error)
    return None if len(data) <= most and expectation.accepts(data) else f"{path}: wrong content"
