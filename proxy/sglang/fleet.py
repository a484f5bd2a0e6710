"""A run's SGLang servers: publishes weights to them, and keeps in service those that hold them."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import msgspec

from whiffletree.proxy.errors import InfrastructureError, InputError
from whiffletree.proxy.sampler import Sample, SampleRequest
from whiffletree.proxy.sglang.abilities import Abilities, examine
from whiffletree.proxy.sglang.config import Needs, SGLangConfig, admin_key
from whiffletree.proxy.sglang.experts import Experts
from whiffletree.proxy.sglang.follower import Follower, Holding, View
from whiffletree.proxy.sglang.launching import launch
from whiffletree.proxy.sglang.models import check_servable, model_arguments, read_config
from whiffletree.proxy.sglang.probe import Probe, ProbeResult
from whiffletree.proxy.sglang.sending import Source, send, start_receiver
from whiffletree.proxy.sglang.server import (
    Server,
    ServerArgs,
    ServerFault,
    Unreachable,
    pause_to_retry,
)
from whiffletree.proxy.weights.delta import file_sizes
from whiffletree.proxy.weights.fingerprint import fingerprint

log = logging.getLogger(__name__)

_OURS = "whiffletree-"
_BASE = "-base"
"""Ends the label of weights that are the model's own, under an adapter."""
_VERDICTS_A_SERVER = 64
_LONGEST_BACK_OFF = 256


class Published(msgspec.Struct, frozen=True):
    probe_gap: float
    """The largest `ProbeResult.gap` among the servers that passed."""
    seconds: float
    servers: int
    """How many hold the new version."""
    devices: int
    sent_bytes: int
    """The most that one server was sent, or read from the folder."""
    pause_seconds: float
    """The longest that one server was paused."""


@dataclasses.dataclass
class Placed:
    """Servers that something else keeps running."""

    urls: list[str]
    key: str = dataclasses.field(repr=False)
    moves: asyncio.Queue[tuple[str, str]] = dataclasses.field(default_factory=asyncio.Queue)
    """The old and the new address of each one that is started again."""


class _Publication(msgspec.Struct, frozen=True):
    source: Source
    version: int
    probe: Probe
    adapter: bool


@dataclasses.dataclass
class _Member:
    server: Server
    abilities: Abilities | None = None
    """It is None while the server does not answer."""
    reading: ProbeResult | None = None
    receiver: Server | None = None
    """Where its weights are sent. Without one, it reads them from our folder."""
    sent_bytes: int = 0
    pause_seconds: float = 0
    """Both are of its latest update."""
    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)


@contextlib.asynccontextmanager
async def open_fleet(
    servers: SGLangConfig,
    model_folder: Path,
    needs: Needs,
    log_folder: Path,
    placed: Placed | None = None,
) -> AsyncIterator["Fleet"]:
    if servers.ray_samplers and not placed:
        raise InputError("--ray_samplers: needs the cluster that --ray_address names")
    placed = placed or Placed([], admin_key())
    urls, key = servers.urls() + placed.urls, placed.key
    view = View(
        label_prefix=f"{_OURS}{secrets.token_hex(6)}-",
        experts=Experts.read(model_folder) if needs.routes else None,
        max_context=needs.max_context,
        request_seconds=servers.sglang_request_seconds,
        wait_seconds=servers.sglang_wait_seconds,
    )
    async with contextlib.AsyncExitStack() as stack:
        if servers.gpu_groups():
            check_servable(read_config(model_folder), needs)
            key = key or secrets.token_hex(24)
            model = stack.enter_context(model_arguments(model_folder, needs))
            urls += await stack.enter_async_context(launch(servers, model, needs, log_folder, key))
        follower = await stack.enter_async_context(Follower(view, key))
        fleet = Fleet(follower, urls, model_folder, needs, servers.sglang_seeds)
        yield await stack.enter_async_context(fleet._tended(placed.moves))


