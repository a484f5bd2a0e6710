"""Samples from the servers in service, accepting only tokens from weights that were confirmed."""

import asyncio
import contextlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any, Self

import msgspec

from whiffletree.proxy.chat import ContextOverflow
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.proxy.sampler import Sample, SampleRequest, Span
from whiffletree.proxy.sglang.config import admin_key
from whiffletree.proxy.sglang.experts import Experts, UnusableRoutes
from whiffletree.proxy.sglang.routing import Router
from whiffletree.proxy.sglang.server import (
    Generated,
    LabelSpan,
    Server,
    ServerFault,
    Unreachable,
    new_request_id,
    open_http,
    pause_to_retry,
)

log = logging.getLogger(__name__)

UNUSABLE_CONTEXT = 8
"""SGLang leaves up to this many positions at the end of its context unused."""
_SPARE_TRIES = 3
_MOST_EMPTY_REPLIES = 50


class Holding(msgspec.Struct, frozen=True):
    """What a server in service was last confirmed to hold."""

    version: int
    label: str | None = None
    """The server's name for its weights; None in a run that never changes or checks them."""
    adapter: str | None = None
    seeded: bool = False


class View(msgspec.Struct, frozen=True, kw_only=True):
    """All that another process needs in order to sample. It holds no key."""

    revision: int = 0
    servers: dict[str, Holding] = {}
    verdicts: dict[str, int | None] = {}
    """For each recent label, its version, or None if its tokens must not be used."""
    label_prefix: str
    """A label that starts so and has no verdict is still being checked."""
    trouble: str = "no weights have been published"
    """Why a server was last taken out."""
    experts: Experts | None
    max_context: int
    request_seconds: float
    wait_seconds: float


class _PartialSample(msgspec.Struct):
    """The usable part of one server's reply. A sample is one or more of these."""

    ids: list[int] = []
    logprobs: list[float] = []
    versions: list[int] = []
    routes: bytes = b""
    final: bool = False
    """Whether the reply has ended, even if the request allows more tokens."""


