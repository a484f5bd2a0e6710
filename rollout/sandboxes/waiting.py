"""Time lost to other episodes, which counts against neither the agent nor its verifier."""

import contextlib
import contextvars
from collections.abc import Iterator

from whiffletree.proxy.clock import Clock

_clock: contextvars.ContextVar[Clock | None] = contextvars.ContextVar("clock", default=None)


@contextlib.contextmanager
def timed_by(clock: Clock) -> Iterator[None]:
    """Names the clock of the work inside, and of the asyncio tasks that it starts."""
    token = _clock.set(clock)
    try:
        yield
    finally:
        _clock.reset(token)


def off_the_clock() -> contextlib.AbstractContextManager[None]:
    clock = _clock.get()
    return clock.held() if clock else contextlib.nullcontext()


def give_back(seconds: float) -> None:
    if clock := _clock.get():
        clock.set(clock.left + seconds)
