"""Sampled text to a reply: `<think>` for reasoning, then text and calls."""

import re
from collections.abc import Sequence

from whiffletree.proxy.chat import Message, Tool, ToolCall
from whiffletree.proxy.rendering.tool_formats import FORMATS, JSON, LLAMA_ATTEMPT, CallFormat

CALL_START = JSON.start
_MAX_BROKEN_CALLS = 16  # Each broken call may cost a scan of the whole reply.
_REASONING = re.compile(r"(?s)\s*+<think>(.*?)(?:</think>\s*+|\Z)")


def read_reply(text: str, tools: Sequence[Tool], written: CallFormat) -> Message:
    """Never fails: a call that does not parse stays in the content, as text."""
    reasoning, text = split_reasoning(text)
    content: list[str] = []
    calls: list[ToolCall] = []
    at = taken = broken = 0
    while tools and broken < _MAX_BROKEN_CALLS and (opened := written.broken.search(text, at)):
        try:
            if not (block := written.block.match(text, opened.start())):
                raise ValueError("the call is not closed")
            calls += written.read(block, tools)
        except ValueError:
            at, broken = opened.end(), broken + 1
        else:
            content.append(text[taken : block.start()])
            at = taken = block.end()
    content.append(text[taken:])
    return Message("assistant", "".join(content).strip(), reasoning.strip(), tuple(calls))


def has_broken_call(reply: Message) -> bool:
    unquoted = reply.content.rpartition("```")[2]
    return any(f.start in reply.content for f in FORMATS) or bool(LLAMA_ATTEMPT.search(unquoted))


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning, and the answer that follows it."""
    found = _REASONING.match(text)
    return (found[1], text[found.end() :]) if found else ("", text)
