"""Counts the tool calls that no harness could have carried out, from the record alone."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from whiffletree.proxy.chat import Tool, ToolCall
from whiffletree.proxy.rendering.parser import has_broken_call
from whiffletree.rollout.episode import Episode

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


class CallCounts(msgspec.Struct, frozen=True):
    valid: int = 0
    malformed: int = 0
    """Replies with a call that does not parse."""
    unknown_tool: int = 0
    bad_arguments: int = 0

    @property
    def invalid(self) -> int:
        return self.malformed + self.unknown_tool + self.bad_arguments


def count_calls(episodes: Iterable[Episode]) -> CallCounts:
    counts = collections.Counter[str]()
    for episode in episodes:
        offered: list[Sequence[Tool]] = []
        for call in episode.calls:
            offered.append(call.tools if call.follows is None else offered[call.follows])
            if call.role in ("main", "subagent") and call.messages and offered[-1]:
                counts["malformed"] += has_broken_call(reply := call.messages[-1])
                counts.update(_kind(each, offered[-1]) for each in reply.tool_calls)
    return CallCounts(**counts)


def _kind(call: ToolCall, tools: Sequence[Tool]) -> str:
    tool = next((each for each in tools if each.name == call.name), None)
    if tool is None:
        return "unknown_tool"
    fits = isinstance(call.arguments, dict) and _fits(call.arguments, tool.parameters)
    return "valid" if fits else "bad_arguments"


def _fits(value: Any, schema: Any) -> bool:
    """Checks types, enums and names only, since an untrusted pattern or reference is unsafe."""
    if not isinstance(schema, dict):
        return True
    names = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    allowed = [kind for name in names for kind in _TYPES.get(str(name), ())]
    kind = int if isinstance(value, float) and value.is_integer() else type(value)
    if allowed and kind not in allowed:
        return False
    if isinstance(schema.get("enum"), list) and value not in schema["enum"]:
        return False
    if isinstance(value, list):
        return all(_fits(each, schema.get("items")) for each in value)
    if not isinstance(value, dict) or not isinstance(known := schema.get("properties"), dict):
        return True
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    is_open = schema.get("additionalProperties", False) is not False
    return all(str(name) in value for name in required) and all(
        _fits(each, known[name]) if name in known else is_open for name, each in value.items()
    )
