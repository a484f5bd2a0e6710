"""Records an episode whose replies come from an outside endpoint, under the usual budgets.

Each token is a placeholder, so that counts, trees and shards work as ever and nothing else does.
"""

import functools
import logging
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from whiffletree.proxy.api_client import ApiClient, Completion, Rejected, TimedOut, TooLong
from whiffletree.proxy.call import StopReason
from whiffletree.proxy.chat import ContextOverflow, Message, Refusal, Tool
from whiffletree.proxy.recorder import Drawn, Recorder, SamplingConfig
from whiffletree.proxy.rendering.renderer import Renderer
from whiffletree.proxy.roles import Marker
from whiffletree.proxy.sampler import RELAYED, Sample, SampleRequest, ScriptedSampler, Span
from whiffletree.proxy.splicing import Prompt

log = logging.getLogger(__name__)

_NO_ID = 0
_BYTES_PER_TOKEN = 4


class EstimatingRenderer(Renderer):
    """Stands in for a tokenizer, to size a request before the endpoint has counted it."""

    def __init__(self) -> None:
        # The model may reason, and a longer limit on its replies costs nothing here.
        self.stop_ids, self.reasons = frozenset(), True

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), thinking: bool | None = None
    ) -> list[int]:
        return [_NO_ID] * _estimate(messages, tools)

    def spliced(
        self, sampled: list[int], messages: Sequence[Message], thinking: bool | None = None
    ) -> list[int]:
        return sampled + self.prompt(messages[1:])


class Relay(Recorder):
    def __init__(
        self,
        client: ApiClient,
        sampling: SamplingConfig,
        seed: int,
        markers: Sequence[Marker] = (),
    ) -> None:
        super().__init__(EstimatingRenderer(), ScriptedSampler(()), sampling, seed, markers)
        self._client = client

    async def _draw(self, prompt: Prompt) -> Drawn:
        exchange = _EndpointSampler(self._client, prompt, self._sampling.max_context)
        sample = await self._sample(prompt, exchange)
        answer = exchange.completion
        counted = replace(prompt, ids=[_NO_ID] * (answer.prompt_tokens or len(prompt.ids)))
        reason: StopReason = "length" if answer.truncated else "end_of_turn"
        return counted, sample, answer.message, reason, None


class _EndpointSampler:
    """The sampler of a single call."""

    completion: Completion

    def __init__(self, client: ApiClient, prompt: Prompt, max_context: int) -> None:
        self._client, self._chat, self._max_context = client, prompt.request, max_context

    async def sample(self, request: SampleRequest) -> Sample:
        most, limit = request.max_tokens, self._max_context
        try:
            answer = await self._client.complete(
                self._chat, most, request.temperature, request.seed
            )
        except TooLong:
            _warn("The endpoint's context is smaller than --max_context, and has ended a call")
            raise ContextOverflow(max(len(request.prompt_ids), limit + 1), limit) from None
        except TimedOut as error:
            # Were the episode dropped, rambling would score better than a wrong answer.
            _warn(f"{error}; such a reply counts as empty and cut short. See --endpoint_seconds")
            answer = Completion(Message("assistant"), True, None, most)
        except Rejected as error:
            if not any(each.role == "assistant" for each in self._chat.messages):
                raise
            # An earlier reply may have caused this, so the episode must still be graded.
            log.warning("%s; the episode is graded as it stands", error)
            raise Refusal(str(error)) from None
        if answer.prompt_tokens and answer.prompt_tokens >= limit:  # the estimate was too low
            raise ContextOverflow(answer.prompt_tokens, limit)
        if answer.sampled_tokens is None:
            _warn("The endpoint does not count tokens, so the counts are estimates")
        elif answer.sampled_tokens > most:
            _warn("The endpoint exceeds the limit on a reply; see --endpoint_limit")
        self.completion, count = answer, answer.sampled_tokens or _estimate([answer.message])
        return Sample([_NO_ID] * count, [0.0] * count, (Span(RELAYED, count),))


def _estimate(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> int:
    texts = [each.content + each.reasoning for each in messages]
    calls = [(call.name, call.arguments) for each in messages for call in each.tool_calls]
    return len(msgspec.json.encode([texts, calls, tools])) // _BYTES_PER_TOKEN


@functools.cache
def _warn(text: str) -> None:
    log.warning(text)
