"""Time lost to other episodes, which counts against neither the agent nor its verifier."""

import asyncio
import contextlib
import contextvars
from collections.abc import Iterator

from whiffletree.proxy.clock import Clock

_TICK_SECONDS = 1.0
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


async def run_out(clock: Clock) -> None:
    """Returns when the time is up. Time in which the event loop was blocked does not count."""
    now, ended = asyncio.get_running_loop().time, asyncio.create_task(clock.run_out())
    try:
        while clock.left > 0:
            if ended.done():
                ended = asyncio.create_task(clock.run_out())
            due = now() + _TICK_SECONDS
            await asyncio.wait([ended], timeout=_TICK_SECONDS)
            clock.set(clock.left + max(0, now() - due))
    finally:
        ended.cancel()
