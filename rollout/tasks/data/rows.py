"""Turns rows into tasks, and keeps millions of them on disk until each is asked for."""

import array
import bisect
import copy
import hashlib
import itertools
import logging
import mmap
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Self

import numpy as np
from msgspec.structs import replace

from whiffletree.proxy.errors import InputError, suggest
from whiffletree.rollout.cells import as_text
from whiffletree.rollout.task import OnDemand, Task
from whiffletree.rollout.tasks.data.files import DataFile
from whiffletree.rollout.tasks.data.layouts import ColumnLayout, Row, column_name
from whiffletree.rollout.tasks.data.options import DataOptions
from whiffletree.rollout.tasks.entries import Broken, Entry, Loaded, Split
from whiffletree.rollout.tasks.identity import Digests
from whiffletree.rollout.tasks.splitting import HELD_OUT_SHARE

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 100
_BAD_SHARE = 0.01
_MARKS = {None: 0, "train": 1, "held_out": 2}
_SPLITS: dict[str, Split | None] = {
    "": None,
    "train": "train",
    "held_out": "held_out",
    "test": "held_out",
    "validation": "held_out",
}


def sample_of(file: DataFile, options: DataOptions) -> Row:
    """A value of each column that the first rows have."""
    sample: Row = {}
    for _, row in itertools.islice(file.rows(options), _SAMPLED_ROWS):
        for key, value in row.items() if isinstance(row, dict) else ():
            sample[key] = sample.get(key) or value
    return sample


def entries_of(files: Sequence[DataFile], options: DataOptions) -> Iterator[Entry]:
    seen: dict[str, Task] = {}
    for file, layout in _laid_out(files, options):
        for number, row in file.rows(options):
            name = f"{file.path.name}:{number}"
            try:
                if isinstance(row, InputError):
                    raise row
                name = layout.id(row) or name
                task, split = layout.task(row), _read_split(layout.cell(row, "split"), file)
                if not task.id:
                    task = replace(task, id=_hashed(task.prompt))
                if file.is_table and not layout.id(row):
                    task = replace(task, id=_id_in_table(task, layout, row, seen, number))
                yield Loaded(file.place(number), task, split)
            except (InputError, UnicodeEncodeError) as error:
                yield Broken(name, _cause(file, number, error), bool(options.bad_rows))


def _hashed(prompt: str) -> str:
    return hashlib.sha256(prompt.encode()).hexdigest()[:12]


def _id_in_table(
    task: Task, layout: ColumnLayout, row: Row, seen: dict[str, Task], number: int
) -> str:
    """Makes an id from the question, adding the context and choices only to tell rows apart.

    Only a row that repeats a question with another answer gets an id that is taken.
    """
    bare = layout.task(row | dict.fromkeys([layout.columns["context"], layout.columns["choices"]]))
    for name in (_hashed(bare.prompt), task.id):
        if (first := seen.setdefault(name, task)) is task:
            return name
        if first.prompt == task.prompt:
            return f"{name}-{number}" if first.verifier == task.verifier else name
    return task.id


def _laid_out(
    files: Sequence[DataFile], options: DataOptions
) -> Iterator[tuple[DataFile, ColumnLayout]]:
    said = ""
    for file in files:
        if sample := sample_of(file, options):
            layout = ColumnLayout(sample, options, file.path, file.is_table)
            if said != (said := str(layout)):
                log.info("%s: %s", file.path, said)
            yield file, layout
            continue
        for number, row in file.rows(options):
            if isinstance(row, InputError):
                raise InputError(_cause(file, number, row))


def _cause(file: DataFile, number: int, error: Exception) -> str:
    cause = error if isinstance(error, InputError) else "holds half a character"
    return f"{file.place(number)}: {cause}"


def _read_split(cell: object, file: DataFile) -> Split | None:
    """Only a table's unknown split is refused, since published data has other uses for the word."""
    name = column_name(text := as_text(cell))
    if name not in _SPLITS and file.is_table:
        raise InputError(f"split {text!r}{suggest(name, filter(None, _SPLITS))}")
    return _SPLITS.get(name)


