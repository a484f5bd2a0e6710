"""OpenAI Responses, as a pure translation to and from our chat type. Nothing is stored."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from whiffletree.proxy.chat import ContextOverflow, Message, Refusal, Reply, Tool, ToolCall
from whiffletree.proxy.dialects import base
from whiffletree.proxy.dialects.base import UNCONSTRAINED, Count, Json, Listed, text_of
from whiffletree.proxy.dialects.openai_chat import OpenAIChat

_TEXT = ("input_text", "output_text")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_REFUSED = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt", "context_management")),
    **dict.fromkeys(("moderation", "image", "chat_template_kwargs", "logit_bias", "stop")),
    **dict.fromkeys(("background", "top_logprobs"), False),
}
_FREEFORM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Tool(msgspec.Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None
    tools: "list[_Tool]" = []


class _Text(msgspec.Struct):
    format: Json | None = None


class _Body(msgspec.Struct):
    input: str | Listed[Json] = []
    model: str = "policy"
    instructions: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    max_output_tokens: Count | None = None
    stream: bool | None = None
    text: _Text | None = None
    truncation: str | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Json | None = None
    include: list[str] | None = None


class _Offer(msgspec.Struct):
    """A tool as the model sees it, and as the client knows it."""

    tool: Tool
    address: Json
    freeform: bool


class OpenAIResponses:
    def __init__(self, data: bytes) -> None:
        body = base.decode(data, _Body, "Responses", _REFUSED)
        if "message.output_text.logprobs" in (body.include or ()):
            raise Refusal("`include` cannot have logprobs")
        if body.tool_choice not in (None, "auto", "none"):
            raise Refusal(f"`tool_choice` must be auto or none: {UNCONSTRAINED}")
        if body.text and body.text.format and body.text.format.get("type") != "text":
            raise Refusal(f"`text.format` must be text: {UNCONSTRAINED}")
        if body.truncation not in (None, "disabled"):
            raise Refusal("`truncation` must be disabled")
        offers = [] if body.tool_choice == "none" else [*_offers(body.tools or [])]
        self._offers = {offer.tool.name: offer for offer in offers}
        if len(self._offers) < len(offers):
            raise Refusal("two of the `tools` have the same name")
        messages = [Message("system", body.instructions)] if body.instructions else []
        if isinstance(body.input, str):
            messages.append(Message("user", body.input))
        else:
            messages += _to_messages(body.input)
        tools = [offer.tool for offer in offers]
        self.request = base.chat_request(
            messages,
            tools,
            body.max_output_tokens,
            parallel_calls=body.parallel_tool_calls,
            thinking=False if (body.reasoning or {}).get("effort") == "none" else None,
        )
        self.streamed = bool(body.stream)
        self._id, self._events = secrets.token_hex(12), 0
        self._begun: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": self.request.parallel_calls,
            "tool_choice": body.tool_choice or "auto",
            "tools": [],
        }

    def answer(self, reply: Reply) -> Json:
        output = [
            {"id": f"item_{self._id}n{index}", "status": "completed", **item}
            for index, item in enumerate(self._items(reply.message))
        ]
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        }
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        ending = cut if reply.truncated else {"status": "completed"}
        return self._begun | {"output": output, "usage": usage, **ending}

    def keep_alive(self) -> bytes:
        # Codex does not count a comment as a sign of life.
        return self._opening() + self._event("in_progress", response=self._begun)

    def stream(self, reply: Reply) -> bytes:
        whole, events = self.answer(reply), [self._opening()]
        for index, item in enumerate(whole["output"]):
            empty, steps = _as_deltas(item)
            begun = item | empty | {"status": "in_progress"}
            events.append(self._event("output_item.added", output_index=index, item=begun))
            for kind, fields in steps:
                events.append(self._event(kind, output_index=index, item_id=item["id"], **fields))
            events.append(self._event("output_item.done", output_index=index, item=item))
        return b"".join(events) + self._event(whole["status"], response=whole)

    def stream_error(self, refusal: Refusal) -> bytes:
        # Codex retries after any code that it does not know.
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        code = refusal.code if isinstance(refusal, ContextOverflow) else code
        failed = {"status": "failed", "error": {"code": code, "message": str(refusal)}}
        return self._opening() + self._event("failed", response=self._begun | failed)

    @staticmethod
    def error(refusal: Refusal) -> tuple[Json, int]:
        return OpenAIChat.error(refusal)

    def _opening(self) -> bytes:
        return b"" if self._events else self._event("created", response=self._begun)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._events += 1
        return base.event(f"response.{kind}", sequence_number=self._events - 1, **fields)

    def _items(self, message: Message) -> Iterator[Json]:
        if message.reasoning:
            part: Json = {"type": "reasoning_text", "text": message.reasoning}
            yield {"type": "reasoning", "summary": [], "content": [part]}
        if message.content or not (message.reasoning or message.tool_calls):
            part = {"type": "output_text", "text": message.content, "annotations": []}
            yield {"type": "message", "role": "assistant", "content": [part]}
        for call in message.tool_calls:
            offer = self._offers.get(call.name)
            named = {"call_id": call.id, **(offer.address if offer else {"name": call.name})}
            match call.arguments:
                case {"input": str(text), **rest} if offer and offer.freeform and not rest:
                    yield {"type": "custom_tool_call", **named, "input": text}
                # A freeform call with wrong arguments goes here too, so its echo is intact.
                case _:
                    text = base.arguments_as_text(call)
                    yield {"type": "function_call", **named, "arguments": text}


def _offers(sent: list[_Tool], namespace: _Tool | None = None) -> Iterator[_Offer]:
    for tool in sent:
        if tool.type == "namespace" and tool.name and not namespace:
            yield from _offers(tool.tools, tool)
            continue
        if tool.type not in ("function", "custom") or not tool.name:
            raise base.unsupported("a tool", {"type": tool.type})
        address = {"name": tool.name} | ({"namespace": namespace.name} if namespace else {})
        about = [namespace.description if namespace and tool is sent[0] else "", tool.description]
        if grammar := (tool.format or {}).get("definition"):
            about.append(f"The input follows this grammar:\n{grammar}")
        freeform = tool.type == "custom"
        parameters = _FREEFORM if freeform else tool.parameters or {}
        shown = Tool(_full_name(address), "\n".join(filter(None, about)), parameters)
        yield _Offer(shown, address, freeform)


def _full_name(address: Json) -> str:
    return ".".join(str(address[key]) for key in ("namespace", "name") if address.get(key))


def _to_messages(items: list[Json]) -> Iterator[Message]:
    results = (item.get("type") in _RESULTS for item in items)
    messages = map(_to_message, items, itertools.accumulate(results, max))
    for role, run in itertools.groupby(messages, lambda piece: piece.role):
        pieces = [*run]
        yield from [base.merged(pieces)] if role == "assistant" else pieces


def _to_message(sent: Json, after_result: bool) -> Message:
    item = {"type": "message" if "role" in sent else "item_reference"} | sent
    match item:
        case {"type": "message", "role": "system" | "developer", "content": content}:
            return Message("system", text_of(content, _TEXT))
        case {"type": "message", "role": "user" | "assistant" as role, "content": content}:
            return Message(role, text_of(content, _TEXT, after_result and role == "user"))
        case {"type": "reasoning"}:
            parts = item.get("content") or item.get("summary")
            if not parts and item.get("encrypted_content"):
                raise Refusal("`encrypted_content` is not supported: it was not made here")
            reasoning = text_of(parts, ("reasoning_text", "summary_text", "text"))
            return Message("assistant", reasoning=reasoning)
        case {"type": "function_call", "call_id": str(), "name": str(), "arguments": str(text)}:
            return _calling(item, base.arguments_from_text(text))
        case {"type": "custom_tool_call", "call_id": str(), "name": str(), "input": str(text)}:
            return _calling(item, {"input": text})
        case {"type": kind, "call_id": str(call)} if kind in _RESULTS:
            output = text_of(item.get("output"), _TEXT, from_tool=True)
            return Message("tool", output, tool_call_id=call)
    raise base.unsupported("an input item", item)


def _calling(item: Json, arguments: object) -> Message:
    call = ToolCall(_full_name(item), arguments, item["call_id"])
    return Message("assistant", tool_calls=(call,))


def _as_deltas(item: Json) -> tuple[Json, list[tuple[str, Json]]]:
    """The field that an item starts without, and the events that fill it."""
    if "content" not in item:
        field = "arguments" if "arguments" in item else "input"
        kind, text = f"{item['type']}_{field}", item[field]
        done = {field: text, "name": item["name"]}
        return {field: ""}, [(f"{kind}.delta", {"delta": text}), (f"{kind}.done", done)]
    [part] = item["content"]
    kind, text, first = part["type"], part["text"], {"content_index": 0}
    return {"content": []}, [
        ("content_part.added", {**first, "part": part | {"text": ""}}),
        (f"{kind}.delta", {**first, "delta": text, "logprobs": []}),
        (f"{kind}.done", {**first, "text": text, "logprobs": []}),
        ("content_part.done", {**first, "part": part}),
    ]
