"""One episode's side of the proxy: serves its chat requests within budget and records them."""

import asyncio
import bisect
import collections
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, NoReturn

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from whiffletree.proxy.call import Call, StopReason
from whiffletree.proxy.chat import (
    ChatRequest,
    ContextOverflow,
    Message,
    Purpose,
    Refusal,
    Reply,
    Role,
)
from whiffletree.proxy.clock import Clock
from whiffletree.proxy.rendering.renderer import Renderer
from whiffletree.proxy.roles import Marker, purpose_of
from whiffletree.proxy.sampler import Sample, Sampler, SampleRequest, Span, derive_seed
from whiffletree.proxy.splicing import Prompt, Splicer

type Drawn = tuple[Prompt, Sample, Message, StopReason, str | None]
"""A prompt, its sample, the parsed reply, why it stopped, and the stop string if any."""

_REPLY_TOKENS = 1024
_SLOW_BYTES = 2**19
"""Tokenising more than this would hold up the other episodes."""
_GRACE_SECONDS = 5.0
"""The time left to an agent that can no longer call the model, lest it retry for minutes."""


class SamplingConfig(msgspec.Struct, frozen=True, kw_only=True):
    temperature: Annotated[
        float,
        Meta(
            gt=0,
            le=100,
            description="The sampling temperature; the one that a client asks for is ignored.",
        ),
    ] = 1.0
    max_turns: Annotated[
        int,
        Meta(
            ge=1,
            description="The model calls allowed in an episode, counted apart for each role, such "
            "as main or summary.",
        ),
    ] = 32
    max_reply_tokens: Annotated[
        int,
        Meta(
            ge=0,
            description="The most tokens in one reply; 0 means 1,024, or half of --max_context if "
            "that is more and the model may reason.",
        ),
    ] = 0
    max_context: Annotated[
        int, Meta(ge=2, description="The most tokens in one model call, prompt and reply together.")
    ] = 8192
    max_episode_tokens: Annotated[
        int,
        Meta(
            ge=0,
            description="The most tokens sampled in all of an episode's calls; 0 sets no limit.",
        ),
    ] = 0
    episode_seconds: Annotated[
        float,
        Meta(
            gt=0,
            description="The seconds that an agent may work in an episode, not counting its waits "
            "for the model.",
        ),
    ] = 1800.0

    def suited(self, reasons: bool) -> "SamplingConfig":
        """Fills in the default `max_reply_tokens`, which depends on whether the model reasons."""
        usual = max(_REPLY_TOKENS, self.max_context // 2 if reasons else 0)
        return replace(self, max_reply_tokens=self.max_reply_tokens or usual)


class Recorder:
    _source = "the sampler"

    def __init__(
        self,
        renderer: Renderer,
        sampler: Sampler,
        sampling: SamplingConfig,
        seed: int,
        markers: Sequence[Marker] = (),
    ) -> None:
        self.calls: list[Call] = []
        self.failure: str | None = None
        """Set if the sampler broke, whatever the harness made of the error."""
        self.spent: str | None = None
        """The budget that the agent ran out of. It is cleared if the agent shortens its context."""
        self.clock = Clock(sampling.episode_seconds)
        self.stops_at_once = False
        """Whether the agent's time ends as soon as a budget refuses a main call."""
        self.hold: Callable[[], Awaitable[None]] | None = None
        """The proxy awaits this before it takes up each request, off the clock."""
        self._renderer, self._sampler, self._sampling, self._seed = (
            renderer,
            sampler,
            sampling,
            seed,
        )
        self._markers, self._splicer = markers, Splicer(renderer)
        self._started: collections.Counter[Purpose] = collections.Counter()
        self._sampled_tokens = 0
        self._displaced: dict[int, tuple[int, Role]] = {}

    async def count_tokens(self, request: ChatRequest) -> int:
        return len((await self._prompt(request)).ids)

    def mark_undelivered(self, reply: Reply) -> None:
        if (displaced := self._displaced.pop(reply.call, None)) is not None:
            # The client has the other copy of this request, so that one gets its role back.
            self._set_role(*displaced)
        self._set_role(reply.call, "undelivered")

    async def complete(
        self, request: ChatRequest, headers: Mapping[str, str] | None = None
    ) -> Reply:
        request = replace(request, role=purpose_of(request, headers or {}, self._markers))
        prompt = await self._prompt(request)
        prompt, sample, message, reason, stop = await self._draw(prompt)
        index, base = len(self.calls), prompt.base
        numbered = (replace(c, id=f"call{index}n{n}") for n, c in enumerate(message.tool_calls))
        message = replace(message, tool_calls=tuple(numbered))
        call = Call(
            prompt.ids,
            sample.ids,
            sample.logprobs,
            sample.versions,
            request.role,
            reason,
            len(message.tool_calls),
            prompt.fork,
            follows=base.index if base else None,
            messages=(*prompt.new_messages, message),
            tools=() if base else request.tools,
            routes=sample.routes,
        )
        self.calls.append(call)
        if base:  # The earlier reply was used after all, so its role is restored.
            self._set_role(base.index, base.call.role)
        earlier = self._splicer.record(prompt, index, call)
        if earlier is not None and self.calls[earlier].role == call.role:
            self._set_role(earlier, "resent")
            self._displaced[index] = earlier, call.role
        # If the ids of several calls could not be cut apart, the client gets only the first.
        if not request.parallel_calls:
            message = replace(message, tool_calls=message.tool_calls[:1])
        return Reply(message, reason == "length", len(prompt.ids), len(sample.ids), stop, index)

    async def _prompt(self, request: ChatRequest) -> Prompt:
        if len(msgspec.json.encode(request)) > _SLOW_BYTES:
            return await asyncio.to_thread(self._splicer.prompt, request)
        return self._splicer.prompt(request)

    def _set_role(self, index: int, role: Role) -> None:
        self.calls[index] = replace(self.calls[index], role=role)

    async def _draw(self, prompt: Prompt) -> Drawn:
        request, sample = prompt.request, await self._sample(prompt, self._sampler)
        reason: StopReason = (
            "end_of_turn" if sample.ids[-1] in self._renderer.stop_ids else "length"
        )
        text = self._renderer.reply_text(prompt.ids, sample.ids)
        answer = self._renderer.answer(text)
        start = len(text) - len(answer)
        stop = min((s for s in request.stop if s in answer), key=answer.index, default=None)
        if stop:
            text, reason = text[: start + answer.index(stop)], "stop_string"
            stopped = text + stop
            sample = self._until(prompt, sample, lambda said: said.startswith(stopped))

        def read(said: str) -> Message:
            return self._renderer.parse_reply(said, request.tools)

        message = read(text)
        if len(message.tool_calls) > 1 and not request.parallel_calls:
            sample = self._until(prompt, sample, lambda said: bool(read(said).tool_calls))
            message = read(self._renderer.reply_text(prompt.ids, sample.ids))
            reason, stop = "stop_string", None
        return prompt, sample, message, reason, stop

    async def _sample(self, prompt: Prompt, sampler: Sampler) -> Sample:
        limits, purpose, most = self._sampling, prompt.request.role, self._allowance(prompt)
        seed = derive_seed(self._seed, purpose, self._started[purpose])
        self._started[purpose] += 1
        request = SampleRequest(
            prompt.ids, most, limits.temperature, self._renderer.stop_ids, seed, prompt.routed
        )
        try:
            with self.clock.held():
                sample = await sampler.sample(request)
        except ContextOverflow:  # a server may keep back the last few positions
            self.spent = "max_context"
            raise
        except Refusal:
            raise
        except Exception as error:
            self.failure = f"{self._source} failed: {error}"
            self.clock.set(min(self.clock.left, _GRACE_SECONDS))
            raise Refusal(self.failure, "sampler_failed", 500) from error
        self._sampled_tokens += len(sample.ids)
        if purpose == "main" and self.spent == "max_context":
            self.spent = None
        return sample

    def _allowance(self, prompt: Prompt) -> int:
        """The most tokens that the reply may have."""
        limits = self._sampling.suited(self._renderer.reasons)
        room = limits.max_context - len(prompt.ids)
        unspent = limits.max_episode_tokens - self._sampled_tokens
        if self._started[role := prompt.request.role] >= limits.max_turns:
            self._end("max_turns", f"{limits.max_turns} turns", role)
        if limits.max_episode_tokens and unspent < 1:
            self._end("max_episode_tokens", f"{limits.max_episode_tokens} tokens", role)
        if self.clock.left <= 0:
            self._end("episode_seconds", "time", role)
        if room < 1:
            self.spent = "max_context"
            raise ContextOverflow(len(prompt.ids), limits.max_context)
        caps = room, limits.max_reply_tokens, prompt.request.max_tokens or room
        return min(*caps, unspent if limits.max_episode_tokens else room)

    def _end(self, budget: str, what: str, role: Purpose) -> NoReturn:
        self.spent = budget
        grace = 0 if self.stops_at_once and role == "main" else _GRACE_SECONDS
        self.clock.set(min(self.clock.left, grace))
        raise Refusal(f"the episode has used its {what}", "budget_spent")

    def _until(self, prompt: Prompt, sample: Sample, is_whole: Callable[[str], bool]) -> Sample:
        """Cuts the sample after the first token at which `is_whole` accepts its text."""

        def stopped(count: int) -> bool:
            return is_whole(self._renderer.reply_text(prompt.ids, sample.ids[:count]))

        keep = bisect.bisect_left(range(len(sample.ids)), True, lo=1, key=stopped)
        spans, left = [], keep
        for span in sample.versions:
            if left > 0:
                spans.append(Span(span.version, min(span.tokens, left)))
            left -= span.tokens
        routed = len(prompt.ids) - prompt.routed - 1
        routes = sample.routes[: len(sample.routes) * (routed + keep) // (routed + len(sample.ids))]
        return Sample(sample.ids[:keep], sample.logprobs[:keep], tuple(spans), routes)
