"""Runs a user's harness on a thread of its own: one that blocks must not stall the proxy."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any, cast

from whiffletree.harness_space.agent import Agent
from whiffletree.harness_space.clis.launcher import Cli
from whiffletree.harness_space.harness import Harness
from whiffletree.harness_space.plain import PlainHarness
from whiffletree.harness_space.sandbox import Sandbox
from whiffletree.proxy.endpoint import Endpoint

_GRACE_SECONDS = 5.0
"""How long a cancelled harness may clean up. Its thread cannot be killed, and is then left."""


async def run_harness(harness: Harness, prompt: str, sandbox: Sandbox, endpoint: Endpoint) -> str:
    """Once this has ended, even by cancellation, the harness cannot reach the sandbox."""
    if type(harness) in (Agent, Cli, PlainHarness):  # Built-in harnesses never block.
        return await harness.run(prompt, sandbox, endpoint)
    lent = _LentSandbox(sandbox)
    thread = _HarnessThread(lambda: harness.run(prompt, cast(Sandbox, lent), endpoint))
    thread.start()
    ended = asyncio.wrap_future(thread.ended)
    try:
        await asyncio.wait([ended])
    except asyncio.CancelledError:
        thread.cancel()
        await asyncio.wait([ended], timeout=_GRACE_SECONDS)
        raise
    finally:
        await lent.take_back()
    if thread.error:
        raise thread.error
    return thread.answer


class _HarnessThread(threading.Thread):
    def __init__(self, start: Callable[[], Awaitable[str] | str]) -> None:
        super().__init__(name="harness", daemon=True)
        self.ended = concurrent.futures.Future[None]()
        self.answer = ""
        self.error: Exception | None = None
        self._begin, self._cancelled = start, concurrent.futures.Future[None]()

    def cancel(self) -> None:
        self._cancelled.set_result(None)

    def run(self) -> None:
        try:
            answer = self._begin()  # a plain `def run` does all of its work here
            self.answer = (
                asyncio.run(self._await(answer)) if inspect.isawaitable(answer) else answer
            )
        except Exception as error:
            self.error = error
        except BaseException as error:  # as from sys.exit(), which must end this episode alone
            self.error = RuntimeError(f"the harness raised {error!r}")
        finally:
            self.ended.set_result(None)

    async def _await(self, answer: Awaitable[str]) -> str:
        task = asyncio.ensure_future(answer)

        def cancel(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # its loop has closed already
                task.get_loop().call_soon_threadsafe(task.cancel)

        self._cancelled.add_done_callback(cancel)
        return await task


class _LentSandbox:
    """A sandbox for other threads. Its work is done on the event loop that owns it."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._loop = sandbox, asyncio.get_running_loop()
        self._working: set[asyncio.Task[Any]] = set()
        self._is_lent = True

    def __getattr__(self, name: str) -> Any:
        if not inspect.iscoroutinefunction(method := getattr(self._sandbox, name)):
            return method

        async def call(*arguments: Any, **options: Any) -> Any:
            work = self._work(lambda: method(*arguments, **options))
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

        return call

    async def take_back(self) -> None:
        self._is_lent = False
        for task in self._working:
            if not task.cancelling():  # A task that was cancelled already is cleaning up.
                task.cancel()
        await asyncio.gather(*self._working, return_exceptions=True)

    async def _work(self, start: Callable[[], Awaitable[Any]]) -> Any:
        if not (self._is_lent and (task := asyncio.current_task())):
            raise asyncio.CancelledError
        self._working.add(task)
        task.add_done_callback(self._working.discard)
        return await start()
