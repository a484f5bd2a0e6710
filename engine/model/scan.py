"""Runs a stack of unlike layers as nested scans, so that each repeated pattern compiles once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array

type Kind = frozenset[str]
"""The names of what a layer takes."""


def scan_layers[Carry](
    layer: Callable[[Carry, dict[str, Array]], Carry],
    carry: Carry,
    stacks: dict[str, Array],
    kinds: Sequence[Kind],
) -> Carry:
    """`stacks[name]` has an entry for each layer whose kind has that name, in order."""
    runs = list(_runs(kinds))
    pieces = {
        name: jax.lax.split(stack, [times * _having(name, pattern) for pattern, times in runs])
        for name, stack in stacks.items()
    }
    for index, (pattern, times) in enumerate(runs):
        own = {name: each[index] for name, each in pieces.items() if _having(name, pattern)}
        if len(pattern) > 1:
            own = {name: each.reshape(times, -1, *each.shape[1:]) for name, each in own.items()}

        def step(carry: Carry, own: Any, pattern: Sequence[Kind] = pattern) -> tuple[Carry, None]:
            if len(pattern) > 1:
                return scan_layers(layer, carry, own, pattern), None
            return layer(carry, own), None

        carry, _ = jax.lax.scan(step, carry, own)
    return carry


def _having(name: str, kinds: Sequence[Kind]) -> int:
    return sum(name in kind for kind in kinds)


def _runs(kinds: Sequence[Kind]) -> Iterator[tuple[Sequence[Kind], int]]:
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
