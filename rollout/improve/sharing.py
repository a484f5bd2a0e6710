"""Shares a unit as a zip archive or as an Agent Skills folder."""

import io
import shutil
import stat
import zipfile
from pathlib import Path

import yaml

from whiffletree.harness_space.units.material import Material
from whiffletree.harness_space.units.reading import files_in
from whiffletree.harness_space.units.unit import NOTES, Unit
from whiffletree.proxy.errors import InputError, describe
from whiffletree.rollout.filesystem import whole_folder, write_whole
from whiffletree.rollout.improve.unit_store import UnitStore, is_new
from whiffletree.rollout.tasks.entries import refuse_bad_paths

MAX_ENTRIES, MAX_BYTES = 100_000, 2**32


def package(unit: Unit, out: Path) -> None:
    """The same unit always gives the same bytes."""
    if out.exists() or out.resolve().is_relative_to(unit.path.resolve()):
        raise InputError(f"--out={out}: name a new file, outside the unit")
    paths = list(files_in(unit.path))
    _refuse_oversize(unit.path, [each.stat().st_size for each in paths])
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path in paths:
            entry = zipfile.ZipInfo(path.relative_to(unit.path).as_posix())
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_whole(out, packed.getvalue())


def unpack(source: Path, path: Path) -> None:
    """Unpacks only plain files, and makes the folder only if they form a valid unit."""
    if not is_new(path) or path.resolve() == Path.cwd():
        raise InputError(f"--unit={path}: holds other files or is in use; name a new folder")
    if not source.is_file():
        raise InputError(f"--archive={source}: there is no such file")
    try:
        with zipfile.ZipFile(source) as archive:
            entries = [each for each in archive.infolist() if not each.is_dir()]
            _refuse_oversize(source, [each.file_size for each in entries])
            refuse_bad_paths([each.filename for each in entries], str(source))
            for entry in entries:
                if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG):
                    raise InputError(f"{source}: {entry.filename!r} is a link or a device")
                # Other kinds of compression can unpack to more than the stated size.
                if entry.compress_type > zipfile.ZIP_DEFLATED:
                    raise InputError(f"{source}: {entry.filename!r} is not stored or deflated")
            # A hidden file, such as .git/config, could make another program run something.
            entries = [each for each in entries if "/." not in f"/{Path(each.filename)}"]
            with whole_folder(path.resolve()) as folder:
                for entry in entries:
                    (folder / entry.filename).parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(entry) as read, (folder / entry.filename).open("xb") as file:
                        shutil.copyfileobj(read, file)
                try:
                    UnitStore.read(folder).incumbent()
                except InputError as error:
                    raise InputError(str(error).replace(str(folder), str(source))) from None
    except (InputError, OSError):
        raise
    except Exception as error:  # zipfile and zlib have many ways to refuse a damaged archive
        raise InputError(f"{source}: not a sound zip archive ({describe(error)})") from None


def export_skill(unit: Unit, out: Path) -> Path:
    """The working version's material, in a folder under `out` that has the unit's name."""
    name, material = unit.manifest.name, unit.version(number := unit.working_version())
    if not material.files:
        raise InputError(f"{unit.path}: version {number} has only a base, which is not a skill")
    if not is_new(path := out / name):
        raise InputError(f"{path}: holds other files; give --out another folder")
    front = {
        "name": name,
        "description": unit.manifest.description.strip()
        or f"Instructions and tools for {name} tasks. Use when working on one.",
        "metadata": {"version": str(number), "digest": material.digest},
    }
    # Readers end the front matter at any ---, so none may be left inside a value.
    header = yaml.safe_dump(front, sort_keys=False, default_style='"', width=10**6)
    header = header.replace("---", r"--\x2D")
    with whole_folder(path) as folder:
        for file, data in material.files.items():
            if not file.startswith(("instructions", "examples/")):
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_bytes(data)
        body = _skill_body(material, unit.text(NOTES).strip())
        (folder / "SKILL.md").write_bytes(f"---\n{header}---\n\n{body}\n".encode())
    return path


def _skill_body(material: Material, notes: str) -> str:
    sections = [material.briefing(with_tools=True, home=".")]
    for folder, title in ("setup", "Before you start"), ("validators", "Before you finish"):
        if scripts := material.scripts(folder, "."):
            lines = (f"- {each.listed()}" for each in scripts)
            sections.append(f"## {title}\n\nEach of these must succeed:\n\n" + "\n".join(lines))
    if any("/" in name and not name.startswith("examples/") for name in material.files):
        sections.append("Paths start at this skill's folder. Run scripts from the workspace.")
    sections += [f"## The environment\n\n{notes}"] * bool(notes)
    return "\n\n".join(filter(None, sections))


def _refuse_oversize(place: Path, sizes: list[int]) -> None:
    if len(sizes) > MAX_ENTRIES or sum(sizes) > MAX_BYTES:
        raise InputError(
            f"{place}: over the limit of {MAX_ENTRIES} files and {MAX_BYTES >> 30} GiB"
        )
