"""Sampled text to a reply: reasoning, then text and calls."""

import re
from collections.abc import Sequence

from whiffletree.proxy.chat import Message, Tool, ToolCall
from whiffletree.proxy.rendering.tool_formats import (
    FORMATS,
    HARMONY,
    HARMONY_END,
    JSON,
    LLAMA_ATTEMPT,
    CallFormat,
)

CALL_START = JSON.start
_MAX_BROKEN_CALLS = 16  # Each broken call may cost a scan of the whole reply.
_CHANNEL_TEXT = re.compile(
    r"(?s)<\|channel\|>(analysis|commentary|final)(?:(?<=final) ?<\|constrain\|>\w++)?"
    rf"<\|message\|>(.*?){HARMONY_END}"
)


def read_reply(text: str, tools: Sequence[Tool], written: CallFormat) -> Message:
    """Never fails: a call that does not parse stays in the content, as text."""
    if written is HARMONY:
        return _read_channels(text, tools)
    reasoning, text = split_reasoning(text, written)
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


def _read_channels(text: str, tools: Sequence[Tool]) -> Message:
    """A Harmony reply is a run of messages. From one that does not parse, the rest is text."""
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[ToolCall] = []
    at = 0
    while True:
        if found := _CHANNEL_TEXT.match(text, at):
            (reasoning if found[1] == "analysis" else content).append(found[2])
        elif tools and (found := HARMONY.block.match(text, at)):
            try:
                calls += HARMONY.read(found, tools)
            except ValueError:
                break
        else:
            break
        at = found.end()
    said = "\n".join([*content, text[at:]]).strip()
    return Message("assistant", said, "\n".join(reasoning).strip(), tuple(calls))


def has_broken_call(reply: Message) -> bool:
    unquoted = reply.content.rpartition("```")[2]
    return any(f.start in reply.content for f in FORMATS) or bool(LLAMA_ATTEMPT.search(unquoted))


def split_reasoning(text: str, written: CallFormat) -> tuple[str, str]:
    """The reasoning, and the answer that follows it."""
    found = written.reasoning.match(text)
    return (found[1] or "", text[found.end() :]) if found else ("", text)
