"""The one chat type that every API dialect is translated to."""

from typing import Any, Literal

import msgspec

type Purpose = Literal["main", "title", "summary", "subagent"]
"""Why a harness made a call."""
type Role = Literal["main", "title", "summary", "subagent", "undelivered", "resent"]
"""A call's purpose, or a mark that its client left first or sent the same request again."""

ROLE_HEADER = "X-Whiffletree-Role"


class ToolCall(msgspec.Struct, frozen=True):
    name: str
    arguments: Any
    """Parsed JSON; or the text as sent, if a client echoes arguments that do not parse."""
    id: str = ""


class Message(msgspec.Struct, frozen=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}


class ChatRequest(msgspec.Struct, frozen=True):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    role: Purpose = "main"
    parallel_calls: bool = True
    thinking: bool | None = None
    """The template's `enable_thinking`, if the client sets it."""


class Reply(msgspec.Struct, frozen=True):
    message: Message
    truncated: bool
    prompt_tokens: int
    sampled_tokens: int
    stop_string: str | None = None
    call: int = 0
    """The index of this reply's call in the episode."""


class Refusal(Exception):
    """A request that the proxy will not serve. Each dialect gives it its own error shape."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class ContextOverflow(Refusal):
    """Clients compact their history on this, if it is worded as their own API words it."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, your messages "
            f"resulted in {tokens} tokens.",
            "context_length_exceeded",
        )
        self.tokens, self.limit = tokens, limit
