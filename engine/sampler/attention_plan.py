"""Plans a call's attention: each distinct block of keys is read once for the rows beneath it."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type _Ints = NDArray[np.int32]


class ReadConfig(NamedTuple):
    """How one kind of call reads. It fixes the shapes of every plan."""

    block: int
    """Keys in a block. Blocks begin at multiples of this position."""
    seats: tuple[int, ...]
    """How many rows may share a read of a prompt's block; the fewest that suffice are used."""
    seats_at_once: int
    reads_at_once: int
    """The most that the device serves in one go. It pays for them whether they are used or not."""


class Reads(NamedTuple):
    """Reads with the same number of seats, in order of position."""

    block: _Ints
    """[batches, reads]"""
    rows: _Ints
    """[batches, reads, seats]; an empty seat is past the last row."""
    batches: _Ints
    """How many are in use."""


class AttentionPlan(NamedTuple):
    slots: _Ints
    """[blocks, keys]"""
    starts: _Ints
    """The position of each block's first key."""
    reads: tuple[Reads, ...]


class RowPath(NamedTuple):
    path: Sequence[int]
    """Slots from the root on, with those that the call will fill."""
    prompt: int
    """Blocks that end beyond this length are read for this row alone."""


def plan_reads(
    rows: Sequence[RowPath], how: ReadConfig, count: int, context: int, slots: int
) -> AttentionPlan:
    """`count` rows of `context` tokens in a pool of `slots` are the most that any plan holds."""
    size, depth = how.block, math.ceil(context / how.block)
    # Each fork, and each row's end, adds at most one block to those that fill the pool.
    table = np.zeros((min(count * depth, slots // size + 2 * count), size), np.int32)
    starts = np.zeros(len(table), np.int32)
    numbers: dict[int, int] = {}  # by its last slot, which settles the others
    together, alone = collections.defaultdict(list), []
    for start in range(0, max(len(row.path) for row in rows), size):
        for index, (path, prompt) in enumerate(rows):
            if (stop := min(start + size, len(path))) > start:
                if (number := numbers.get(path[stop - 1])) is None:
                    number = numbers[path[stop - 1]] = len(numbers)
                    table[number, : stop - start], starts[number] = path[start:stop], start
                if start + size <= prompt:
                    together[number].append(index)
                else:
                    alone.append((number, [index]))
    by_seats: dict[int, list[tuple[int, list[int]]]] = {n: [] for n in (*how.seats, 1)}
    for number, beneath in together.items():
        seats = min((n for n in how.seats if n >= len(beneath)), default=max(how.seats))
        by_seats[seats] += [(number, beneath[i : i + seats]) for i in range(0, len(beneath), seats)]
    by_seats[1] += alone

    def padded(seats: int, reads: list[tuple[int, list[int]]]) -> Reads:
        width = min(how.seats_at_once // seats, how.reads_at_once)
        batches = math.ceil(min(count * depth, len(table) + count * depth // seats) / width)
        block = np.zeros(batches * width, np.int32)
        seated = np.full((batches * width, seats), count, np.int32)
        for at, (number, beneath) in enumerate(reads):
            block[at], seated[at, : len(beneath)] = number, beneath
        used = np.asarray(math.ceil(len(reads) / width), np.int32)
        return Reads(block.reshape(batches, width), seated.reshape(batches, width, seats), used)

    return AttentionPlan(table, starts, tuple(padded(*each) for each in by_seats.items()))
