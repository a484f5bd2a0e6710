"""A unit's folder: what it is for, and which of its versions is the working harness."""

import dataclasses
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from whiffletree.harness_space.units.material import Material
from whiffletree.harness_space.units.reading import files_in, from_toml
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.text import decode_text

FORMAT_VERSION = 1
MANIFEST, LEDGER, NOTES = "unit.toml", "ledger.json", "notes.md"
TASKS, REGRESSION = "tasks.jsonl", "regression.jsonl"


class Manifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format_version: int
    name: Annotated[str, Meta(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*\Z", max_length=64)]
    """It follows the rules for a skill's name, since a unit can be exported as a skill."""
    description: Annotated[str, Meta(max_length=1024)] = ""
    tasks: str = ""


class _Working(msgspec.Struct):
    version: int = 1


@dataclasses.dataclass(frozen=True)
class Unit:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> Self:
        if not path.is_dir() or path / MANIFEST not in list(files_in(path)):
            raise InputError(f"{path}: not a unit; it has no {MANIFEST}")
        place = path / MANIFEST
        manifest = from_toml(place.read_bytes(), Manifest, place, FORMAT_VERSION)
        # Other sources can be Python that runs on the host, or can name files anywhere.
        if manifest.tasks not in ("", TASKS) and manifest.tasks.partition(":")[0] != "builtin":
            raise InputError(
                f"{place}: tasks must be builtin or {TASKS}, not {manifest.tasks!r}; name any "
                "other source with --tasks"
            )
        return cls(path, manifest)

    def text(self, name: str) -> str:
        """The text of an optional file, which is empty if the unit lacks it."""
        path = self.path / name
        return decode_text(path.read_bytes(), path) if path.is_file() else ""

    def ledger[T](self, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.text(LEDGER) or "{}", type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{self.path / LEDGER}: {error}") from None

    def working_version(self) -> int:
        return self.ledger(_Working).version

    def version_folder(self, number: int) -> Path:
        return self.path / "versions" / str(number)

    def candidate_folder(self, number: int) -> Path:
        return self.path / "candidates" / str(number)

    def version(self, number: int) -> Material:
        return Material.read(self.version_folder(number))
