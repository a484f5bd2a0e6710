"""One version of a unit's harness, held in memory: its base, and the files added to it."""

import dataclasses
import functools
import hashlib
import re
import shlex
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Self

import msgspec
import yaml

from whiffletree.harness_space.clis.preset import SHIPPED
from whiffletree.harness_space.sandbox import FileError, Sandbox
from whiffletree.harness_space.units.reading import files_in, from_toml
from whiffletree.proxy.errors import InputError, suggest
from whiffletree.proxy.text import decode_text

HOME = "/tmp/harness"
"""Where the files go in the sandbox. It is outside the workspace, so they are not graded."""
BASE_FILE, INSTRUCTIONS = "harness.toml", "instructions.md"
MAX_FILES, MAX_BYTES = 1000, 2**24
_FOLDERS = ("examples", "skills", "files", "tools", "validators", "setup")
_INTERPRETERS = {".sh": "bash", ".py": "python3"}
_SETUP_SECONDS = 300.0


class _Base(msgspec.Struct, forbid_unknown_fields=True):
    base: str


class _Skill(msgspec.Struct):
    name: str
    description: str


class Script(msgspec.Struct, frozen=True):
    name: str
    command: str
    description: str

    def listed(self) -> str:
        """Leaves out a description that only repeats the script's name."""
        return f"`{self.command}`" + f": {self.description}" * (self.description != self.name)


@dataclasses.dataclass(frozen=True)
class Material:
    base: str
    files: Mapping[str, bytes]

    @classmethod
    def of(cls, base: str, files: Mapping[str, bytes], place: str = "") -> Self:
        """Checks the files, and gives text the same bytes however an editor saved it."""
        # Any other base would let a stranger's unit run code on the host.
        if base not in SHIPPED and not re.fullmatch(r"[0-9]{1,32}", base):
            raise InputError(
                f"{place}{BASE_FILE}: the base is an id such as 00000 or one of "
                f"{', '.join(SHIPPED)}, not {base!r}"
            )
        _refuse_oversize(len(files), sum(map(len, files.values())), place)
        clean = {name: _cleaned(name, files[name], place) for name in sorted(files)}
        folders = {str(parent) for name in clean for parent in PurePosixPath(name).parents}
        if clashes := folders.intersection(clean):
            raise InputError(f"{place}{min(clashes)}: is both a file and a folder")
        material = cls(base, clean)
        tools = [each.name for each in material.scripts("tools")]
        if len(set(tools)) < len(tools):
            raise InputError(f"{place}tools: two scripts have the same name")
        return material

    @classmethod
    def read(cls, folder: Path, base: str = "") -> Self:
        """If `base` is given, it replaces the one that the folder names."""
        if not folder.is_dir():
            raise InputError(f"{folder}: there is no such folder")
        paths = list(files_in(folder))
        _refuse_oversize(len(paths), sum(each.stat().st_size for each in paths), f"{folder}/")
        files = {each.relative_to(folder).as_posix(): each.read_bytes() for each in paths}
        stated = files.pop(BASE_FILE, b"")
        base = base or from_toml(stated, _Base, folder / BASE_FILE).base
        return cls.of(base, files, f"{folder}/")

    def write(self, folder: Path) -> None:
        for name, data in {BASE_FILE: f'base = "{self.base}"\n'.encode(), **self.files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode((self.base, self.files))).hexdigest()

    def under(self, folder: str) -> list[str]:
        return [name for name in self.files if name.startswith(f"{folder}/")]

    def scripts(self, folder: str, home: str = HOME) -> list[Script]:
        """The folder's scripts, sorted by name. A script's first comment describes it."""
        scripts = []
        for path in map(PurePosixPath, self.under(folder)):
            command = f"{_INTERPRETERS[path.suffix]} {shlex.quote(f'{home}/{path}')}"
            comment = re.search(r"^#(?!!) *(\S.*)", self.files[str(path)].decode(), re.MULTILINE)
            scripts.append(Script(path.stem, command, comment[1] if comment else path.stem))
        return scripts

    def briefing(self, *, with_tools: bool, home: str = HOME) -> str:
        """What the model is told. Skills and files are only named, to be read when needed."""
        texts = [self.files.get(name, b"") for name in (INSTRUCTIONS, *self.under("examples"))]
        lines = [text.decode().strip() for text in texts]
        for name in filter(_is_skill, self.files):
            skill = _skill(self.files[name].decode(), name)
            lines.append(f"Skill {skill.name}, in {home}/{name}: {skill.description.strip()}")
        if files := self.under("files"):
            names = ", ".join(name.removeprefix("files/") for name in files[:20])
            lines.append(f"Reference files, in {home}/files: {names}" + ", ..." * (len(files) > 20))
        if with_tools:
            lines += [each.listed() for each in self.scripts("tools", home)]
        return "\n".join(filter(None, lines))

    async def set_up(self, sandbox: Sandbox) -> None:
        """Runs once in a sandbox, since by a later step the agent may have edited the scripts."""
        placed = [name for folder in _FOLDERS[1:] for name in self.under(folder)]
        if not placed or not (await sandbox.run(f"test -e {HOME}")).exit_code:
            return
        try:
            for name in placed:
                await sandbox.write(f"{HOME}/{name}", self.files[name])
        except FileError as error:
            raise SetupFailed(f"the harness's files could not be placed: {error}") from error
        for script in self.scripts("setup"):
            outcome = await sandbox.run(script.command, seconds=_SETUP_SECONDS)
            if outcome.exit_code:
                said = " ".join((outcome.stdout + outcome.stderr)[-300:].split())
                raise SetupFailed(f"setup/{script.name} exited with {outcome.exit_code}: {said}")

    async def objection(self, sandbox: Sandbox) -> str | None:
        """Runs the validators, and returns the complaint of the first that fails."""
        for script in self.scripts("validators"):
            if (outcome := await sandbox.run(script.command)).exit_code:
                said = (outcome.stdout + outcome.stderr).strip()[-2000:]
                return f"The check {script.name} failed: {said or script.description}"
        return None


