"""A client of an outside OpenAI-compatible API, which gives text and counts but no ids."""

import contextlib
import json
import logging
import os
import re
from collections.abc import AsyncIterator
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from whiffletree.proxy.api_transport import (
    NoReply,
    RequestFailed,
    Transport,
    check_address,
    open_session,
    with_retries,
)
from whiffletree.proxy.chat import ChatRequest, Message
from whiffletree.proxy.dialects import openai_chat
from whiffletree.proxy.dialects.base import Json
from whiffletree.proxy.errors import InfrastructureError, InputError, describe
from whiffletree.proxy.limits import MAX_NESTING, mended, parse_json
from whiffletree.proxy.rendering.parser import CALL_START

log = logging.getLogger(__name__)

_PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0)
_TIMEOUTS = (408, 504, 524)
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum (model length|allowed length|number of tokens)"
    r"|(prompt|input) is too long",
    re.IGNORECASE,
)

type _Tokens = Annotated[int, Meta(ge=0, le=2**24)] | None


class EndpointConfig(msgspec.Struct, frozen=True, kw_only=True):
    endpoint: Annotated[
        str,
        Meta(
            description="The address of an OpenAI-compatible API that serves --model, as "
            "http://HOST/v1."
        ),
    ] = ""
    endpoint_key_variable: Annotated[
        str,
        Meta(description="The name of the environment variable that holds the key for --endpoint."),
    ] = ""
    endpoint_fields: Annotated[
        str,
        Meta(
            description="A JSON object to merge into each request to --endpoint; a null removes "
            "that field."
        ),
    ] = ""
    endpoint_limit: Annotated[
        Literal["max_completion_tokens", "max_tokens"],
        Meta(description="The field in which --endpoint takes the limit on a reply's tokens."),
    ] = "max_completion_tokens"
    endpoint_concurrency: Annotated[
        int, Meta(ge=1, description="The number of requests sent to --endpoint at once.")
    ] = 16
    endpoint_seconds: Annotated[
        float, Meta(gt=0, description="The seconds to wait for one reply from --endpoint.")
    ] = 600.0


class Names(NamedTuple):
    """What errors call the API, its address and its key."""

    api: str
    url: str
    key: str


_OF_ENDPOINT = Names("endpoint", "--endpoint", "--endpoint_key_variable")


class Completion(msgspec.Struct, frozen=True):
    message: Message
    truncated: bool
    prompt_tokens: int | None
    sampled_tokens: int | None
    filtered: bool = False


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


class ApiClient:
    def __init__(self, settings: EndpointConfig, model: str, names: Names = _OF_ENDPOINT) -> None:
        """Checks the settings, and sends nothing yet."""
        if not model:
            raise InputError("--model: name the model to ask for at --endpoint")
        self._settings, self._model, self._names = settings, model, names
        check_address(settings.endpoint, names.url, f"see {names.key}")
        key, seconds = _key(settings.endpoint_key_variable, names.key), settings.endpoint_seconds
        self._transport = Transport(settings.endpoint, key, seconds, settings.endpoint_concurrency)
        try:
            self._fields = msgspec.convert(parse_json(settings.endpoint_fields or "{}"), Json)
        except ValueError as error:
            raise InputError(f"--{names.api}_fields: expected a JSON object: {error}") from error
        self._has_answered = self._has_warned = False

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with open_session() as self._http:
            yield

    async def complete(
        self, request: ChatRequest, max_tokens: int | None, temperature: float | None, seed: int
    ) -> Completion:
        """Raises `TooLong`, `TimedOut`, `Rejected` or, for other faults, `InfrastructureError`."""
        chat = openai_chat.request_to_json(request)
        body = {
            "model": self._model,
            **{name: chat[name] for name in ("messages", "tools", "stop") if chat[name]},
            "parallel_tool_calls": chat.get("parallel_tool_calls") if request.tools else None,
            self._settings.endpoint_limit: max_tokens,
            "temperature": temperature,
            "seed": seed % 2**31,
        } | self._fields
        data = await self._send({k: v for k, v in body.items() if v is not None})
        try:
            answer = msgspec.convert(parse_json(mended(data), MAX_NESTING), _Answer)
            choice, usage = answer.choices[0], answer.usage or _Usage()
            message = openai_chat.message_from_json(choice.message | {"role": "assistant"})
        except Exception as error:  # This includes the dialect's `Refusal`.
            cause = f"not a chat completion ({describe(error)}): {data.decode(errors='replace')}"
            raise InfrastructureError(self._worded(cause)) from None
        if choice.finish_reason in ("error", "abort"):  # Some servers fail with status 200.
            raise InfrastructureError(self._worded(f"the reply ended in {choice.finish_reason}"))
        counts = usage.prompt_tokens, usage.completion_tokens
        cut, filtered = (choice.finish_reason == each for each in ("length", "content_filter"))
        return Completion(_with_broken_calls(message), cut, *counts, filtered)

    async def _send(self, body: Json) -> bytes:
        async with self._transport.slot():
            try:
                return await with_retries(lambda: self._send_once(body), _PAUSES)
            except RequestFailed as failed:
                cause = self._worded(str(failed))
                if failed.status in _TIMEOUTS:
                    raise TimedOut(cause) from None
                # If a server that has worked answers with an error, this request may be the cause.
                if not (failed.status and self._has_answered):
                    self._transport.fail_waiting(cause)
                raise InfrastructureError(cause) from None

    async def _send_once(self, body: Json) -> bytes:
        """Lets `RequestFailed` through only where another try may help."""
        try:
            data = await self._transport.post(self._http, body)
        except NoReply as failed:
            raise TimedOut(self._worded(str(failed))) from None
        except RequestFailed as failed:
            # An address that has never answered is more likely wrong than busy.
            if failed.busy and (failed.status or self._has_answered):
                if not self._has_warned:
                    log.warning("%s; trying again", self._worded(str(failed)))
                    self._has_warned = True
                raise
            raise self._error_for(failed.status, str(failed)) from None
        self._has_answered = True
        return data

    def _error_for(self, status: int | None, cause: str) -> Exception:
        if status == 413 or (status in (400, 422) and _TOO_LONG.search(cause)):
            return TooLong()
        if status in (400, 422):
            return Rejected(self._worded(cause))
        hint = f"; see {self._names.key}" * (status in (401, 403))
        if status == 404 and not self._settings.endpoint.rstrip("/").endswith("/v1"):
            hint = f"; does {self._names.url} lack /v1 at its end?"
        return InfrastructureError(self._worded(cause) + hint)

    def _worded(self, cause: str) -> str:
        return (
            f"{self._names.api} {self._settings.endpoint}: {self._transport.redacted(cause):.300}"
        )


def _key(variable: str, flag: str) -> str:
    """Its errors never quote the flag, since a user may have given the key itself by mistake."""
    key = os.environ.get(variable, "").strip()
    if variable and not key:
        raise InputError(f"{flag}: no variable of that name is set; give its name")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{flag}: the key has a character that no header can hold")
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
