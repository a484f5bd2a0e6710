"""Which tokens have their recurrent state stored. A state is too large to keep for every token."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool

_NONE = -1


class StateCache:
    """A state is that after one token, and is known by the token's slot in the KV cache.

    Its place is its index in the devices' arrays. The least recently used is overwritten first.
    """

    def __init__(self, slots: int, places: int) -> None:
        self.places = places
        self._place = np.full(slots, _NONE, np.int32)
        self._slot = np.full(places, _NONE, np.int32)
        self._kept = np.zeros(places, bool)
        self._last_used = np.zeros(places, np.int64)
        self._clock = 0

    def stored(self) -> Bool[np.ndarray, " slots"]:
        return np.asarray(self._place != _NONE)

    def has(self, slot: int) -> bool:
        return self._place.item(slot) != _NONE

    def protect(self, paths: Iterable[Sequence[int]]) -> None:
        """Makes the deepest state of each path the last to be overwritten."""
        for path in paths:
            if len(places := (along := self._place[path])[along != _NONE]):
                self._use(places[-1])

    def advance(self, slot: int | None, shared: bool) -> tuple[int, int]:
        """The places that a row reads and writes to go on from `slot`, or from a root for None.

        A state is advanced where it is, unless it is kept or `shared` with another path.
        """
        source = self.places if slot is None else self._place.item(slot)
        if slot is None or shared or self._kept[source]:
            target = int(self._last_used.argmin())
        else:
            target = source
        self.release(target)
        self._use(target)
        return source, target

    def record(self, place: int, slot: int, keep: bool) -> None:
        """Notes that `place`, which `advance` gave, now holds the state after `slot`."""
        if self.has(slot):
            keep |= self._kept[self._place[slot]]
            self.release(self._place.item(slot))
        self._place[slot], self._slot[place], self._kept[place] = place, slot, keep

    def forget(self, slots: Sequence[int]) -> None:
        places = self._place[slots]
        for place in places[places != _NONE]:
            self.release(place)

    def release(self, place: int) -> None:
        if self._slot[place] != _NONE:
            self._place[self._slot[place]] = _NONE
        self._slot[place], self._kept[place], self._last_used[place] = _NONE, False, 0

    def _use(self, place: int) -> None:
        self._clock += 1
        self._last_used[place] = self._clock
