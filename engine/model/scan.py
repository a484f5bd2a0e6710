"""Runs a list of unlike blocks as nested scans, so that each repeated pattern compiles once."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import Array


def scan_blocks[Kind, Carry](
    run: Callable[[Kind, Carry, dict[str, Array]], Carry],
    carry: Carry,
    kinds: Sequence[Kind],
    stacks: Mapping[str, Array],
    users: Mapping[str, Container[Kind]],
) -> Carry:
    """Calls `run` for each of `kinds` in order, with that block's entries of the stacks.

    `stacks[name]` has an entry for each block whose kind is in `users[name]`.
    """

    def uses(name: str, pattern: Sequence[Kind]) -> int:
        return sum(kind in users[name] for kind in pattern)

    runs = list(_runs(kinds))
    pieces = {
        name: jax.lax.split(stack, [times * uses(name, pattern) for pattern, times in runs])
        for name, stack in stacks.items()
    }
    for index, (pattern, times) in enumerate(runs):
        own = {name: each[index] for name, each in pieces.items() if uses(name, pattern)}
        if len(pattern) > 1:
            own = {name: each.reshape(times, -1, *each.shape[1:]) for name, each in own.items()}

        def step(carry: Carry, own: Any, pattern: Sequence[Kind] = pattern) -> tuple[Carry, None]:
            if len(pattern) > 1:
                return scan_blocks(run, carry, pattern, own, users), None
            return run(pattern[0], carry, own), None

        carry, _ = jax.lax.scan(step, carry, own)
    return carry


def _runs[Kind](kinds: Sequence[Kind]) -> Iterator[tuple[Sequence[Kind], int]]:
    """Patterns and how often each repeats, taking the longest run at every point."""
    while kinds:
        period, times = 1, 1
        for size in range(1, len(kinds) // 2 + 1):
            count = 1
            while kinds[count * size : (count + 1) * size] == kinds[:size]:
                count += 1
            if count > 1 and size * count > period * times:
                period, times = size, count
        yield kinds[:period], times
        kinds = kinds[period * times :]