class Follower:
    """A `Sampler`. Use it with `async with`, and `update` it with each new view of the fleet."""

    def __init__(self, view: View, key: str | None = None) -> None:
        self.view = view
        self._http = open_http(admin_key() if key is None else key)
        self._router = Router()
        self._flights: defaultdict[str, set[asyncio.Timeout]] = defaultdict(set)
        self._aside: dict[str, ServerFault] = {}
        self._changed = asyncio.Event()
        self._recoveries: set[asyncio.Task[None]] = set()
        self._aborts: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        for task in self._recoveries:
            task.cancel()
        await asyncio.gather(*self._recoveries, *self._aborts, return_exceptions=True)
        await self._http.close()

    def update(self, view: View) -> None:
        """Views may arrive twice or out of order."""
        if view.revision <= self.view.revision:
            return
        for url in self.view.servers.keys() - view.servers.keys():
            for flight in self._flights[url]:
                if not flight.expired():
                    flight.reschedule(0)
        self.view = view
        self._wake()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    def server(self, url: str) -> Server:
        return Server(url, self._http, self.view.request_seconds)

    async def sample(self, request: SampleRequest) -> Sample:
        whole, faults, empty = _PartialSample(), 0, 0
        while len(whole.ids) < request.max_tokens and not whole.final:
            url = await self._choose(request.prompt_ids)
            try:
                piece = await self._continue(url, request, whole.ids)
            except ServerFault as fault:
                self._set_aside(url, fault)
                faults += 1
                # The request itself may be what breaks the servers.
                if faults >= len(self._flights) + _SPARE_TRIES:
                    raise InfrastructureError(f"{faults} tries failed; {fault}") from fault
                continue
            empty = 0 if piece.ids else empty + 1
            if empty >= _MOST_EMPTY_REPLIES:
                raise InfrastructureError(f"{url}: aborted a request {empty} times in a row")
            whole.ids += piece.ids
            whole.logprobs += piece.logprobs
            whole.versions += piece.versions
            whole.routes += piece.routes
            whole.final = piece.final
        if not whole.ids:
            raise ContextOverflow(len(request.prompt_ids), self.view.max_context - UNUSABLE_CONTEXT)
        runs = itertools.groupby(whole.versions)
        spans = tuple(Span(version, len(list(tokens))) for version, tokens in runs)
        return Sample(whole.ids, whole.logprobs, spans, whole.routes)

    def _loads(self) -> dict[str, int]:
        return {url: len(self._flights[url]) for url in self.view.servers if url not in self._aside}

    async def _choose(self, prompt_ids: list[int]) -> str:
        if not await self.until(self._loads, self.view.wait_seconds):
            cause = next(iter(self._aside.values()), self.view.trouble)
            raise InfrastructureError(
                f"no sampler server has been usable for {self.view.wait_seconds:g} s; {cause}"
            )
        return self._router.choose(prompt_ids, self._loads())

    async def _continue(
        self, url: str, request: SampleRequest, sampled: list[int]
    ) -> _PartialSample:
        holding, experts = self.view.servers[url], self.view.experts
        context = request.prompt_ids + sampled if sampled else request.prompt_ids
        budget = request.max_tokens - len(sampled)
        at_edge = len(context) > self.view.max_context - UNUSABLE_CONTEXT
        routes_from = len(context) - 1 if sampled else request.routes_from
        sampling = {
            "temperature": request.temperature,
            "max_new_tokens": budget,
            "stop_token_ids": sorted(request.stop_ids),
        } | ({"sampling_seed": request.seed} if holding.seeded else {})
        fields = {"return_routed_experts": True, "routed_experts_start_len": routes_from}
        try:
            reply = await self._generate(url, holding, context, sampling, fields if experts else {})
        except ServerFault as fault:
            if fault.status == 400 and at_edge and "length" in fault.cause:
                return _PartialSample(final=True)
            raise

        tokens, finish = reply.output_token_logprobs or [], reply.finish_reason
        ending = finish.type if finish else "stop"
        if not tokens:
            if ending == "abort":
                await pause_to_retry(0.1)
            elif not (at_edge and ending == "length"):
                what = "output_token_logprobs" if reply.output_token_logprobs is None else "token"
                raise ServerFault(url, f"/generate gave no {what} after a prompt of {len(context)}")
            return _PartialSample(final=ending != "abort")
        stops = (count for count, each in enumerate(tokens, 1) if each.id in request.stop_ids)
        wanted = min(next(stops, len(tokens)), budget)
        versions = (await self._versions(url, holding, reply))[:wanted]
        kept = tokens[: len(versions)]
        piece = _PartialSample(
            [each.id for each in kept], [each.logprob for each in kept], versions
        )
        if len(kept) == wanted:
            # A server also stops at end tokens of its own, which the request may not name.
            its_own = finish is not None and finish.matched == kept[-1].id
            piece.final = kept[-1].id in request.stop_ids or (ending == "stop" and not its_own)
        if experts:
            routed = len(context) + len(tokens) - 1 - routes_from
            try:
                piece.routes = experts.routes(reply.routed_experts, routed)
            except UnusableRoutes as error:
                if ending == "abort":
                    return _PartialSample()
                raise ServerFault(url, str(error)) from error
            # After a change of weights, the server recomputes the routes of the earlier tokens.
            if len(kept) < len(tokens) or len(reply.weight_versions or ()) > 1:
                return _PartialSample()
        return piece

    async def _generate(
        self,
        url: str,
        holding: Holding,
        ids: list[int],
        sampling: dict[str, Any],
        fields: dict[str, Any],
    ) -> Generated:
        request_id = new_request_id()
        if holding.adapter:
            fields = fields | {"lora_path": holding.adapter}
        flight = asyncio.timeout(None)
        try:
            async with flight:
                self._flights[url].add(flight)
                return await self.server(url).generate(ids, sampling, rid=request_id, **fields)
        except (asyncio.CancelledError, TimeoutError, Unreachable) as error:
            _start(self._aborts, self._abort(url, request_id))
            if isinstance(error, TimeoutError):
                raise ServerFault(url, f"taken out of service ({self.view.trouble})") from None
            raise
        finally:
            self._flights[url].discard(flight)

    async def _abort(self, url: str, request_id: str) -> None:
        # Where this is refused, the closed connection ends the request a few seconds later.
        with contextlib.suppress(ServerFault):
            await self.server(url).abort(request_id)

    async def _versions(self, url: str, holding: Holding, reply: Generated) -> list[int]:
        """The version of each token, up to the first that came from unconfirmed weights."""
        count = len(reply.output_token_logprobs or ())
        if holding.label is None:
            return [holding.version] * count
        if not reply.weight_versions and reply.weight_version is None:
            raise ServerFault(url, "/generate gave no weight_version")
        # A server that gives no spans has its requests aborted before its weights change.
        spans = reply.weight_versions or [LabelSpan(reply.weight_version or "", 0, count)]
        versions: list[int] = []
        for span in spans:
            version = await self._verdict(span.version, holding)
            if version is None or span.start != len(versions):
                break
            versions += [version] * (span.end - span.start)
        if not versions:
            raise ServerFault(url, f"it holds unconfirmed weights ({spans[0].version!r})")
        return versions[:count]

    async def _verdict(self, label: str, holding: Holding) -> int | None:
        if holding.adapter:
            return holding.version if label == holding.label else None
        if label.startswith(self.view.label_prefix):
            await self.until(lambda: label in self.view.verdicts, self.view.request_seconds)
        return self.view.verdicts.get(label)

    def _set_aside(self, url: str, fault: ServerFault) -> None:
        if url not in self._aside:
            log.warning("Moving off a sampler server: %s", fault)
            _start(self._recoveries, self._take_back(url))
        self._aside[url] = fault

    async def _take_back(self, url: str) -> None:
        """Uses a server again once it is in service and passes a trial request."""
        trial = SampleRequest([1, 2], 1, 1.0, frozenset(), seed=0)
        while True:
            await self.until(lambda: url in self.view.servers)
            try:
                await self._continue(url, trial, [])
                break
            except ServerFault as fault:
                self._aside[url] = fault
            await pause_to_retry()
        del self._aside[url]
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _start(tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
