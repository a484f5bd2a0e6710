"""Reads a folder that may be a stranger's: it follows no link, and runs nothing."""

import os
import tomllib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from whiffletree.proxy.errors import InputError
from whiffletree.proxy.text import decode_text


def files_in(folder: Path) -> Iterator[Path]:
    """Every file but hidden ones and editors' backups. Any link is refused, even a hidden one."""
    for entry in sorted(os.scandir(folder), key=lambda each: each.name):
        path = folder / entry.name
        if entry.is_symlink():
            raise InputError(f"{path}: links are not followed; put a copy in its place")
        if not (entry.is_file() or entry.is_dir()):
            raise InputError(f"{path}: is neither a file nor a folder")
        if entry.name == ".git":
            continue
        found = list(files_in(path)) if entry.is_dir() else [path]
        if not entry.name.startswith((".", "__pycache__")) and not entry.name.endswith("~"):
            yield from found


def from_toml[T](data: bytes, kind: type[T], place: object, version: int | None = None) -> T:
    text = decode_text(data, place)
    try:
        fields = tomllib.loads(text)
        if version and (found := fields.get("format_version", version)) != version:
            raise ValueError(
                f"format version {found} is not one that this whiffletree reads ({version})"
            )
        return msgspec.convert(fields, kind)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: {error}") from None
