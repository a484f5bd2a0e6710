"""Which token sits in which slot of the KV cache. A prefix is stored once."""

import array
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Int

ROOT = -1
_FREE = -2
_RUN = 2048


class PrefixCache:
    def __init__(self, slots: int, on_drop: Callable[[list[int]], None] | None = None) -> None:
        self._on_drop = on_drop
        self.token = np.zeros(slots, np.int32)
        self.computed = np.zeros(slots, bool)
        self._parent = np.full(slots + 1, _FREE, np.int32)
        self._child_counts = np.zeros(slots + 1, np.int32)  # the last is the root's
        self._children: dict[tuple[int, int], int] = {}
        self._free = list(range(slots - 1, -1, -1))
        # Using a slot also uses its ancestors, so dropping the oldest never leaves an orphan.
        self._last_used = np.zeros(slots, np.int64)
        self._clock = 0

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, prompt: Sequence[int]) -> array.array[int]:
        """The slots of the longest stored prefix."""
        tokens, path, slot = np.asarray(prompt, np.int32), array.array("i"), ROOT
        while len(path) < len(tokens):
            if (slot := self._children.get((slot, prompt[len(path)]), ROOT)) == ROOT:
                break
            run = self._run_after(slot, tokens[len(path) + 1 :][:_RUN])
            path.frombytes(np.arange(slot, slot + run + 1, dtype=np.int32).tobytes())
            slot += run
        return path

    def _run_after(self, slot: int, tokens: Int[np.ndarray, " tokens"]) -> int:
        """How many of `tokens` follow `slot` in consecutive slots, as most cached tokens do."""
        if self._parent[slot + 1] != slot:
            return 0
        stored = self.token[slot + 1 :][: len(tokens)]
        chained = self._parent[slot + 1 :][: len(stored)] == np.arange(slot, slot + len(stored))
        return int(np.argmin(np.append(chained & (stored == tokens[: len(stored)]), False)))

    def child(self, parent: int, token: int) -> int:
        if (slot := self._children.get((parent, token))) is None:
            self.attach(slot := self._free.pop(), parent, token, computed=False)
        return slot

    def is_leaf(self, slot: int) -> bool:
        return not self._child_counts[slot]

    def forks(self, slots: int | Sequence[int]) -> Bool[np.ndarray, "*slots"]:
        """Whether each has several children."""
        return np.asarray(self._child_counts[slots] > 1)

    def borrow(self, count: int) -> list[int]:
        """Free slots, each of which must be attached or given back."""
        return [self._free.pop() for _ in range(count)]

    def give_back(self, slots: Sequence[int]) -> None:
        self._free += reversed(slots)

    def attach(self, slot: int, parent: int, token: int, computed: bool) -> None:
        self._children[parent, token] = slot
        self._child_counts[parent] += 1
        self.token[slot], self._parent[slot], self.computed[slot] = token, parent, computed

    def touch(self, path: Sequence[int]) -> None:
        self._clock += 1
        self._last_used[path] = self._clock

    def make_room(self, wanted: int, in_use: Iterable[Sequence[int]]) -> bool:
        """Drops the least recently used branches until `wanted` slots are free, if it can."""
        if self.free >= wanted:
            return True
        idle_until = self._clock
        for path in in_use:
            self.touch(path)
        stored = np.fromiter(self._children.values(), np.int64)
        ages = np.sort(self._last_used[stored])
        missing = wanted - self.free
        if missing > len(ages) or ages[missing - 1] > idle_until:
            return False
        dropped = np.sort(stored[self._last_used[stored] <= ages[missing - 1]])
        for slot in dropped.tolist():
            del self._children[self._parent.item(slot), self.token.item(slot)]
        np.subtract.at(self._child_counts, self._parent[dropped], 1)
        self._parent[dropped] = _FREE
        self.give_back(dropped.tolist())
        if self._on_drop:
            self._on_drop(dropped.tolist())
        return True
