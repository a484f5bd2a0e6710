"""What a task asks of its container."""

from collections.abc import Mapping
from pathlib import Path

import msgspec


class Container(msgspec.Struct, frozen=True):
    """A field that is None takes its value from `Limits`, or from the image."""

    image: str | Path
    """An image's name, or a folder with a Dockerfile."""
    build_seconds: float = 600.0
    environment: Mapping[str, str] = {}
    user: str | None = None
    network: bool | None = None
    cpus: float | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
