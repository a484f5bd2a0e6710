"""Several processes as one run. All compute together; process 0 leads, and does all else.

Every process runs the same code. A function that samples, writes or logs takes one of the three
decorators here, so that it runs on the leader while the followers wait. It must start no
collective. If it raises `Stopped` or `InfrastructureError`, so do all, and they can still save
together. In a single process the decorators do nothing, and this module imports no JAX.
"""

import contextlib
import functools
import logging
import typing
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import msgspec

from whiffletree.engine.config import HostsConfig, TrainConfig
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.execution.event_loop import EventLoopThread
from whiffletree.rollout.shards import Shard, read_outline
from whiffletree.rollout.store.run_folder import flattened

if TYPE_CHECKING:
    from whiffletree.engine.parallel.link import Link

_link: "Link | None" = None
_leads = True


def leads() -> bool:
    return _leads


def has_peers() -> bool:
    return bool(_link and _link.has_peers)


def on_leader[**P, T](work: Callable[P, T]) -> Callable[P, T]:
    """Every process gets the result, which must be of a type that msgspec can encode."""

    @functools.wraps(work)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        run = functools.partial(work, *args, **kwargs)
        result: T = _link.decide(run) if _link else run()
        return result if _leads else msgspec.convert(result, typing.get_type_hints(work)["return"])

    return call


def kept_by_leader[**P, T](work: Callable[P, T]) -> Callable[P, T]:
    """The followers get None, which they may only pass on to functions that run on the leader."""

    @functools.wraps(work)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        kept = None

        @on_leader
        def keep() -> None:
            nonlocal kept
            kept = work(*args, **kwargs)

        keep()
        return kept

    return call


def opened_by_leader[**P, T](
    work: Callable[P, AbstractContextManager[T]],
) -> Callable[P, AbstractContextManager[T]]:
    """As `kept_by_leader`, for a context manager. Nobody waits for the leader to leave it."""

    @functools.wraps(work)
    @contextlib.contextmanager
    def call(*args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        with contextlib.ExitStack() as stack:
            yield kept_by_leader(lambda: stack.enter_context(work(*args, **kwargs)))()

    return call


def hand_over(make: Callable[[], tuple[Shard, dict[str, Any]]]) -> tuple[Shard, dict[str, Any]]:
    """The leader makes a stored shard and its metrics. Each follower gets the shard's outline,
    and later reads only the tokens of its own packs."""
    made = kept_by_leader(make)()

    @on_leader
    def location() -> str:
        return made[0].location

    where = location()
    return made if _leads else (read_outline(where), {})


def wait_for_all() -> None:
    if _link:
        _link.wait_for_all()


def is_raised_on_all(error: BaseException | None) -> bool:
    """Bad input may have been met by one process alone."""
    return not (isinstance(error, InputError) and has_peers())


def relay_stops(background: EventLoopThread) -> Callable[[], None]:
    """Makes SIGTERM or a failure on any host interrupt what the leader waits for. Returns a
    function that raises on every process if one of them has been asked to stop."""
    if _link:
        _link.background = background
    return on_leader(background.check_stop)


@contextlib.contextmanager
def joined(settings: TrainConfig) -> Iterator[TrainConfig]:
    """Meets the other processes, if there are any. Yields the settings without `hosts`, which
    differ between processes and are not stored."""
    global _link, _leads
    if settings.hosts == HostsConfig():
        yield settings
        return
    from whiffletree.engine.parallel.link import Link

    _link = Link(settings.hosts)
    _leads, settings = _link.leads, msgspec.structs.replace(settings, hosts=HostsConfig())
    try:
        with _link.watching():
            if not _leads:
                logging.getLogger("whiffletree").setLevel(logging.ERROR)
            own = flattened(settings)
            for name, value in _link.decide(lambda: own).items():
                if own.get(name) != value:
                    raise InputError(f"--{name}={own.get(name)}: process 0 was given {value}")
            yield settings
    finally:
        _link = None
