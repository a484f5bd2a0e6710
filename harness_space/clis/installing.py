"""Each CLI is installed once, with its own runtime, into a folder that sandboxes mount."""

import asyncio
import fcntl
import hashlib
import os
import shutil
import string
import subprocess
import sys
from pathlib import Path

import msgspec

from whiffletree.harness_space.clis.preset import Preset
from whiffletree.proxy.cache import cache_folder
from whiffletree.proxy.errors import InfrastructureError, InputError

_BRIDGE = "socat"  # CLIs speak TCP, but a sandbox reaches the proxy only by a Unix socket.
_DONE = ".installed"


def installed_at(preset: Preset) -> Path:
    root = Path(os.environ.get("WHIFFLETREE_CLIS") or cache_folder() / "clis")
    recipe = msgspec.json.encode((preset.version, preset.conda, preset.install))
    return root.resolve() / f"{preset.id}-{hashlib.sha256(recipe).hexdigest()[:10]}"


def is_installed(preset: Preset) -> bool:
    return (installed_at(preset) / _DONE).exists()


def install(preset: Preset) -> None:
    if sys.platform != "linux":
        raise InputError("outside CLIs need a Linux host")
    folder = installed_at(preset)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_installed(preset):
            return
        shutil.rmtree(folder, ignore_errors=True)
        asyncio.run(_install_runtime(preset, folder))
        _run_install_line(preset, folder)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)  # Sandboxes run as other users.
        (folder / _DONE).touch()


async def _install_runtime(preset: Preset, folder: Path) -> None:
    """conda-forge's builds ask only for an old glibc, so one copy serves in any task's image."""
    import rattler

    try:
        machine = rattler.VirtualPackage.detect()
        wanted = [*preset.conda, _BRIDGE]
        records = await rattler.solve(["conda-forge"], wanted, virtual_packages=machine)
        await rattler.install(records, folder, show_progress=False)
    except Exception as error:  # rattler's errors share no base class
        raise InfrastructureError(
            f"{preset.id}: cannot install from conda-forge: {error}"
        ) from error


def _run_install_line(preset: Preset, folder: Path) -> None:
    done = subprocess.run(
        ["bash", "-ec", string.Template(preset.install).safe_substitute(VERSION=preset.version)],
        cwd=folder,
        env=os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}", "PYTHONNOUSERSITE": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if done.returncode:
        raise InfrastructureError(
            f"{preset.id}: its install line exited with {done.returncode}: {done.stdout[-600:]}"
        )
