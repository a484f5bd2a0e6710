"""What a preset says: how a CLI is installed and started, how it runs a command, its side calls."""

import re
import tomllib
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from whiffletree.proxy.errors import InputError
from whiffletree.proxy.roles import Marker
from whiffletree.proxy.text import read_text

FORMAT_VERSION = 1
SHIPPED = ("claude-code", "codex", "opencode", "openclaw", "mini-swe-agent")

type _Variable = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
type _Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*\Z")]


class Variant(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    arguments: str = ""
    """Shell words, added to the command."""
    environment: dict[_Variable, str] = {}
    files: dict[_Name, str] = {}


class Demonstration(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The reply with which a model makes the CLI run `$COMMAND`."""

    tool: str = ""
    arguments: dict[str, Any] = {}
    text: str = ""
    """For a CLI that reads commands from the reply's text."""
    finish: str = ""
    """A command to run with the last message, if text alone does not end the CLI."""
    mcp_prefix: str = ""
    """What the CLI puts before the name of each of the task's tools."""
    refused: str = ""
    """A regular expression for the start of the CLI's answer when it will not carry out a call."""

    def __post_init__(self) -> None:
        if "$COMMAND" not in (str(self.arguments) if self.tool else self.text):
            raise ValueError("give a `tool` with $COMMAND in its `arguments`, or a `text` with it")
        try:
            re.compile(self.refused)
        except re.error as error:
            raise ValueError(f"`refused` is no regular expression: {error}") from error


class Preset(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    id: _Name
    command: str
    version: str = ""
    conda: tuple[str, ...] = ()
    install: str = ""
    memory_mb: Annotated[int, Meta(ge=0)] = 1024
    resident_mb: Annotated[int, Meta(ge=1)] = 1536
    """The memory that it usually holds, which sets how many run at once."""
    processes: Annotated[int, Meta(ge=0)] = 128
    environment: dict[_Variable, str] = {}
    files: dict[_Name, str] = {}
    mcp: str = ""
    """Fills in `$MCP` if the task has tools. Without it, the prompt offers them as a command."""
    full: Variant = Variant()
    small: Variant = Variant()
    demonstration: Demonstration | None = None
    roles: tuple[Marker, ...] = ()
    format_version: int = FORMAT_VERSION


def read_preset(name: str) -> Preset:
    """`name` is one of `SHIPPED`, or the path of a file."""
    shipped = resources.files("whiffletree.harness_space.clis") / f"{name}.toml"
    source = shipped if name in SHIPPED else Path(name).expanduser()
    text = read_text(Path(str(source)))
    try:
        fields = tomllib.loads(text)
        if (found := fields.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"format version {found!r} is not one that this whiffletree reads")
        return msgspec.convert(fields, Preset)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from error
