"""Baselines bring their own dependencies, which must not disturb ours."""

import fcntl
import hashlib
import importlib.metadata
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement

from whiffletree.proxy.cache import cache_folder
from whiffletree.proxy.errors import InfrastructureError

_DONE = ".installed"


def python_with(name: str, requirements: Sequence[str]) -> Path:
    """This interpreter if it has the requirements; else one of their own, installed once."""
    if all(map(_is_met, requirements)):
        return Path(sys.executable)
    recipe = hashlib.sha256(repr((sys.version, sorted(requirements))).encode()).hexdigest()
    folder = cache_folder() / "baselines" / f"{name}-{recipe[:10]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / _DONE).exists():
            _install(folder, requirements)
    return folder / "bin/python"


def _is_met(text: str) -> bool:
    wanted = Requirement(text)
    try:
        version = importlib.metadata.version(wanted.name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return not (wanted.url or wanted.extras) and wanted.specifier.contains(version, True)


def _install(folder: Path, requirements: Sequence[str]) -> None:
    listed = ", ".join(requirements)
    print(f"Installing {listed} in {folder}", file=sys.stderr, flush=True)
    pip = [str(folder / "bin/python"), "-I", "-m", "pip", "--disable-pip-version-check"]
    for command in (
        [sys.executable, "-m", "venv", "--clear", str(folder)],
        [*pip, "install", "--quiet", *requirements],
    ):
        if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2).returncode:
            shutil.rmtree(folder, ignore_errors=True)
            raise InfrastructureError(f"cannot install {listed}; the cause is printed above")
    (folder / _DONE).touch()