class RowTasks(OnDemand):
    """One pass checks every row and copies it to an unnamed file, which is then mapped.

    So a bad row stops nothing midway, and a file that changes later changes no task.
    """

    def __init__(self, files: Sequence[DataFile], options: DataOptions) -> None:
        self._ends, self._keys, self._ids, self._marks = (array.array(code) for code in "QQqb")
        self._layouts: list[tuple[int, ColumnLayout]] = []
        bad, first_bad = 0, ""
        with tempfile.TemporaryFile() as out:
            out.write(b"\0")  # An empty file cannot be mapped.
            for file, layout in _laid_out(files, options):
                self._layouts.append((len(self._ends), layout))
                for cause in self._copy(file, layout, options, out):
                    bad, first_bad = bad + 1, first_bad or cause
            out.seek(0)
            self._whole = hashlib.file_digest(out, "sha256").digest()
            self._mapped = mmap.mmap(out.fileno(), 0, access=mmap.ACCESS_READ)
        good = len(self._ends)
        if bad and not (good and (options.bad_rows or bad <= _BAD_SHARE * good)):
            hint = f" (bad rows: {bad}; the option bad_rows=skip leaves them out)" if good else ""
            raise InputError(first_bad + hint)
        if bad:
            log.warning("Rows left out: %d of %d. The first: %s", bad, bad + good, first_bad)
        self._chosen, self._is_repeat = np.arange(good), np.ones(good, bool)
        self._is_repeat[np.unique(self._ids, return_index=True)[1]] = False

    def _copy(
        self, file: DataFile, layout: ColumnLayout, options: DataOptions, out: IO[bytes]
    ) -> Iterator[str]:
        """Copies the good rows to `out`, and yields what is wrong with each bad one."""
        pickler = pickle.Pickler(out, 5)
        pickler.fast = True  # Then equal rows give equal bytes, for the digest.
        has_splits = layout.columns["split"]
        for number, row in file.rows(options):
            if isinstance(row, InputError):
                if not options.bad_rows:
                    raise InputError(_cause(file, number, row))
                yield _cause(file, number, row)
                continue
            try:
                key = layout.key(row)
                split = _read_split(layout.cell(row, "split"), file) if has_splits else None
            except (InputError, UnicodeEncodeError) as error:
                yield _cause(file, number, error)
                continue
            pickler.dump(row)
            self._ends.append(out.tell())
            self._keys.append(key)
            self._ids.append(hash(layout.id(row) or key))
            self._marks.append(_MARKS[split])

    def __len__(self) -> int:
        return len(self._chosen)

    def make(self, index: int) -> Task:
        at = int(self._chosen[index])
        row = pickle.loads(self._mapped[self._ends[at - 1] if at else 1 : self._ends[at]])
        _, layout = self._layouts[bisect.bisect(self._layouts, at, key=lambda each: each[0]) - 1]
        task = layout.task(row)
        name = task.id or f"{self._keys[at]:016x}"[:12]
        name += f"-{at + 1}" if self._is_repeat[at] else ""
        return replace(task, id=name, digest=Digests().content(task))

    @property
    def digest(self) -> str:
        return hashlib.sha256(self._whole + self._chosen.tobytes()).hexdigest()

    @property
    def keys(self) -> np.ndarray:
        """A hash of each task's question."""
        return np.asarray(self._keys)[self._chosen]

    def where(self, wanted: np.ndarray) -> Self:
        some = copy.copy(self)
        some._chosen = self._chosen[wanted]
        return some

    def marked(self, split: Split) -> np.ndarray:
        """A mask of the rows that name this split, or share a question with one that does."""
        named = np.asarray(self._marks)[self._chosen] == _MARKS[split]
        return np.isin(self.keys, self.keys[named])

    def split(self) -> tuple[Self, Self]:
        """Splits by the question's hash, so duplicates stay together and new rows move no other."""
        by_choice = self.marked("held_out")
        held_out = by_choice | (self.keys < HELD_OUT_SHARE * 2**64) & ~self.marked("train")
        held_out = by_choice if held_out.all() else held_out
        return self.where(~held_out), self.where(held_out)