class SetupFailed(Exception):
    """Before the first model call this fails the episode. Later, the work so far is graded."""


def _refuse_oversize(count: int, size: int, place: str) -> None:
    if count > MAX_FILES or size > MAX_BYTES:
        limit = f"{MAX_FILES} files and {MAX_BYTES >> 20} MiB"
        raise InputError(f"{place or 'the harness'}: holds more than the limit of {limit}")


def _cleaned(name: str, data: bytes, place: str) -> bytes:
    top, *rest = parts = name.split("/")
    # A name that `files_in` skips is refused, since that file would not be read back.
    plain = r"(?!\.|__pycache__)[^\\\x00-\x1f\ud800-\udfff]*[^\\\x00-\x1f\ud800-\udfff~]"
    if len(parts) > 16 or not all(re.fullmatch(plain, e) and len(e.encode()) < 256 for e in parts):
        raise InputError(f"{place}{name!r}: not a plain path inside the harness")
    if name != INSTRUCTIONS and not (rest and top in _FOLDERS):
        hint = suggest(top, [INSTRUCTIONS, *(f"{each}/" for each in _FOLDERS)])
        raise InputError(f"{place}{name}: not part of a harness{hint}")
    if top in _FOLDERS[3:] and not re.fullmatch(r"\w+/[\w-]{1,64}\.(sh|py)", name, re.ASCII):
        raise InputError(f"{place}{name}: name it NAME.sh or NAME.py, in a-z, 0-9, _ and -")
    if top in ("files", "skills") and not name.endswith((".md", *_INTERPRETERS)):
        return data
    text = decode_text(data, place + name)
    if _is_skill(name):
        _skill(text, place + name)
    return text.encode()


def _is_skill(name: str) -> bool:
    return bool(re.fullmatch(r"skills/[^/]+/SKILL\.md", name))


def _skill(text: str, place: str) -> _Skill:
    front = re.match(r"\s*--- *\n(.*?)\n--- *(\n|\Z)", text, re.DOTALL)
    try:
        return msgspec.convert(yaml.load(front[1] if front else "", yaml.BaseLoader), _Skill)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise InputError(
            f"{place}: must begin with YAML between --- lines, with a name and a description"
        ) from None
