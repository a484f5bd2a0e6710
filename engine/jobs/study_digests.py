"""Digests of what must stay the same through a study, and that its flags only name."""

import hashlib
from pathlib import Path

import msgspec

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.runtime.preflight import harnesses_of
from whiffletree.harness_space.clis.launcher import Cli
from whiffletree.proxy.text import read_text
from whiffletree.rollout.store.run_folder import flattened
from whiffletree.rollout.task import TaskSet


def files_digests(settings: TrainConfig) -> dict[str, str]:
    """Of each CLI's preset, and of each file of code or template but the tasks'."""
    contents: dict[str, object] = {}
    specs = f"{settings.harnesses},{settings.eval_harnesses}"
    for each in harnesses_of("harnesses", specs, settings):
        if isinstance(each, Cli):
            contents[each.id] = _what_runs(msgspec.to_builtins(each.preset))
    for flag, value in flattened(settings).items():
        for spec in value.split(",") if isinstance(value, str) and flag != "tasks" else ():
            path = Path(name := spec.strip().rpartition(":")[0] or spec.strip())
            if path.suffix in (".py", ".jinja") and path.expanduser().is_file():
                contents[name] = read_text(path.expanduser()).splitlines()
    encoded = {name: msgspec.json.encode(each, order="sorted") for name, each in contents.items()}
    return {name: hashlib.sha256(each).hexdigest() for name, each in encoded.items()}


def _what_runs(preset: dict[str, object]) -> object:
    """Leaves out what depends on the machine, and empty fields, which a release may add."""
    return {
        name: _what_runs(each) if isinstance(each, dict) else each
        for name, each in preset.items()
        if each and name not in ("memory_mb", "resident_mb", "processes")
    }


def ids_digest(tasks: TaskSet) -> str:
    """Where tasks are made on demand, it covers only their number."""
    splits = tasks.train, tasks.held_out
    ids = [[task.id for task in s] if isinstance(s, list | tuple) else len(s) for s in splits]
    return hashlib.sha256(msgspec.json.encode(ids)).hexdigest()
