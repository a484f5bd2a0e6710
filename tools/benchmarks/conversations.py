"""The reference workloads as text: a scripted agent reads Python's standard library."""

import asyncio
import itertools
import random
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from whiffletree.proxy.chat import ChatRequest, Message, Tool, ToolCall
from whiffletree.proxy.dialects.openai_chat import OpenAIChat, request_to_json
from whiffletree.proxy.recorder import Recorder, SamplingConfig
from whiffletree.proxy.rendering.renderer import Renderer
from whiffletree.proxy.sampler import Sample, SampleRequest, Span
from whiffletree.rollout.episode import Episode
from whiffletree.tools.benchmarks import workloads

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""Only its tokenizer is used."""
_TOKENS_A_TOOL = 1024
_ROOMY = SamplingConfig(max_turns=2**16, max_reply_tokens=2**16, max_context=2**24)


class Shape(NamedTuple):
    """Sizes are in tokens, and are met to within a few."""

    preamble: int
    rewrites_history: bool = False
    episodes: int = workloads.ROLLOUTS
    turns: int = workloads.TURNS
    observed: int = workloads.OBSERVED
    sampled: int = workloads.SAMPLED
    seed: int = 0

    @property
    def turn_tokens(self) -> int:
        """By how many a turn lengthens the history."""
        return self.observed + (workloads.REWRITTEN if self.rewrites_history else self.sampled)


SHAPES = {
    name: Shape(each.preamble, each.rewrites_history) for name, each in workloads.WORKLOADS.items()
}


class Turn(NamedTuple):
    body: bytes
    """The body of a request for a chat completion."""
    reply: Message
    sample: Sample


def scripts(renderer: Renderer, shape: Shape) -> list[list[Turn]]:
    """The turns of each episode of one group. Episodes share the preamble and no other text."""
    source, rng = _library_ids(renderer, shape.seed), np.random.default_rng(shape.seed)

    def text(tokens: int) -> str:
        return "Text: " + renderer.text([*itertools.islice(source, max(0, tokens - 2))]).strip()

    def tool(number: int) -> Tool:
        fields = {name: {"type": "string", "description": text(32)} for name in "abcd"}
        schema = {"type": "object", "properties": fields, "required": ["a"]}
        return Tool(f"tool{number}", text(_TOKENS_A_TOOL // 4), schema)

    tools = tuple(map(tool, range(shape.preamble // _TOKENS_A_TOOL or 1)))
    system = Message(
        "system", text(shape.preamble - len(renderer.prompt([Message("system")], tools)))
    )
    around_observation = len(renderer.continuation(renderer.end_of_turn, [Message("tool")]))

    def script() -> Iterator[Turn]:
        history, observed = [system], shape.observed - around_observation
        history.append(Message("user", text(observed)))
        for number in range(shape.turns):
            call = ToolCall("tool0", {"a": f"part{number}.py"}, f"call{number}n0")
            around_reply = len(renderer.reply_ids(Message("assistant", "", tool_calls=(call,)))) + 1
            reply = Message("assistant", text(shape.sampled - around_reply).strip(), "", (call,))
            ids = renderer.reply_ids(reply)
            # Every bit of a float32's fraction is random, so these compress as badly as real ones.
            logprobs = (-rng.lognormal(-3, 2, len(ids))).astype(np.float32).tolist()
            sample = Sample(ids, logprobs, (Span(0, len(ids)),))
            body = msgspec.json.encode(request_to_json(ChatRequest(tuple(history), tools)))
            yield Turn(body, reply, sample)
            if shape.rewrites_history:
                reply = Message("assistant", text(workloads.REWRITTEN - around_reply), "", (call,))
            history += [reply, Message("tool", text(observed), tool_call_id=call.id)]

    return [list(script()) for _ in range(shape.episodes)]


def _library_ids(renderer: Renderer, seed: int) -> Iterator[int]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for path in itertools.cycle(random.Random(seed).sample(paths, len(paths))):
        text = path.read_text("ascii", "ignore")
        yield from renderer.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids


class _Replay:
    def __init__(self, script: Sequence[Turn]) -> None:
        self._turns = iter(script)

    async def sample(self, request: SampleRequest) -> Sample:
        return next(self._turns).sample


def played(renderer: Renderer, group: Sequence[Sequence[Turn]]) -> list[Episode]:
    """What the proxy records when it is handed these requests' bodies."""

    recorders = [Recorder(renderer, _Replay(script), _ROOMY, seed=0) for script in group]

    async def play() -> None:  # some Pythons spend seconds on the `repr` of what `run` returns
        for recorder, script in zip(recorders, group, strict=True):
            for turn in script:
                await recorder.complete(OpenAIChat(turn.body).request)

    asyncio.run(play())
    return [Episode("task", "cli", tuple(r.calls), at % 2.0) for at, r in enumerate(recorders)]
