"""One end of the connection between the driver and a worker.

Messages travel in batches, since a Ray actor call for each costs several times the CPU.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from whiffletree.proxy.errors import InfrastructureError, InputError

_CANCEL_SECONDS = 5.0

type Packet = tuple[Literal["note", "ask", "cancel", "answer", "error"], int, Any]


class LinkBroken(Exception):
    def __init__(self, cause: str, delivered: bool) -> None:
        super().__init__(cause)
        self.delivered = delivered
        """Whether the other end is known to have received the request."""


class Link:
    """The caller moves each batch from `outgoing` to the other end's `receive`, in order."""

    def __init__(
        self, answer: Callable[[Any], Awaitable[object]], hear: Callable[[Any], None]
    ) -> None:
        self._answer, self._hear = answer, hear
        self._numbers = itertools.count()
        self._outbox: list[Packet] = []
        self._posted = asyncio.Event()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._delivered = -1

    def tell(self, note: object) -> None:
        self._post(("note", -1, note))

    async def ask(self, question: object) -> Any:
        """Cancelling this cancels the work at the other end, and waits a little for it to stop."""
        number = next(self._numbers)
        self._asked[number] = reply = asyncio.get_running_loop().create_future()
        self._post(("ask", number, question))
        try:
            await asyncio.wait([reply])
        except asyncio.CancelledError:
            self._post(("cancel", number, None))
            await asyncio.wait([reply], timeout=_CANCEL_SECONDS)
            raise
        finally:
            del self._asked[number]
        if isinstance(outcome := reply.result(), Exception):
            raise outcome
        return outcome

    async def outgoing(self, seconds: float | None = None) -> list[Packet]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._posted.wait()
        self._posted.clear()
        packets, self._outbox = self._outbox, []
        return packets

    def mark_delivered(self, packets: list[Packet]) -> None:
        asked = (number for kind, number, _ in packets if kind == "ask")
        self._delivered = max(asked, default=self._delivered)

    def receive(self, packets: list[Packet]) -> None:
        for kind, number, body in packets:
            if kind == "note":
                self._hear(body)
            elif kind == "ask":
                self._begin(number, body)
            elif kind == "cancel":
                if task := self._answering.get(number):
                    task.cancel()
            elif (reply := self._asked.get(number)) and not reply.done():
                reply.set_result(body)

    async def close(self, cause: str) -> None:
        for number, reply in self._asked.items():
            if not reply.done():
                reply.set_result(LinkBroken(cause, number <= self._delivered))
        for task in self._answering.values():
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*self._answering.values(), return_exceptions=True)

    def _begin(self, number: int, question: object) -> None:
        async def answer() -> None:
            self._post(("answer", number, await self._answer(question)))

        def end(task: asyncio.Task[None]) -> None:
            del self._answering[number]
            if error := "cancelled" if task.cancelled() else task.exception():
                # Other classes may not pickle, or may bring JAX to the other end.
                kind = InputError if isinstance(error, InputError) else InfrastructureError
                self._post(("error", number, kind(str(error))))

        self._answering[number] = asyncio.create_task(answer())
        self._answering[number].add_done_callback(end)

    def _post(self, packet: Packet) -> None:
        self._outbox.append(packet)
        self._posted.set()
