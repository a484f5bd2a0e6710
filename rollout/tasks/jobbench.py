"""Reads JobBench's task folders, whose deliverables a judge marks against weighted rubrics."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import msgspec

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.task import Task
from whiffletree.rollout.tasks.entries import Broken, Entry, Loaded, list_files, read_task_file
from whiffletree.rollout.verifiers.judge import NO_JUDGE, JudgeConfig
from whiffletree.rollout.verifiers.rubrics import Criterion, Rubric

_RUBRICS = "RUBRICS.json"
_INPUTS = "task_folder"
_INSTRUCTIONS = f"{_INPUTS}/TASK_INSTRUCTIONS.txt"
_OUTPUT = "output"
_PROMPT = (
    f"Do the task that {_INSTRUCTIONS} describes. The files that it refers to are in {_INPUTS}/. "
    f"Save the finished deliverables, and nothing else, in {_OUTPUT}/: only they are assessed. "
    "Where the sources conflict or leave room for doubt, say so and give reasons for your choice."
)


class _Item(msgspec.Struct, frozen=True):
    weight: float
    rubric: str = ""
    criterion: str | list[str] = []


class _Rubrics(msgspec.Struct, frozen=True):
    rubrics: list[_Item] = []
    evaluation_rubrics: list[_Item] = []


def is_jobbench(root: Path) -> bool:
    return bool(_list_folders(root))


def read_jobbench(root: Path, judging: JudgeConfig) -> Iterator[Entry]:
    """`root` is the folder of a task, a profession or a split."""
    if not judging.judge_url:
        raise InputError(f"{root}: JobBench {NO_JUDGE}")
    for folder in _list_folders(root):
        name = "/".join(folder.resolve().parts[-2:])
        try:
            yield Loaded(str(folder), _read_task(name, folder, judging))
        except InputError as error:
            yield Broken(name, str(error))
        except OSError as error:
            yield Broken(name, f"{error.filename}: {error.strerror}")


def _list_folders(root: Path) -> list[Path]:
    patterns = ["*/" * depth + name for depth in range(3) for name in (_RUBRICS, _INSTRUCTIONS)]
    return sorted(
        {
            path.parent if path.name == _RUBRICS else path.parent.parent
            for pattern in patterns
            for path in root.glob(pattern)
        }
    )


def _read_task(name: str, folder: Path, judging: JudgeConfig) -> Task:
    files = list_files(folder / _INPUTS, PurePosixPath(_INPUTS))
    instructions, text = read_task_file(folder / _INSTRUCTIONS), read_task_file(folder / _RUBRICS)
    try:
        found = msgspec.json.decode(text, type=_Rubrics)
        criteria = [_to_criterion(item) for item in found.rubrics or found.evaluation_rubrics]
        rubric = Rubric(judging, instructions, criteria, pass_or_fail=True, deliverables=_OUTPUT)
    except (msgspec.DecodeError, RecursionError, InputError) as error:
        raise InputError(f"{folder / _RUBRICS}: {error}") from None
    return Task(name, _PROMPT, rubric, files)


def _to_criterion(item: _Item) -> Criterion:
    parts = [item.criterion] if isinstance(item.criterion, str) else item.criterion
    return Criterion("\n- ".join([item.rubric, *parts]), item.weight)
