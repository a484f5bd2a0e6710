"""Reads text however an editor saved it: with a byte-order mark or not, and with any line ends."""

import codecs
from pathlib import Path

from whiffletree.proxy.errors import InputError


def read_text(path: Path) -> str:
    """Raises `InputError`, naming the file, if it cannot be read or is not UTF-8."""
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def decode_text(data: bytes, place: object) -> str:
    """`place` names the file in the error."""
    data = without_bom(data)
    try:
        return data.decode().replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{place}:{line}: not UTF-8; save the file as UTF-8") from None


def without_bom(data: bytes) -> bytes:
    """For bytes that need not be whole UTF-8, such as a script or a log that was cut short."""
    return data.removeprefix(codecs.BOM_UTF8)
