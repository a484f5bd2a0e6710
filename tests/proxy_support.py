"""A served episode, and a client's side of each dialect, for the proxy's tests."""

import asyncio
import contextlib
import functools
import ssl
import types

import aiohttp
import anthropic
import openai
from support import Speaker

from whiffletree.proxy.recorder import Recorder, SamplingConfig
from whiffletree.proxy.server import Proxy

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object"}


def in_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


class Stalled(Speaker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.entered, self.left = asyncio.Semaphore(0), asyncio.Semaphore(0)
        self.released = asyncio.Event()

    async def sample(self, request):
        self.entered.release()
        try:
            await self.released.wait()
        finally:
            self.left.release()
        return await super().sample(request)


@functools.cache
def _tls():
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused; loading certificates takes long


@contextlib.asynccontextmanager
async def served(renderer, sampler, **sampling):
    proxy, recorder = Proxy(), Recorder(renderer, sampler, SamplingConfig(**sampling), 0)
    async with proxy.listening():
        endpoint = proxy.open(recorder)
        url, key = endpoint.base_url, endpoint.api_key
        options = {"api_key": key, "max_retries": 0}
        async with (
            openai.AsyncOpenAI(
                base_url=f"{url}/v1",
                http_client=openai.DefaultAsyncHttpxClient(verify=_tls()),
                **options,
            ) as gpt,
            anthropic.AsyncAnthropic(
                base_url=url,
                http_client=anthropic.DefaultAsyncHttpxClient(verify=_tls()),
                **options,
            ) as claude,
            aiohttp.ClientSession(f"{url}/v1/", headers={"x-api-key": key}) as http,
        ):
            yield types.SimpleNamespace(
                proxy=proxy,
                recorder=recorder,
                endpoint=endpoint,
                openai=gpt,
                anthropic=claude,
                http=http,
            )


class Chat:
    path = "chat/completions"
    hello = {"messages": HELLO}  # noqa: RUF012

    async def ask(self, episode, history, streamed=False, opened=lambda: None):
        """The history with the reply and its results, and the reply's usage."""
        tools = [{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}]
        asked = {"model": "m", "messages": history, "tools": tools, "temperature": 0}
        api = episode.openai.chat.completions
        if streamed:
            async with api.stream(**asked, stream_options={"include_usage": True}) as stream:
                opened()
                answer = await stream.get_final_completion()
        else:
            answer = await api.create(**asked)
        message = answer.choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "ok"}]}
            for call in message.tool_calls or ()
        ]
        usage = answer.usage.prompt_tokens, answer.usage.completion_tokens
        return [*history, message, *results], usage


class Responses:
    path = "responses"
    hello = {"input": HELLO}  # noqa: RUF012

    async def ask(self, episode, history, streamed=False, opened=lambda: None):
        tools = [{"type": "function", "name": "run", "parameters": SCHEMA}]
        asked = {"model": "m", "input": history, "tools": tools, "temperature": 0}
        if streamed:
            async with episode.openai.responses.stream(**asked) as stream:
                opened()
                answer = await stream.get_final_response()
        else:
            answer = await episode.openai.responses.create(**asked)
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": "ok"}
            for item in answer.output
            if item.type == "function_call"
        ]
        usage = answer.usage.input_tokens, answer.usage.output_tokens
        return [*history, *answer.output, *results], usage


class Messages:
    path = "messages"
    hello = {"messages": HELLO, "max_tokens": 999}  # noqa: RUF012

    async def ask(self, episode, history, streamed=False, opened=lambda: None):
        tools = [{"name": "run", "input_schema": SCHEMA}]
        asked = {"model": "m", "messages": history, "tools": tools, "max_tokens": 999}
        if streamed:
            async with episode.anthropic.messages.stream(**asked) as stream:
                opened()
                answer = await stream.get_final_message()
        else:
            answer = await episode.anthropic.messages.create(**asked)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": "ok"}
            for block in answer.content
            if block.type == "tool_use"
        ]
        added = (
            {"role": "assistant", "content": answer.content},
            {"role": "user", "content": results},
        )
        return [*history, *added], (answer.usage.input_tokens, answer.usage.output_tokens)


CLIENTS = (Chat(), Responses(), Messages())


def random_text(rng):
    pieces = [
        "a",
        "é",
        "😀",
        " ",
        "\n",
        "\r",
        '"',
        "'",
        "\\",
        "1+1",
        "{",
        "]",
        ",",
        ")",
        "<",
        "\u2028",
    ]
    return "".join(rng.choices(pieces, k=rng.randrange(6)))


def random_value(rng, depth=3):
    match rng.randrange(6 if depth else 4):
        case 0 | 1:
            return random_text(rng)
        case 2:
            return rng.choice([None, True, False])
        case 3:
            return rng.choice([0, -7, 2**70, 0.5, -1e-30])
        case 4:
            return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {random_text(rng): random_value(rng, depth - 1) for _ in range(rng.randrange(3))}
