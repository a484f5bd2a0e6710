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
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from whiffletree.proxy.errors import InputError, suggest
from whiffletree.rollout.task import OnDemand, Task
from whiffletree.rollout.tasks.data.cells import as_text
from whiffletree.rollout.tasks.data.files import Part
from whiffletree.rollout.tasks.data.layouts import Layout, Row, column_name
from whiffletree.rollout.tasks.data.options import Options
from whiffletree.rollout.tasks.entries import Broken, Entry, Loaded, Split
from whiffletree.rollout.tasks.identity import Digests
from whiffletree.rollout.tasks.splitting import HELD_OUT_SHARE

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 100
_BAD_SHARE = 0.01
_SPLITS: dict[str, Split | None] = {
    "": None,
    "train": "train",
    "held_out": "held_out",
    "test": "held_out",
    "validation": "held_out",
}


class _Read(NamedTuple):
    entry: Entry
    layout: Layout | None = None
    row: Row | None = None


def sample_of(part: Part, options: Options) -> Row:
    """A value of each column that the first rows have."""
    sample: Row = {}
    for _, row in itertools.islice(part.rows(options), _SAMPLED_ROWS):
        for key, value in row.items() if isinstance(row, dict) else ():
            sample[key] = sample.get(key) or value
    return sample


def entries_of(parts: Sequence[Part], options: Options) -> Iterator[Entry]:
    for entry, _, _ in _read(parts, options):
        if isinstance(entry, Loaded) and not entry.task.id:
            name = hashlib.sha256(entry.task.prompt.encode()).hexdigest()[:12]
            entry = replace(entry, task=replace(entry.task, id=name))
        yield entry


def _read(parts: Sequence[Part], options: Options) -> Iterator[_Read]:
    """A row that holds no task is `left_out`; one that cannot be read at all is not."""
    said = ""
    for part in parts:
        sample = sample_of(part, options)
        layout = Layout(sample, options, part.path, part.is_table) if sample else None
        if layout and said != (said := str(layout)):
            log.info("%s: %s", part.path, said)
        for number, row in part.rows(options):
            place, name = part.place(number), f"{part.path.name}:{number}"
            if isinstance(row, InputError) or not layout:
                yield _Read(Broken(name, f"{place}: {row or 'the row is empty'}"))
                continue
            try:
                task = layout.task(row)
                task.prompt.encode()
                split = _read_split(as_text(layout.cell(row, "split")), part.is_table)
                yield _Read(Loaded(place, task, split), layout, row)
            except (InputError, UnicodeEncodeError) as error:
                cause = error if isinstance(error, InputError) else "holds half a character"
                name = as_text(layout.cell(row, "id")) or name
                left_out = bool(options.bad_rows) or not part.is_table
                yield _Read(Broken(name, f"{place}: {cause}", left_out))


def _read_split(text: str, strict: bool) -> Split | None:
    """Published data also uses the word for other things."""
    name = text and column_name(text)
    if name not in _SPLITS and strict:
        raise InputError(f"split {text!r}{suggest(name, filter(None, _SPLITS))}")
    return _SPLITS.get(name)


class Rows(OnDemand):
    """One pass checks every row and copies it to an unnamed file, which is then mapped.

    So a bad row stops nothing midway, and a file that changes later changes no task.
    """

    def __init__(self, parts: Sequence[Part], options: Options) -> None:
        ends, keys, ids, marks = (array.array(code) for code in "QQqb")
        self._layouts: list[tuple[int, Layout]] = []
        whole, digests, bad, first_bad = hashlib.sha256(), Digests(), 0, ""
        with tempfile.TemporaryFile() as copied:
            size = copied.write(b"\0")  # An empty file cannot be mapped.
            for entry, layout, row in _read(parts, options):
                if isinstance(entry, Broken):
                    if not (entry.left_out or options.bad_rows):
                        raise InputError(entry.error)
                    bad, first_bad = bad + 1, first_bad or entry.error
                    continue
                assert layout
                if not self._layouts or self._layouts[-1][1] is not layout:
                    self._layouts.append((len(ends), layout))
                ends.append(size := size + copied.write(pickle.dumps(row)))
                keys.append(key := digests.question(entry.task))
                ids.append(hash(entry.task.id or key))
                marks.append({None: 0, "train": 1, "held_out": 2}[entry.split])
                whole.update(ascii(row).encode())
            copied.flush()
            self._mapped = mmap.mmap(copied.fileno(), 0, access=mmap.ACCESS_READ)
        if bad and not (ends and (options.bad_rows or bad <= _BAD_SHARE * len(ends))):
            hint = f" (bad rows: {bad}; the option bad_rows=skip leaves them out)" if ends else ""
            raise InputError(first_bad + hint)
        if bad:
            log.warning("Rows left out: %d of %d. The first: %s", bad, bad + len(ends), first_bad)
        self._ends, self._keys, self._marks = ends, np.array(keys), np.array(marks)
        self._is_repeat = np.ones(len(ends), bool)
        self._is_repeat[np.unique(ids, return_index=True)[1]] = False
        self._chosen, self._whole = np.arange(len(ends)), whole.digest()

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
        """Equal for tasks that ask the same."""
        return self._keys[self._chosen]

    def where(self, wanted: np.ndarray) -> Self:
        some = copy.copy(self)
        some._chosen = self._chosen[wanted]
        return some

    def marked(self, split: Split) -> np.ndarray:
        """Which rows, or their twins, name that split."""
        named = self._marks[self._chosen] == (1 if split == "train" else 2)
        return np.isin(self.keys, self.keys[named])

    def split(self) -> tuple[Self, Self]:
        """By a hash of the question, so twins stay together and a new row moves no other."""
        by_choice = self.marked("held_out")
        held_out = by_choice | (self.keys < HELD_OUT_SHARE * 2**64) & ~self.marked("train")
        held_out = by_choice if held_out.all() else held_out
        return self.where(~held_out), self.where(held_out)
