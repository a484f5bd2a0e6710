"""OpenAI chat completions, as a pure translation to and from our chat type."""

import secrets
import time
from typing import Any, Literal

import msgspec

from whiffletree.proxy.chat import ChatRequest, Message, Refusal, Reply, Tool, ToolCall
from whiffletree.proxy.dialects import base
from whiffletree.proxy.dialects.base import UNCONSTRAINED, Count, Json, Listed, Stops

_DONE = b"data: [DONE]\n\n"
_REFUSED: Json = {
    **dict.fromkeys(("functions", "function_call", "audio", "web_search_options", "moderation")),
    **dict.fromkeys(("logprobs", "top_logprobs"), False),
    "logit_bias": {},
    "modalities": ["text"],
    # The rest are vLLM's and SGLang's.
    **dict.fromkeys(("chat_template", "documents", "truncate_prompt_tokens", "lora_path")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
    **dict.fromkeys(("structured_outputs", "structural_tag", "json_schema", "regex", "ebnf")),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "stop_token_ids", "stop_regex")),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "prompt_logprobs")),
    **dict.fromkeys(("continue_final_message", "echo", "add_special_tokens"), False),
    **dict.fromkeys(("ignore_eos", "min_tokens", "use_beam_search"), False),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "return_token_ids"), False),
    **dict.fromkeys(("add_generation_prompt", "separate_reasoning", "include_reasoning"), True),
    "best_of": 1,
}


class _Function(msgspec.Struct):
    name: str
    arguments: str | Json = "{}"


class _Call(msgspec.Struct):
    function: _Function
    id: str = ""


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: Json | None = None
    prefix: bool | None = None


class _TemplateOptions(msgspec.Struct, forbid_unknown_fields=True):
    enable_thinking: bool | None = None


class _Schema(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(msgspec.Struct):
    type: str
    function: _Schema | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Body(msgspec.Struct):
    """Sampling fields such as `temperature` and `top_p` are absent: the proxy sets them."""

    messages: Listed[_Message]
    model: str = "policy"
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    response_format: Json | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | Stops | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Any = None
    chat_template_kwargs: _TemplateOptions | None = None


class OpenAIChat:
    def __init__(self, data: bytes) -> None:
        body = base.decode(data, _Body, "chat completion", _REFUSED)
        if any(each.function_call or each.prefix for each in body.messages):
            raise Refusal("a message's `function_call` and `prefix` are not supported")
        if body.n not in (None, 1):
            raise Refusal("`n` must be 1")
        if body.tool_choice not in (None, "auto", "none"):
            raise Refusal(f"`tool_choice` must be auto or none: {UNCONSTRAINED}")
        if body.response_format and body.response_format.get("type") != "text":
            raise Refusal(f"`response_format` must be text: {UNCONSTRAINED}")
        roles = [each.role for each in body.messages]
        first_result = [*roles, "tool"].index("tool")
        thinking = (body.chat_template_kwargs or _TemplateOptions()).enable_thinking
        self.request = base.chat_request(
            [_to_message(each, at >= first_result) for at, each in enumerate(body.messages)],
            [] if body.tool_choice == "none" else [*map(_to_tool, body.tools or ())],
            body.max_completion_tokens or body.max_tokens,
            [body.stop] if isinstance(body.stop, str) else body.stop or (),
            parallel_calls=body.parallel_tool_calls,
            thinking=False if body.reasoning_effort == "none" else thinking,
        )
        self.streamed = bool(body.stream)
        self._with_usage = body.stream_options and body.stream_options.include_usage
        identifier = f"chatcmpl-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "created": int(time.time()), "model": body.model}

    def answer(self, reply: Reply) -> Json:
        message = message_to_json(reply.message)
        choices = [{"index": 0, "message": message, "finish_reason": _why(reply)}]
        return {**self._head, "object": "chat.completion", "choices": choices, **_usage(reply)}

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def stream(self, reply: Reply) -> bytes:
        delta = message_to_json(reply.message)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": _why(reply)}]},
        ]
        if self._with_usage:
            chunks.append({"choices": [], **_usage(reply)})
        head = {**self._head, "object": "chat.completion.chunk"}
        return b"".join(_data(head | chunk) for chunk in chunks) + _DONE

    def stream_error(self, refusal: Refusal) -> bytes:
        return _data(self.error(refusal)[0]) + _DONE

    @staticmethod
    def error(refusal: Refusal) -> tuple[Json, int]:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        fields = {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}
        return {"error": fields}, refusal.status


def _to_tool(sent: _Tool) -> Tool:
    if sent.type != "function" or not sent.function:
        raise base.unsupported("a tool", {"type": sent.type})
    return Tool(sent.function.name, sent.function.description or "", sent.function.parameters or {})


def _to_message(sent: _Message, after_result: bool = False) -> Message:
    return Message(
        "system" if sent.role == "developer" else sent.role,
        base.text_of(sent.content, from_tool=after_result and sent.role != "assistant"),
        sent.reasoning_content or sent.reasoning or "",
        tuple(map(_to_call, sent.tool_calls or ())),
        sent.tool_call_id or "",
    )


def _to_call(sent: _Call) -> ToolCall:
    arguments = sent.function.arguments
    parsed = base.arguments_from_text(arguments) if isinstance(arguments, str) else arguments
    return ToolCall(sent.function.name, parsed, sent.id)


def message_from_json(fields: Json) -> Message:
    return _to_message(msgspec.convert(fields, _Message))


def message_to_json(message: Message) -> Json:
    content = message.content or (None if message.tool_calls else "")
    fields: Json = {"role": message.role, "content": content}
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        fields["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": base.arguments_as_text(call)},
            }
            for call in message.tool_calls
        ]
    return fields


def request_to_json(request: ChatRequest) -> Json:
    tools = [{"type": "function", "function": msgspec.to_builtins(each)} for each in request.tools]
    messages = [message_to_json(message) for message in request.messages]
    limits = {"max_tokens": request.max_tokens, "stop": request.stop}
    options: Json = {} if request.parallel_calls else {"parallel_tool_calls": False}
    if request.thinking is not None:
        options["chat_template_kwargs"] = {"enable_thinking": request.thinking}
    return {"model": "policy", "messages": messages, "tools": tools, **limits, **options}


def _data(payload: Json) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


def _why(reply: Reply) -> str:
    return "length" if reply.truncated else "tool_calls" if reply.message.tool_calls else "stop"


def _usage(reply: Reply) -> Json:
    counts = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.sampled_tokens}
    return {"usage": {**counts, "total_tokens": sum(counts.values())}}
