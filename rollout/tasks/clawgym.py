"""Reads ClawGym task folders, and scores them as ClawGym's own runner does."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from whiffletree.harness_space.sandbox import Sandbox
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.task import Task, Verdict
from whiffletree.rollout.tasks.entries import Broken, Entry, Loaded, list_files, read_task_file
from whiffletree.rollout.verifiers.commands import read_score, run_checker

_WORKSPACE = "/root/.openclaw/workspace"  # The published scripts spell this path out.
_ENTRY = "data_entry.json"
_PAYLOAD = "openclaw_reward_payload.json"


class _DataEntry(msgspec.Struct, frozen=True):
    task_id: str
    user_query: str
    metadata: dict[str, Any] = {}
    input_mount_dir: str | None = None


class _RewardScript(msgspec.Struct, frozen=True):
    files: Mapping[str, bytes]
    metadata: dict[str, Any]

    async def __call__(self, sandbox: Sandbox, last_message: str) -> Verdict:
        payload = {"final_message": last_message, "metadata": self.metadata, "transcript": []}
        files = {**self.files, _PAYLOAD: msgspec.json.encode(payload)}
        payload_path = shlex.quote(f"{sandbox.workspace}/reward/{_PAYLOAD}")
        command = f"export OPENCLAW_REWARD_PAYLOAD={payload_path}; bash reward/reward.sh"
        # Its checkers try modules that may be absent, which the agent could supply.
        outcome = await run_checker(sandbox, command, "reward", files, imports_workspace=False)
        return Verdict(read_score(outcome))


def is_clawgym(root: Path) -> bool:
    return any(root.glob(_ENTRY)) or any(root.glob(f"*/{_ENTRY}"))


def read_clawgym(root: Path) -> Iterator[Entry]:
    """`root` is one task's folder, or a folder of them."""
    try:
        folders = [root] if (root / _ENTRY).exists() else _list_folders(root)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    for folder in folders:
        try:
            yield Loaded(str(folder), _read_task(folder))
        except InputError as error:
            yield Broken(folder.name, str(error))
        except OSError as error:
            yield Broken(folder.name, f"{error.filename}: {error.strerror}")


def _list_folders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and path.name[0] != ".")


def _read_task(folder: Path) -> Task:
    try:
        entry = msgspec.json.decode(read_task_file(folder / _ENTRY), type=_DataEntry)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{folder / _ENTRY}: {error}") from None
    if not entry.task_id.strip() or not entry.user_query.strip():
        raise InputError(f"{folder / _ENTRY}: task_id and user_query must not be empty")
    if not (folder / "reward" / "reward.sh").is_file():
        raise InputError(f"{folder}: reward/reward.sh is missing")
    inputs: Mapping[str, bytes] = {}
    if entry.input_mount_dir is not None:
        mount = PurePosixPath(entry.input_mount_dir)
        if ".." in mount.parts or not mount.is_relative_to(_WORKSPACE):
            raise InputError(f"{folder / _ENTRY}: input_mount_dir must be inside {_WORKSPACE}")
        if not (folder / "input_files").is_dir():
            raise InputError(f"{folder}: input_mount_dir is set, but input_files/ is missing")
        inputs = list_files(folder / "input_files", mount.relative_to(_WORKSPACE))
    verifier = _RewardScript(list_files(folder / "reward", PurePosixPath()), entry.metadata)
    return Task(
        entry.task_id, entry.user_query, verifier, inputs, None, _WORKSPACE, needs_processes=True
    )
