"""A client of an outside OpenAI-compatible API, which gives text and counts but no ids."""

import asyncio
import contextlib
import json
import os
import re
from collections.abc import AsyncIterator
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from whiffletree.proxy.chat import ChatRequest, Message
from whiffletree.proxy.dialects import openai_chat
from whiffletree.proxy.dialects.base import Json
from whiffletree.proxy.errors import InfrastructureError, InputError, describe
from whiffletree.proxy.limits import MAX_NESTING, MAX_REQUEST_BYTES, mended, parse_json
from whiffletree.proxy.rendering.parser import CALL_START

_PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0)
_LONGEST_PAUSE = 60.0
_TIMEOUTS = (408, 504, 524)
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum (model length|allowed length|number of tokens)"
    r"|(prompt|input) is too long",
    re.IGNORECASE,
)

type _Tokens = Annotated[int, Meta(ge=0, le=2**24)] | None


class EndpointConfig(msgspec.Struct, frozen=True, kw_only=True):
    endpoint: Annotated[
        str, Meta(description="An OpenAI-compatible API that serves --model, as http://HOST/v1.")
    ] = ""
    endpoint_key_variable: Annotated[
        str, Meta(description="The name of the environment variable that holds its key.")
    ] = ""
    endpoint_fields: Annotated[
        str, Meta(description="A JSON object to merge into each request; null drops a field.")
    ] = ""
    endpoint_limit: Annotated[
        Literal["max_completion_tokens", "max_tokens"],
        Meta(description="What it calls the limit on a reply."),
    ] = "max_completion_tokens"
    endpoint_concurrency: Annotated[int, Meta(ge=1, description="Requests to it at once.")] = 16
    endpoint_seconds: Annotated[float, Meta(gt=0, description="Time for one request.")] = 600.0


class Completion(msgspec.Struct, frozen=True):
    message: Message
    truncated: bool
    prompt_tokens: int | None
    sampled_tokens: int | None


class TooLong(Exception):
    """The endpoint's own context is too small for the request."""


class TimedOut(InfrastructureError):
    """The endpoint took the request and gave no reply in time, which the model may have caused."""


class Rejected(InfrastructureError):
    """The endpoint finds fault with the request."""


class _Usage(msgspec.Struct):
    prompt_tokens: _Tokens = None
    completion_tokens: _Tokens = None


class _Choice(msgspec.Struct):
    message: Json
    finish_reason: str | None = None


