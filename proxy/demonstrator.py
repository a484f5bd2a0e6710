"""Records an episode whose replies are given as messages, as if our model had sampled them.

Each reply is rendered with our tokenizer and parsed again, so the harness sees what it would in RL.
"""

import abc
from collections.abc import Sequence

from whiffletree.proxy.chat import ChatRequest, Message
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.proxy.recorder import Recorder, SamplingConfig
from whiffletree.proxy.rendering.renderer import Renderer
from whiffletree.proxy.roles import Marker
from whiffletree.proxy.sampler import Sample, Sampler, SampleRequest, ScriptedSampler
from whiffletree.proxy.splicing import Prompt


class Demonstrator(abc.ABC):
    @abc.abstractmethod
    async def reply(self, request: ChatRequest, seed: int) -> Message: ...


class Script(Demonstrator):
    """Gives fixed replies in order."""

    def __init__(self, replies: Sequence[Message]) -> None:
        self.replies, self.given = replies, 0

    async def reply(self, request: ChatRequest, seed: int) -> Message:
        if self.given == len(self.replies):
            raise InfrastructureError("the script has no reply left")
        self.given += 1
        return self.replies[self.given - 1]


class DemonstrationRecorder(Recorder):
    _source = "the demonstration"

    def __init__(
        self,
        renderer: Renderer,
        demonstrator: Demonstrator,
        sampling: SamplingConfig,
        seed: int,
        markers: Sequence[Marker] = (),
    ) -> None:
        super().__init__(renderer, ScriptedSampler(()), sampling, seed, markers)
        self._demonstrator = demonstrator

    async def _sample(self, prompt: Prompt, sampler: Sampler) -> Sample:
        rendered = _RenderedReply(self._demonstrator, prompt.request, self._renderer)
        return await super()._sample(prompt, rendered)


class _RenderedReply:
    """The sampler of a single call."""

    def __init__(self, demonstrator: Demonstrator, chat: ChatRequest, renderer: Renderer) -> None:
        self._demonstrator, self._chat, self._renderer = demonstrator, chat, renderer

    async def sample(self, request: SampleRequest) -> Sample:
        reply = await self._demonstrator.reply(self._chat, request.seed)
        return await ScriptedSampler([reply], self._renderer.reply_ids).sample(request)
