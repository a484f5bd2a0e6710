"""Tells from a spec where its tasks come from."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from whiffletree.proxy.errors import InputError, find_close
from whiffletree.rollout.judge import Judging, check_judging
from whiffletree.rollout.task import TaskSet
from whiffletree.rollout.tasks import tables
from whiffletree.rollout.tasks.builtin import generator
from whiffletree.rollout.tasks.clawgym import read_clawgym
from whiffletree.rollout.tasks.entries import Entry, Loaded, refuse_duplicates
from whiffletree.rollout.tasks.jobbench import is_jobbench, read_jobbench
from whiffletree.rollout.tasks.json_lines import read_json_lines
from whiffletree.rollout.tasks.pinchbench import is_pinchbench, read_pinchbench
from whiffletree.rollout.tasks.splitting import to_task_set
from whiffletree.rollout.tasks.user_function import call_function, list_entries

_FORMS = "builtin, a .jsonl, .csv, .tsv or .md file, a folder, file.py:function or module:function"
_TRIED_ON_DEMAND = 16
_NO_JUDGE = Judging()


def load_tasks(spec: str, judging: Judging = _NO_JUDGE, split_by_id: bool = False) -> TaskSet:
    """Raises `InputError` at the first bad task. The split depends on nothing but the spec."""
    check_judging(judging)
    if _is_builtin(spec):
        return generator.generate(generator.parse_selection(spec))
    if _is_function(spec):
        result = call_function(spec)
        entries = refuse_duplicates(list_entries(result, spec, _TRIED_ON_DEMAND))
        tasks = to_task_set(entries, split_by_id)
        if isinstance(result, TaskSet) and not (
            isinstance(result.train, list | tuple) and isinstance(result.held_out, list | tuple)
        ):
            tasks = result
    else:
        tasks = to_task_set(read_entries(spec, judging), split_by_id)
    if not tasks.train and not tasks.held_out:
        raise InputError(f"{spec}: holds no tasks")
    return tasks


def read_entries(spec: str, judging: Judging = _NO_JUDGE) -> Iterator[Entry]:
    """Every task, good or broken; of the built-in generator, a fixed sample."""
    check_judging(judging)
    if _is_builtin(spec):
        return (Loaded(spec, task) for task in generator.sample(generator.parse_selection(spec)))
    if _is_function(spec):
        return refuse_duplicates(list_entries(call_function(spec), spec))
    table = tables.SPEC.fullmatch(spec)
    path = Path(os.path.expanduser(table[1] if table else spec))
    if spec and os.path.isdir(path):
        return refuse_duplicates(_read_folder(path, judging))
    if spec and os.path.isfile(path):
        if table:
            return refuse_duplicates(tables.read_table(path, table[2] or ""))
        if path.suffix.lower() == ".md":
            return read_pinchbench(path, judging)
        if path.suffix.lower() not in (".jsonl", ".ndjson"):
            raise InputError(f"{spec}: not a source of tasks; give {_FORMS}")
        return refuse_duplicates(read_json_lines(path, judging))
    neighbours = glob.glob(os.path.join(glob.escape(str(path.parent)), "*"))
    names = {os.path.basename(found): os.path.normpath(found) for found in neighbours}
    close = find_close(path.name.partition(":")[0], [*names, "builtin"])
    hint = f"did you mean {names.get(close, close)!r}?" if close else f"give {_FORMS}"
    raise InputError(f"{spec or 'tasks'}: no such file or folder; {hint}")


def _read_folder(path: Path, judging: Judging) -> Iterator[Entry]:
    from whiffletree.rollout.tasks.harbor import is_harbor, read_harbor  # which imports Docker

    if is_harbor(path):
        return read_harbor(path)
    if is_pinchbench(path):
        return read_pinchbench(path, judging)
    if is_jobbench(path):
        return read_jobbench(path, judging)
    return read_clawgym(path)


def _is_builtin(spec: str) -> bool:
    return spec.partition(":")[0] == "builtin"


def _is_function(spec: str) -> bool:
    if tables.SPEC.fullmatch(spec):
        return False
    return bool(re.fullmatch(r"(.+\.py|\w[\w.]*):\w+", spec)) and not os.path.exists(spec)