class _Answer(msgspec.Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: _Usage | None = None


class _Busy(InfrastructureError):
    def __init__(self, cause: str, pause: float = 0.0, status: int | None = None) -> None:
        super().__init__(cause)
        self.pause, self.status = pause, status


class ApiClient:
    def __init__(self, settings: EndpointConfig, model: str) -> None:
        """Checks the settings, and sends nothing yet."""
        if not model:
            raise InputError("--model: name the model to ask for at --endpoint")
        self._settings, self._model = settings, model
        self._url, self._key = _address(settings.endpoint), _key(settings.endpoint_key_variable)
        try:
            self._fields = msgspec.convert(parse_json(settings.endpoint_fields or "{}"), Json)
        except ValueError as error:
            raise InputError(f"--endpoint_fields: expected a JSON object: {error}") from error
        self._slots = asyncio.Semaphore(settings.endpoint_concurrency)
        self._outages, self._has_answered = list[str](), False

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        import aiohttp

        seconds = self._settings.endpoint_seconds
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=seconds / 2),
            connector=aiohttp.TCPConnector(limit=0),
        ) as self._http:
            yield

    async def complete(
        self, request: ChatRequest, max_tokens: int, temperature: float, seed: int
    ) -> Completion:
        """Raises `TooLong`, `TimedOut`, or `InfrastructureError` if the policy is blameless."""
        chat = openai_chat.request_to_json(request)
        body = {
            "model": self._model,
            **{name: chat[name] for name in ("messages", "tools", "stop") if chat[name]},
            "parallel_tool_calls": chat.get("parallel_tool_calls") if request.tools else None,
            self._settings.endpoint_limit: max_tokens,
            "temperature": temperature,
            "seed": seed % 2**31,
        } | self._fields
        data = await self._patiently({k: v for k, v in body.items() if v is not None})
        try:
            answer = msgspec.convert(parse_json(mended(data), MAX_NESTING), _Answer)
            choice, usage = answer.choices[0], answer.usage or _Usage()
            message = openai_chat.message_from_json(choice.message | {"role": "assistant"})
        except Exception as error:  # the dialect has a refusal of its own
            cause = f"not a chat completion ({describe(error)}): {data.decode(errors='replace')}"
            raise InfrastructureError(self._worded(cause)) from None
        if choice.finish_reason in ("error", "abort"):  # some report a fault under status 200
            raise InfrastructureError(self._worded(f"the reply ended in {choice.finish_reason}"))
        counts = usage.prompt_tokens, usage.completion_tokens
        return Completion(_with_broken_calls(message), choice.finish_reason == "length", *counts)

    async def _patiently(self, body: Json) -> bytes:
        known = len(self._outages)
        async with self._slots:  # kept through the pauses, which eases the load
            if len(self._outages) > known:  # or the queue would wait out the retries seat by seat
                raise InfrastructureError(self._outages[-1])
            for pause in _PAUSES:
                try:
                    return await self._post(body)
                except _Busy as busy:
                    await asyncio.sleep(max(pause, busy.pause))
            try:
                return await self._post(body)
            except _Busy as busy:
                if busy.status in _TIMEOUTS:
                    raise TimedOut(str(busy)) from None
                if not (busy.status and self._has_answered):  # else this request may be at fault
                    self._outages.append(str(busy))
                raise

    async def _post(self, body: Json) -> bytes:
        import aiohttp

        data = bytearray()
        try:
            async with self._http.post(self._url, json=body, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > MAX_REQUEST_BYTES:  # the harness could never echo it
                        raise InfrastructureError(self._worded("its reply is too large"))
        except aiohttp.ClientError as error:  # a failure to connect in time is one too
            if self._has_answered:
                raise _Busy(self._worded(describe(error))) from None
            raise InfrastructureError(self._worded(describe(error))) from None
        except TimeoutError:
            cause = f"no reply in {self._settings.endpoint_seconds:g} s"
            raise TimedOut(self._worded(cause)) from None
        if response.status == 200:
            self._has_answered = True
            return bytes(data)
        said = data.decode(errors="replace")
        if response.status == 413 or (response.status in (400, 422) and _TOO_LONG.search(said)):
            raise TooLong
        cause = self._worded(f"HTTP {response.status}: {said}")
        if response.status in (400, 422):
            raise Rejected(cause)
        if response.status in (408, 429) or response.status >= 500:
            wait = response.headers.get("Retry-After", "")
            pause = min(float(wait), _LONGEST_PAUSE) if wait.isdecimal() else 0.0
            raise _Busy(cause, pause, response.status)
        hint = "; see --endpoint_key_variable" * (response.status in (401, 403))
        if response.status == 404 and not self._settings.endpoint.rstrip("/").endswith("/v1"):
            hint = "; does --endpoint lack /v1 at its end?"
        raise InfrastructureError(cause + hint)

    def _worded(self, cause: str) -> str:
        """Servers repeat a wrong key in their errors, and errors are stored."""
        cause = cause.replace(self._key, "[key]") if self._key else cause
        return f"endpoint {self._settings.endpoint}: {' '.join(cause.split()):.300}"


def _address(endpoint: str) -> str:
    try:
        url = urlsplit(endpoint)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError("--endpoint: expected an address such as http://localhost:8000/v1")
    if "@" in url.netloc or url.query or url.fragment:  # flags are stored with the run
        raise InputError("--endpoint: takes no password or query; see --endpoint_key_variable")
    return endpoint.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"


def _key(variable: str) -> str:
    """The messages leave the flag's value out, as it may be the key itself."""
    key = os.environ.get(variable, "").strip()
    if variable and not key:
        raise InputError("--endpoint_key_variable: no variable of that name is set; give its name")
    if not (key.isascii() and key.isprintable()):
        raise InputError("--endpoint_key_variable: the key has a character that no header can hold")
    return key


def _with_broken_calls(reply: Message) -> Message:
    """A call whose arguments do not parse becomes text, as it does when we parse the reply."""
    calls = [replace(c, arguments={}) if c.arguments == "" else c for c in reply.tool_calls]
    broken = [
        f'{CALL_START}{{"name": {json.dumps(each.name)}, "arguments": {each.arguments}'
        for each in calls
        if not isinstance(each.arguments, dict)
    ]
    sound = tuple(each for each in calls if isinstance(each.arguments, dict))
    return Message("assistant", "\n".join([reply.content, *broken]).strip(), reply.reasoning, sound)
