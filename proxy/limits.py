"""Bounds on what clients and models send, so that no one request can stall the proxy."""

import gc
import re
from typing import Any

import msgspec

MAX_REQUEST_BYTES = 4 * 2**20
MAX_NESTING = 64
"""The depth of JSON in a request is limited, since templates and encoders recurse into it."""
MAX_VALUE_NESTING = 48
"""The depth of JSON in a tool call, which has to fit inside the request that echoes it."""
MAX_MESSAGES = 8192
MAX_TOOLS = 512
MAX_STOP_STRINGS = 16
MAX_IN_FLIGHT = 32
"""The most requests of one episode at once, counting those whose client has left."""


_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_A_PAIR = re.compile(rf"{_HIGH}(?!{_LOW})|{_LOW}(?<!{_HIGH}{_LOW})")


def mended(data: bytes) -> str:
    """JSON with U+FFFD for each byte that is no UTF-8, and for each half of a surrogate pair.

    Clients that cut a tool's output short send these, and again with each later turn.
    """
    # With escaped backslashes respelt, every `\\u` that is left starts an escape.
    text = data.decode(errors="replace").replace("\\\\", "\\u005c")
    return _HALF_A_PAIR.sub("\ufffd", text)


def parse_json(text: str | bytes, levels: int = MAX_VALUE_NESTING) -> Any:
    """Raises ValueError for what is malformed or too deep, or holds a lone surrogate."""
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error
    except RecursionError:
        pass
    else:
        if not _deeper_than(levels, value):
            return value
    raise ValueError(f"it nests more than {levels} levels deep")


def _deeper_than(levels: int, value: object) -> bool:
    level = [value]
    for _ in range(levels):
        # For parsed JSON, these are the items of its lists and dicts.
        level = gc.get_referents(*level)
        if not level:
            return False
    return True
