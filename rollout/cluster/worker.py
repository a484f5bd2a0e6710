"""The Ray actor: a proxy and its episodes, in one event loop on one node."""

import asyncio
import contextlib
import importlib.metadata
import logging
import os
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import msgspec

from whiffletree.proxy.errors import InfrastructureError, InputError, describe
from whiffletree.proxy.sampler import Sample, SampleRequest
from whiffletree.proxy.sglang import Follower, View
from whiffletree.rollout.cluster.link import Link, Packet
from whiffletree.rollout.cluster.wire import ModuleSource, UserModules, pack_episode
from whiffletree.rollout.execution.runner import refuse_unrunnable
from whiffletree.rollout.sandboxes import check_sandbox

_HEARTBEAT_SECONDS = 1.0
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0")


class WorkerSetup(msgspec.Struct, frozen=True):
    version: str
    folder: str
    """The driver's working folder."""
    beside_driver: bool
    runner_and_clis: bytes


class _Forwarding(logging.Handler):
    def __init__(self, tell: Callable[[object], None]) -> None:
        super().__init__(logging.WARNING)
        self._tell, self._loop = tell, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._tell, record.getMessage())


class Worker:
    async def open(self, setup: WorkerSetup) -> str | None:
        """Starts the proxy. Returns the reason if this node cannot run episodes."""
        if (version := importlib.metadata.version("whiffletree")) != setup.version:
            return f"it has whiffletree {version}, and this run has {setup.version}"
        with contextlib.suppress(OSError):  # relative paths work where nodes share the folder
            os.chdir(setup.folder)
        self._link, self._stack = Link(self._run, self._hear), contextlib.AsyncExitStack()
        self._beside_driver, self._modules = setup.beside_driver, UserModules()
        self._follower: Follower | None = None
        sys.meta_path.append(self._modules)
        logging.getLogger("whiffletree").addHandler(_Forwarding(self._link.tell))
        runner, clis = pickle.loads(setup.runner_and_clis)
        try:
            refuse_unrunnable([], clis, runner.settings.sandbox)
            await check_sandbox(runner.settings.sandbox)
            self._run_episode = await self._stack.enter_async_context(runner.opened())
        except InputError as error:
            return str(error)
        return None

    async def deliver(self, packets: list[Packet]) -> None:
        self._link.receive(packets)

    async def collect(self) -> list[Packet]:
        return await self._link.outgoing(_HEARTBEAT_SECONDS)

    async def close(self) -> None:
        await self._link.close("the cluster was closed")
        await self._stack.aclose()

    async def sample(self, request: SampleRequest) -> Sample:
        if self._follower and (self._beside_driver or _is_on_the_network(self._follower.view)):
            return await self._follower.sample(request)
        sample: Sample = await self._link.ask(request)
        return sample

    def _hear(self, note: View | dict[str, ModuleSource]) -> None:
        if not isinstance(note, View):
            self._modules.sources |= note
        elif self._follower:
            self._follower.update(note)
        else:
            self._follower = Follower(note)
            self._stack.push_async_exit(self._follower)

    async def _run(self, packed: bytes) -> bytes:
        try:
            job: Any = pickle.loads(packed)
        except (Exception, SystemExit) as error:
            raise InputError(f"cannot load the task or the harness: {describe(error)}") from error
        try:
            return pack_episode(await self._run_episode(job, self))
        except InputError:
            raise
        except Exception as error:
            raise InfrastructureError(describe(error)) from error


def _is_on_the_network(view: View) -> bool:
    """Servers that the run launched listen on the driver's loopback."""
    hosts = [urlsplit(url).hostname or "" for url in view.servers]
    return bool(hosts) and not any(map(_LOOPBACK.fullmatch, hosts))