class Fleet:
    """A `Sampler`. Every load of weights gets a label of its own, which replies carry back, so a
    token from a failed load, a restarted server or another run is never taken for ours."""

    def __init__(
        self, follower: Follower, urls: list[str], model_folder: Path, needs: Needs, seeds: bool
    ) -> None:
        self._follower, self._needs, self._seeds = follower, needs, seeds
        self._model, self._config = Source(model_folder), read_config(model_folder)
        self._members = [_Member(follower.server(url)) for url in urls]
        self._labels = (f"{follower.view.label_prefix}{number}" for number in itertools.count())
        self._publishing = asyncio.Lock()
        self._current: _Publication | None = None
        self._probes: list[Probe] = []
        """The probes of the first version, which a restarted server may hold, and the last two."""

    async def sample(self, request: SampleRequest) -> Sample:
        return await self._follower.sample(request)

    def view(self) -> View:
        return self._follower.view

    async def views(self) -> AsyncIterator[View]:
        """The view now and after each change, for followers in other processes."""
        seen = -1
        while await self._follower.until(lambda: self.view().revision > seen):  # noqa: B023
            seen = self.view().revision
            yield self.view()

    async def publish(
        self, folder: Path, version: int, probe: Probe, adapter: bool = False
    ) -> Published:
        """Keep `folder` until the next call succeeds: a server that comes back is loaded from it.

        An adapter is a PEFT folder, and applies to the model that the fleet was opened with.
        """
        if not self._needs.publishes:
            raise ValueError("the fleet was opened without `publishes`")
        began = time.monotonic()
        async with self._publishing:
            source = Source(folder, self._current.source if self._current else None)
            weights = _Publication(source, version, probe, adapter)
            while True:
                # A silent server is left to `_watch`, unless that is loading weights into it.
                present = [each for each in self._members if each.abilities or each.lock.locked()]
                present = present or [*self._members]
                outcomes = await asyncio.gather(*(self._offer(each, weights) for each in present))
                if gaps := [each.gap for each in outcomes if isinstance(each, ProbeResult)]:
                    break
                refusal = next((e for e in outcomes if not isinstance(e, Unreachable)), None)
                if refusal or time.monotonic() - began > self.view().wait_seconds:
                    raise InfrastructureError(
                        f"no sampler server took version {version}; {refusal or outcomes[0]}"
                    )
                await pause_to_retry()
            self._current, source.earlier = weights, None  # whose folder may be removed
            self._probes = [*self._probes[:1], *self._probes[1:][-1:], probe]
        took = [m for m, o in zip(present, outcomes, strict=True) if isinstance(o, ProbeResult)]
        return Published(
            probe_gap=max(gaps),
            seconds=time.monotonic() - began,
            servers=len(took),
            devices=sum(each.abilities.devices for each in took if each.abilities),
            sent_bytes=max(each.sent_bytes for each in took),
            pause_seconds=max(each.pause_seconds for each in took),
        )

    @contextlib.asynccontextmanager
    async def _tended(self, moves: asyncio.Queue[tuple[str, str]]) -> AsyncIterator["Fleet"]:
        outcomes = await asyncio.gather(*map(self._examine, self._members), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, ServerFault) and not isinstance(outcome, Unreachable):
                raise InputError(str(outcome)) from outcome
            if isinstance(outcome, BaseException) and not isinstance(outcome, Unreachable):
                raise outcome
        absent = [each for each in outcomes if isinstance(each, Unreachable)]
        if len(absent) == len(outcomes):
            raise InputError(f"--sglang_urls: no server answers; {'; '.join(map(str, absent[:3]))}")
        for fault in absent:
            log.warning("Starting without a sampler server: %s", fault)
        watches = [asyncio.create_task(self._watch(each)) for each in self._members]
        watches.append(asyncio.create_task(self._follow(moves)))
        try:
            yield self
        finally:
            for watch in watches:
                watch.cancel()
            await asyncio.gather(*watches, return_exceptions=True)

    async def _follow(self, moves: asyncio.Queue[tuple[str, str]]) -> None:
        while True:
            old, new = await moves.get()
            member = next(each for each in self._members if each.server.url == old)
            async with member.lock:
                self._take_out(member, Unreachable(old, f"it has moved to {new}"))
                member.server = self._follower.server(new)

    async def _examine(self, member: _Member) -> Abilities:
        found = await examine(member.server, self._needs, self.view().experts)
        if not found.options.whiffletree:
            try:
                check_servable(self._config, self._needs)
            except InputError as error:
                raise ServerFault(member.server.url, str(error)) from error
        if not self._needs.publishes and _holds_trained(found.label or ""):
            raise ServerFault(
                member.server.url,
                "holds weights that a training run gave it, not those of --model; start it again",
            )
        if found.options.whiffletree:
            await self._check_own(member.server.url, found.options)
        member.abilities = found
        if not self._needs.publishes:
            self._serve(member, Holding(0, seeded=self._seeds or found.deterministic))
        return found

    async def _check_own(self, url: str, options: ServerArgs) -> None:
        """A run that sends weights replaces the server's, and any other would trust them."""
        if self._needs.publishes:
            if (dtype := self._needs.dtype) not in ("auto", options.dtype):
                cause = f"computes in {options.dtype}; start it with the run's --dtype={dtype}"
                raise ServerFault(url, cause)
        elif await self._serves_another(options):
            raise ServerFault(url, "serves other weights; start it with the same --model")

    async def _serves_another(self, options: ServerArgs) -> bool:
        """Only our own sampler says which weights it has."""
        if not options.whiffletree:
            return False
        ours = await asyncio.to_thread(fingerprint, self._model.folder)
        return bool(ours) and ours != options.fingerprint

    async def _watch(self, member: _Member) -> None:
        """Notices that a server has gone or restarted, and brings it back into service."""
        back_off = 1
        while True:
            await pause_to_retry(back_off)
            revision = self.view().revision
            try:
                if self._needs.publishes:
                    await self._restore(member)
                elif not member.abilities:
                    await self._examine(member)
                back_off = 1
            except ServerFault as fault:
                # If the fleet has changed meanwhile, this fault may be out of date.
                if not self._publishing.locked() and self.view().revision == revision:
                    self._take_out(member, fault)
                unreachable = isinstance(fault, Unreachable)
                back_off = 1 if unreachable else min(2 * back_off, _LONGEST_BACK_OFF)

    async def _restore(self, member: _Member) -> None:
        server = member.server
        holding = self.view().servers.get(server.url)
        label = await server.label()
        if self._publishing.locked() or self.view().servers.get(server.url) != holding:
            return
        if holding and holding.label != label:
            self._take_out(member, ServerFault(server.url, f"its weights became {label!r}"))
        if self._current and server is member.server and server.url not in self.view().servers:
            if isinstance(outcome := await self._offer(member, self._current), ServerFault):
                raise outcome
            log.warning("%s is back, with version %d", server.url, self._current.version)

    async def _offer(self, member: _Member, weights: _Publication) -> ProbeResult | ServerFault:
        async with member.lock:
            try:
                return await self._install(member, weights)
            except ServerFault as fault:
                self._take_out(member, fault)
                return fault
            except asyncio.CancelledError:
                self._take_out(member, ServerFault(member.server.url, "a load was interrupted"))
                raise

    async def _install(self, member: _Member, weights: _Publication) -> ProbeResult:
        server, before = member.server, self.view().servers.get(member.server.url)
        held = await server.label()
        abilities = member.abilities
        if not (abilities and before and before.label == held):
            abilities, before = await self._examine(member), None
            member.receiver = await _receiver_of(member, abilities)
        member.sent_bytes, member.pause_seconds = 0, 0
        # A retracted request has its routes recomputed, and needs spans to tell its versions.
        mode = "retract" if abilities.spans and not self._needs.routes else "abort"
        adapter, loaded = None, []
        with self._on_trial(_BASE if weights.adapter else "") as label:
            if not weights.adapter:
                await self._load(member, weights.source, label, mode)
            elif before and before.adapter:
                label = held
            elif _holds_trained(held) or await self._serves_another(abilities.options):
                # In bfloat16 the probe would pass an adapter on a near relative of the base.
                await self._load(member, self._model, label, "abort")
            else:
                await server.relabel(label)
            if weights.adapter:
                adapter = next(self._labels)
                loaded = await server.load_adapter(adapter, await _deliver(member, weights.source))
            reading = await self._read(member, weights, label, adapter)
            if not weights.adapter:
                self._judge(label, weights.version)
            seeded = self._seeds or abilities.deterministic
            self._serve(member, Holding(weights.version, label, adapter, seeded))
        if adapter:
            # The previous adapter stays, for followers that have not heard of the new one.
            keep = (adapter, before and before.adapter)
            async with _paused(member, "abort"):  # requests go on with the new adapter
                for name in loaded:
                    if name.startswith(_OURS) and name not in keep:
                        await server.unload_adapter(name)
        return reading

    async def _load(self, member: _Member, source: Source, label: str, mode: str) -> None:
        server, folder = member.server, await _deliver(member, source)
        with self._on_trial() as meanwhile:
            async with _paused(member, mode):
                # A load that fails halfway must not leave a label that is trusted.
                await server.relabel(meanwhile)
                await server.load(folder, label)
                await server.flush()

    async def _read(
        self, member: _Member, weights: _Publication, label: str, adapter: str | None
    ) -> ProbeResult:
        server, probe = member.server, weights.probe
        reply = await server.generate(
            probe.ids,
            {"max_new_tokens": 1, "temperature": 0},
            logprob_start_len=0,
            lora_path=adapter,
        )
        for field in "weight_version", "input_token_logprobs":
            if getattr(reply, field) is None:
                raise ServerFault(server.url, f"/generate gave no {field}")
        scored = (reply.input_token_logprobs or [])[1:]
        logprobs = [each[0] for each in scored if each and isinstance(each[0], int | float)]
        reading = ProbeResult(probe, logprobs)
        if reply.weight_version != label:
            objection: str | None = f"it calls its weights {reply.weight_version!r}"
        elif len(logprobs) != len(probe.logprobs):
            objection = "its log-probs are missing or not finite"
        else:
            objection = reading.objection(self._probes, member.reading)
        if objection:
            raise ServerFault(server.url, f"the update did not take: {objection}")
        member.reading = reading
        return reading

    @contextlib.contextmanager
    def _on_trial(self, suffix: str = "") -> Iterator[str]:
        """A new label, whose tokens are held back, and dropped unless the block confirms it."""
        label = next(self._labels) + suffix
        try:
            yield label
        finally:
            if label not in self.view().verdicts:
                self._judge(label, None)

    def _judge(self, label: str, version: int | None) -> None:
        held = {each.label for each in self.view().servers.values()}
        verdicts = list((self.view().verdicts | {label: version}).items())
        old = len(verdicts) - _VERDICTS_A_SERVER * len(self._members)
        self._change(verdicts={k: v for i, (k, v) in enumerate(verdicts) if i >= old or k in held})

    def _serve(self, member: _Member, holding: Holding) -> None:
        self._change(servers=self.view().servers | {member.server.url: holding})

    def _take_out(self, member: _Member, fault: ServerFault) -> None:
        if isinstance(fault, Unreachable):
            member.abilities = None
        servers = dict(self.view().servers)
        if servers.pop(member.server.url, None) or not isinstance(fault, Unreachable):
            log.warning("A sampler server is out of service: %s", fault)
            self._change(servers=servers, trouble=str(fault))

    def _change(self, **changes: object) -> None:
        view = self.view()
        self._follower.update(msgspec.structs.replace(view, revision=view.revision + 1, **changes))


async def _receiver_of(member: _Member, abilities: Abilities) -> Server | None:
    if abilities.has_loader:
        async with _paused(member, "abort"):
            return await start_receiver(member.server, abilities.options)
    return member.server if abilities.options.whiffletree else None


async def _deliver(member: _Member, source: Source) -> str:
    """Returns the folder from which the server can load. Sampling goes on meanwhile."""
    if member.receiver:
        folder, sent = await send(member.receiver, await source.update())
    else:
        folder, sent = str(source.folder), sum(file_sizes(source.folder).values())
    member.sent_bytes += sent
    return folder


@contextlib.asynccontextmanager
async def _paused(member: _Member, mode: str) -> AsyncIterator[None]:
    server, began = member.server, time.monotonic()
    try:
        await server.pause(mode)
        yield
    except BaseException:
        with contextlib.suppress(ServerFault):
            await server.resume()
        raise
    await server.resume()
    member.pause_seconds += time.monotonic() - began


def _holds_trained(label: str) -> bool:
    return label.startswith(_OURS) and not label.endswith(_BASE)
