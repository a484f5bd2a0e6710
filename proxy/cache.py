"""The folder for what can be made again: compiled programs, installed CLIs and staged uploads."""

from pathlib import Path

from platformdirs.unix import Unix


def cache_folder() -> Path:
    """Uses the XDG rule on macOS too, since existing caches are under `~/.cache` there as well."""
    return Unix("whiffletree").user_cache_path
