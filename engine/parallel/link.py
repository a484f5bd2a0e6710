"""How the processes of one run meet, pass on the leader's results, and end together.

Messages travel through the coordinator's key-value store. A collective would time out during a
long rollout, and could not be left when a peer has failed.
"""

import contextlib
import itertools
import logging
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import msgspec
from jax._src.distributed import global_state  # JAX has no public name for the store
from jax.experimental import multihost_utils

from whiffletree.engine.config import HostsConfig
from whiffletree.proxy.errors import InfrastructureError, InputError, Stopped, describe
from whiffletree.rollout.execution.event_loop import EventLoopThread

_LOOK_SECONDS = 0.25
_GRACE_SECONDS = 15
"""After a peer has failed, how long a process has to clean up. It may be stuck in a collective."""


def _connect(hosts: HostsConfig) -> None:
    address, count, index = hosts.coordinator, hosts.process_count, hosts.process_index
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    if address == "auto":
        if hosts != HostsConfig(coordinator="auto"):
            raise InputError("--coordinator=auto: finds --process_count and --process_index itself")
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise InputError(f"--coordinator=auto: JAX finds no cluster here: {error}") from error
        return
    found = re.fullmatch(r"(?:\[(.+)\]|([^:/\s]+)):(\d+)", address)
    if not found or not 0 < int(found[3]) < 2**16:
        raise InputError(f"--coordinator={address}: give process 0's HOST:PORT, or `auto`")
    if count < 2:
        raise InputError(f"--coordinator={address}: needs a --process_count of at least 2")
    if index >= count:
        raise InputError(f"--process_index={index}: must be below --process_count={count}")
    if not index:  # JAX would crash without saying why
        family = socket.AF_INET6 if found[1] else socket.AF_INET
        try:
            socket.create_server((found[1] or found[2], int(found[3])), family=family).close()
        except OSError as error:
            raise InputError(f"--coordinator={address}: cannot listen: {error.strerror}") from error
    logging.getLogger(__name__).info("Process %d of %d, meeting at %s", index, count, address)
    jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


class _Ending(msgspec.Struct):
    """An exception, as other processes are told of it."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "_Ending":
        worded = isinstance(error, InputError | InfrastructureError | OSError)
        cause = " ".join(str(error).split()) if worded else describe(error)
        kinds = [each.__name__ for each in (InputError, Stopped) if isinstance(error, each)]
        return cls("".join(kinds), f"process {jax.process_index()}: {cause}")

    def exception(self) -> BaseException:
        kinds = {"InputError": InputError, "Stopped": Stopped}
        return kinds.get(self.kind, InfrastructureError)(self.message)


class _Abandoned(BaseException):
    """A peer has left, so no handler on the way out may start a collective."""


class Link:
    def __init__(self, hosts: HostsConfig) -> None:
        _connect(hosts)
        if jax.default_backend() == "cpu":  # there, a collective loaded from the cache hangs
            jax.config.update("jax_enable_compilation_cache", False)
        self.leads, self.has_peers = not jax.process_index(), jax.process_count() > 1
        self.background: EventLoopThread | None = None
        self._store: Any = global_state.client
        self._numbers, self._leaving = itertools.count(), threading.Event()
        self._signalled = self._deciding = False
        self._failure: _Ending | None = None
        self._raised_on_all: BaseException | None = None

    def decide(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on the leader. The followers get its result as plain lists and dicts."""
        if self._deciding:  # the followers are waiting for the outer decision
            return work()
        topic = f"decision-{next(self._numbers)}"
        if not self.leads:
            return self._follow(topic)
        try:
            self._check_peers()
            self._deciding = True
            result = work()
        except (Stopped, InfrastructureError) as error:
            self._check_peers()
            self._raised_on_all = error
            self._tell(topic, (None, _Ending.of(error)))
            raise
        finally:
            self._deciding = False
        self._tell(topic, (result, None))
        return result

    def wait_for_all(self) -> None:
        if not self._deciding:
            multihost_utils.sync_global_devices("weights")

    def _follow(self, topic: str) -> Any:
        pause = 0.001
        while not (heard := self._heard(topic, tuple[Any, _Ending | None])):
            self._check_peers()
            time.sleep(pause := min(2 * pause, _LOOK_SECONDS))
        [(result, ending)] = heard
        if ending:
            self._raised_on_all = ending.exception()
            raise self._raised_on_all
        return result

    def _check_peers(self) -> None:
        if self._failure:
            raise _Abandoned

    def _tell(self, topic: str, value: object) -> None:
        key = f"whiffletree/{topic}/{jax.process_index()}"
        self._store.key_value_set_bytes(key, msgspec.msgpack.encode(value), allow_overwrite=True)

    def _heard(self, topic: str, kind: Any) -> list[Any]:
        entries = self._store.key_value_dir_get_bytes(f"whiffletree/{topic}")
        return [msgspec.msgpack.decode(value, type=kind) for _, value in entries]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """However one process ends, the others learn why, and all leave the coordinator."""

        def on_sigterm(number: int, frame: object) -> None:
            self._signalled = True

        before = signal.signal(signal.SIGTERM, on_sigterm)
        (watcher := threading.Thread(target=self._watch, name="pod", daemon=True)).start()
        try:
            yield
        except BaseException as error:
            if self._failure and isinstance(error, _Abandoned | Stopped):
                raise self._failure.exception() from None
            if error is not self._raised_on_all:
                self._tell("failure", _Ending.of(error))
            raise
        finally:
            self._leaving.set()
            watcher.join()
            jax.distributed.shutdown()
            signal.signal(signal.SIGTERM, before)

    def _watch(self) -> None:
        while not self._failure:
            if self._leaving.wait(_LOOK_SECONDS):
                return
            if self._signalled or (self.background and self.background.stop_requested):
                self._tell("stop", None)
            self._failure = next(iter(self._heard("failure", _Ending)), None)
            if self.background and self.leads and (self._failure or self._heard("stop", None)):
                self.background.stop_requested = True
        if not self._leaving.wait(_GRACE_SECONDS):
            print("error:", self._failure.message, file=sys.stderr, flush=True)
            try:
                jax.distributed.shutdown()
            finally:
                os._exit(1)
