"""Reads the shapes in which data sets hold text, a chat, a context and choices."""

import ast
import datetime
import decimal
import json
import math
import re
import string
from typing import Any, Literal

from whiffletree.proxy.chat import Message
from whiffletree.proxy.errors import InputError

_ROLES: dict[str, Literal["system", "user", "assistant"]] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt"), "assistant"),
}


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):  # A column with a gap turns 12 into 12.0.
        return format(decimal.Decimal(repr(value)).normalize(), "f")
    if isinstance(value, datetime.datetime):  # Arrow takes "2020-01-31" for a time.
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def unpacked(value: Any) -> Any:
    """A list or a record that was saved as text, as JSON or as Python prints it."""
    if isinstance(value, str) and value[:1] in ("[", "{"):
        # NumPy prints a list of strings without commas.
        with_commas = re.sub(r"""(?<=[^\s,:\[])(['"])\s+(['"])""", r"\1, \2", value)
        for parse, text in ((json.loads, value), (ast.literal_eval, with_commas)):
            try:
                return parse(text)
            except (ValueError, SyntaxError, TypeError, RecursionError):
                continue
    return value


def read_chat(value: list[Any]) -> list[Message]:
    """Reads up to the user's last message, since a reply after it would give the answer away."""
    chat = []
    for each in value:
        if not isinstance(each, dict):
            raise InputError("a message needs a role and content")
        role, content = each.get("role", each.get("from")), each.get("content", each.get("value"))
        if isinstance(content, list):
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
                raise InputError("a message holds a part that is not text")
            content = "\n".join(as_text(part.get("text")) for part in content)
        if str(role) not in _ROLES or not isinstance(content, str):
            raise InputError("a message needs the role system, user or assistant, and text")
        chat.append(Message(_ROLES[str(role)], content))
    while chat and chat[-1].role != "user":
        chat.pop()
    return chat


def read_context(value: Any) -> str:
    """Text, passages, or titles with their sentences, as in HotpotQA."""
    if isinstance(value, dict):
        held = [each for each in value.values() if each is not None]
        columns = held and all(isinstance(e, list) and len(e) == len(held[0]) for e in held)
        if not columns:
            return "\n".join(filter(None, map(read_context, held)))
        value = [list(each) for each in zip(*held, strict=True)]
    if not isinstance(value, list):
        return as_text(value)
    passages = [
        "\n".join(" ".join(map(as_text, e)) if isinstance(e, list) else as_text(e) for e in each)
        if isinstance(each, list)
        else read_context(each)
        for each in value
    ]
    return "\n\n".join(filter(None, passages))


def label_choices(choices: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Gives the labels of the choices, and their texts."""
    labels: Any = string.ascii_uppercase
    if isinstance(choices, dict):
        labels, choices = (
            (choices.get("label", labels), choices["text"])
            if "text" in choices
            else (list(choices), list(choices.values()))
        )
    if not isinstance(choices, list) or not 1 < len(choices) <= len(labels):
        raise InputError("the choices must be a list of 2 to 26; to hide them, add ignore=COLUMN")
    if all(isinstance(each, dict) and {"label", "text"} <= set(each) for each in choices):
        labels, choices = [each["label"] for each in choices], [each["text"] for each in choices]
    return tuple(map(as_text, labels[: len(choices)])), tuple(map(as_text, choices))


def list_choices(choices: Any) -> str:
    if not choices or isinstance(choices, str):
        return as_text(choices or "")
    return "\n".join(map("{}. {}".format, *label_choices(choices)))
