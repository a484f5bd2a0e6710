"""Designs: small sets of harness ids in which every pair of levels occurs equally often."""

import collections
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Harness Scaling (arXiv 2610.29458), Tables 6 and 8.
PAPER_SHAPE = (3, 3, 3, 3, 3)
PAPER_TRAIN = (
    *("00000", "01111", "02222", "10011", "11122", "12200", "20102", "21210", "22021"),
    *("00221", "01002", "02110", "10120", "11201", "12012", "20212", "21020", "22101"),
)
PAPER_HELD_OUT = (
    *("02112", "21120", "01022", "22001", "01201", "10021", "00012", "00101", "02220"),
    *("10110", "10222", "11000", "12102", "12211", "20200", "21112", "21221", "22010"),
)
_ATTEMPTS_PER_SIZE, _ATTEMPTS_PER_COLUMN = 12, 150
_RELABELLINGS = 30000

type _Levels = NDArray[np.int64]


def unbalanced_pairs(ids: Sequence[str], shape: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs of components whose levels do not meet equally often; none at strength 2."""
    pairs = []
    for a, b in itertools.combinations(range(len(shape)), 2):
        counts = collections.Counter((each[a], each[b]) for each in ids)
        if len(counts) != shape[a] * shape[b] or len(set(counts.values())) != 1:
            pairs.append((a, b))
    return pairs


def training_design(shape: Sequence[int]) -> list[str]:
    """The paper's 18 harnesses or, in another space, the smallest balanced design found."""
    if tuple(shape) == PAPER_SHAPE:
        return list(PAPER_TRAIN)
    rng = np.random.default_rng(0)
    unit = math.lcm(*shape, *(a * b for a, b in itertools.combinations(shape, 2)))
    least = 1 + sum(count - 1 for count in shape)  # Rao's bound
    for size in range(unit * math.ceil(least / unit), math.prod(shape), unit):
        for _ in range(_ATTEMPTS_PER_SIZE):
            rows = _search(size, shape, rng)
            if rows is not None and len(ids := set(_ids(rows))) == size:
                return sorted(ids)
    return _ids(np.array(list(np.ndindex(*shape))))


def held_out_design(shape: Sequence[int]) -> list[str]:
    """The paper's 18 harnesses, or the training design relabelled so that none is shared."""
    if tuple(shape) == PAPER_SHAPE:
        return list(PAPER_HELD_OUT)
    rows = np.array([list(map(int, each)) for each in training_design(shape)])
    rng = np.random.default_rng(0)
    trained = np.zeros(shape, bool)
    trained[tuple(rows.T)] = True
    fullest = rows[:0]
    for _ in range(_RELABELLINGS):
        columns = [rng.permutation(count)[rows[:, at]] for at, count in enumerate(shape)]
        unseen = np.stack(columns, axis=1)[~trained[tuple(columns)]]
        if len(unseen) > len(fullest) and len(fullest := unseen) == len(rows):
            break
    return sorted(_ids(fullest))


def _ids(rows: _Levels) -> list[str]:
    return ["".join(map(str, row)) for row in rows]


def _search(size: int, shape: Sequence[int], rng: np.random.Generator) -> _Levels | None:
    """Adds a column at a time, each balanced against all those before it."""
    rows = np.zeros((size, len(shape)), np.int64)
    agreements, inverse_levels = np.zeros((size, size), np.int64), 0.0
    for at in sorted(range(len(shape)), key=lambda each: -shape[each]):
        # The sum of squared pair counts is least, and equals this, exactly when they are even.
        even = round(size**2 * inverse_levels / shape[at])
        for _ in range(_ATTEMPTS_PER_COLUMN):
            column = _descend(rng.permutation(size) % shape[at], agreements)
            same = column[:, None] == column
            if (agreements * same).sum() == even:
                break
        else:
            return None
        rows[:, at] = column
        agreements += same
        inverse_levels += 1 / shape[at]
    return rows


def _descend(column: _Levels, agreements: _Levels) -> _Levels:
    """Swaps pairs of entries for as long as that evens out the pair counts."""
    apart = agreements - np.diag(np.diag(agreements))
    while True:
        with_level_of = apart @ (column[:, None] == column)
        moving = with_level_of - np.diag(with_level_of)[:, None] - apart
        change = np.where(column[:, None] == column, 0, moving + moving.T)
        a, b = np.unravel_index(change.argmin(), change.shape)
        if change[a, b] >= 0:
            return column
        column[[a, b]] = column[[b, a]]
