"""The hashes that bind a unit's evidence to its tasks and its model."""

import hashlib
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from whiffletree.harness_space.units.unit import Unit
from whiffletree.rollout.task import Task, TaskSet
from whiffletree.rollout.tasks.entries import read_task_file
from whiffletree.rollout.tasks.identity import content_digest, digest_of_all

_LITTER = {".DS_Store", "__pycache__", ".git"}
_TEXT = {".jsonl", ".ndjson", ".csv", ".tsv", ".md", ".py"}


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()


def files_digest(folder: Path, paths: Sequence[Path]) -> str:
    names = [each.relative_to(folder) for each in sorted(paths) if each.is_file()]
    return digest([(str(e), _of_file(folder / e)) for e in names if _LITTER.isdisjoint(e.parts)])


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_builtin(spec: str) -> bool:
    return spec.partition(":")[0] == "builtin"


def source_digest(spec: str, unit: Unit) -> str:
    """A digest of the files that the tasks come from, which does not depend on their location."""
    if is_builtin(spec):
        return spec
    for name in spec, spec.rpartition(":")[0]:
        if name and (path := Path(name).expanduser()).is_dir():
            path, own = path.resolve(), unit.path.resolve()
            # A unit inside the tasks' folder is left out, or its own records would count as edits.
            inside = path in own.parents
            paths = [each for each in path.rglob("*") if not (inside and own in each.parents)]
            return files_digest(path, paths)
        if name and path.is_file():
            held = read_task_file(path) if path.suffix.lower() in _TEXT else _of_file(path)
            return digest(held, spec.removeprefix(name))
    return spec


def loaded_digest(spec: str, tasks: TaskSet) -> str:
    """A digest of the tasks' content, and of the code of each module or grader in their spec."""
    modules = [sys.modules.get(name) for name in re.findall(r"([\w.]+):\w", spec)]
    paths = [Path(file) for each in modules if (file := getattr(each, "__file__", None))]
    paths += [Path(name).expanduser() for name in re.findall(r"=([^=,]+\.py):\w", spec)]
    code = [read_task_file(each) for each in paths if each.suffix == ".py" and each.is_file()]
    return digest(digest_of_all(tasks.train), digest_of_all(tasks.held_out), code)


def contents(tasks: Iterable[Task]) -> list[str]:
    return [task.digest or content_digest(task) for task in tasks]


def marks(task: Task) -> tuple[str, str]:
    """Digests of the id and of the content, so a renamed or reworded task still counts as seen."""
    prompts = [task.prompt, *(step.prompt for step in task.steps)]
    return digest(task.id)[:12], digest(prompts, sorted(task.files.items()))[:12]


def digests_at(places: Sequence[int], held_out: Sequence[Task]) -> tuple[str, str]:
    """A trial's `marks` and `contents`, which show if other tasks are at these indices."""
    tasks = [held_out[at] for at in places if at < len(held_out)]
    return digest(list(map(marks, tasks))), digest(contents(tasks))
