"""Calls to the Docker engine, off the event loop, and the removal of containers left behind."""

import asyncio
import concurrent.futures
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import docker
import docker.errors
import docker.utils
import urllib3
from docker.context import ContextAPI
from docker.context.config import get_current_context_name

from whiffletree.proxy.errors import InfrastructureError

ENGINE_ERRORS = (docker.errors.DockerException, OSError, urllib3.exceptions.HTTPError)
ENGINE_SECONDS = 120
LABEL = "whiffletree.sandbox"
_LABELS_VERSION = "1"


def failure(cause: str) -> InfrastructureError:
    return InfrastructureError(f"sandbox docker: {cause}")


def explain(error: BaseException) -> str:
    return " ".join(str(getattr(error, "explanation", None) or error).split())[:300]


def in_thread[T](work: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Uses a new thread, since a pool would cap the commands and delay an exit during a build."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def off_loop[T](work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(in_thread(work))


async def to_the_end(work: Callable[[], None]) -> None:
    """Like `off_loop`, but a cancellation takes effect only once the work is done."""
    future, cancelled = in_thread(work), None
    while not future.done():
        try:
            await asyncio.wrap_future(future)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    future.result()


def _context_name() -> str:
    return os.environ.get("DOCKER_CONTEXT") or get_current_context_name() or "default"


def _address() -> dict[str, Any]:
    if os.environ.get("DOCKER_HOST") or (name := _context_name()) == "default":
        return dict(docker.utils.kwargs_from_env())
    # Here the SDK's own `from_env` would turn to the system's engine.
    if not (context := ContextAPI.get_context(name)):
        raise docker.errors.ContextNotFound(name)
    return {"base_url": context.Host, "tls": context.TLSConfig or False}


def _place() -> str:
    if host := os.environ.get("DOCKER_HOST"):
        return host
    return "the default socket" if _context_name() == "default" else f"context {_context_name()}"


class Engine:
    """The Docker engine that DOCKER_HOST names, or else that of the current context."""

    def __init__(self) -> None:
        self._address = _address()
        self._version = "auto"
        with self.client() as api:
            self._version = api.api_version
            self.cpus: int = api.info()["NCPU"]
        self.remove_abandoned()

    def client(self) -> docker.APIClient:
        """Makes a new client, since a shared one closes connections that other threads hold."""
        return docker.APIClient(version=self._version, timeout=ENGINE_SECONDS, **self._address)

    def remove_abandoned(self) -> None:
        with self.client() as api:
            for found in api.containers(all=True, filters={"label": f"{LABEL}={_LABELS_VERSION}"}):
                if _is_abandoned(found["Labels"]):
                    with suppress(docker.errors.APIError):  # Another start may be removing it.
                        api.remove_container(found["Id"], v=True, force=True)


_connecting = threading.Lock()


@functools.cache
def _engine_at(place: str) -> Engine:
    return Engine()


def _reach[T](work: Callable[[], T]) -> T:
    try:
        with _connecting:
            return work()
    except ENGINE_ERRORS as error:
        advice = "start Docker and get access to it, or set DOCKER_HOST"
        raise failure(f"no engine answers at {_place()}; {advice} ({explain(error)})") from error


async def connect() -> Engine:
    return await off_loop(lambda: _reach(lambda: _engine_at(_place())))


async def check_engine() -> None:
    await off_loop(lambda: _reach(Engine))


def owner_labels(expires: float) -> dict[str, str]:
    return {
        LABEL: _LABELS_VERSION,
        f"{LABEL}.host": _host(),
        f"{LABEL}.pid": str(os.getpid()),
        f"{LABEL}.expires": str(int(expires) + 1),
    }


def _host() -> str:
    """Names the host and its PID namespace, since two containers may share a host name."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _is_abandoned(labels: Mapping[str, str]) -> bool:
    try:
        if int(labels[f"{LABEL}.expires"]) < time.time():
            return True
        if labels[f"{LABEL}.host"] == _host():
            os.kill(int(labels[f"{LABEL}.pid"]), 0)
    except ProcessLookupError:
        return True
    except (KeyError, ValueError, PermissionError):  # Not ours, or another user's live run.
        pass
    return False
