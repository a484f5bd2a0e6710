import asyncio
import json

import pytest

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.execution.check_tasks import TaskReport, check_tasks
from whiffletree.rollout.tasks import entries, load_tasks

GOOD = {
    "id": "café",
    "prompt": "Copy the file.\u2028Please.",
    "files": {"my données/a b.txt": "é\n"},
    "expected_files": {"out.txt": "é"},
    "reference": "cp 'my données/a b.txt' out.txt",
}
MODULE = """
from whiffletree.harness_space.actions import Shell
from whiffletree.rollout.task import Task
from whiffletree.rollout.task import TaskSet
from whiffletree.rollout.task import Verdict

async def says_hi(sandbox, message):
    return Verdict(float(message.strip() == "hi"))

def task(name):
    return Task(name, f"Say hi to {name}.", says_hi, reference=(Shell("echo hi"),))

def many():
    yield from (task(f"t{n}") for n in range(50))

class Endless:
    def __len__(self): return 10**9
    def __getitem__(self, n): return task(f"t{n}")

def endless(): return TaskSet(Endless(), [task("h")])
def leaky(): return TaskSet([task("a")], [task("a")])
def mixed(): return [task("a"), 7, Task("c", "p", says_hi, {"f": "text"}), task("d")]
def nothing(): pass
def crashes(): return 1 / 0
"""


@pytest.fixture
def save(tmp_path):
    def save(*lines, start="", newline="\n"):
        path = tmp_path / "mes tâches.jsonl"
        texts = [x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in lines]
        path.write_bytes((start + newline.join(texts)).encode())
        return str(path)

    return save


@pytest.fixture
def module(tmp_path):
    path = tmp_path / "my_tasks.py"
    path.write_text(MODULE)
    return path


def check(spec, kind="embedded", **options):
    return asyncio.run(check_tasks(spec, kind, **options))


def test_a_file_saved_on_windows_loads(save):
    spec = save(GOOD, "", " ", start="\ufeff", newline="\r\n")
    assert check(spec) == [TaskReport("café", 0, 1)]


@pytest.mark.parametrize("kind", ["embedded", pytest.param("bubblewrap", marks=pytest.mark.slow)])
def test_each_kind_of_check_tells_right_from_wrong(save, kind):
    verify = {"verify": "diff out .verifier/want", "verifier_files": {"want": "1\n"}}
    by_python = {"verify": "python3 -c 'print(0.5)'", "score": "last_line"}
    cases = [
        ({"expected_answer": 42, "reference": "echo The answer:; echo 42"}, 1),
        ({"expected_answer": "cafe\u0301\u00a0noir", "reference": "echo café noir"}, 1),
        ({"expected_answer": "42", "reference": "echo 142"}, 0),
        ({"files": {"a": ""}, "expected_files": {"a": None}, "reference": ["rm a"]}, 1),
        ({**verify, "reference": [{"action": "write", "path": "out", "text": "1\n"}]}, 1),
        ({**verify, "reference": "cp .verifier/want out"}, 0),
        ({**verify, "reference": "ln -s .verifier/want out"}, 0),
        ({**verify, "reference": "ln -s $PWD/.verifier /tmp/v; ln -s /tmp/v/want out"}, 0),
        ({**verify, "reference": "mkdir .verifier; echo 2 > out; cp out .verifier/want"}, 0),
        ({**by_python, "expected_answer": "6", "reference": [{"code": "print(2 * 3)"}]}, 0.5),
    ]
    spec = save(*({"id": n, "prompt": "p", **fields} for n, (fields, _) in enumerate(cases)))
    found = [(each.id, each.untouched, each.reference, each.error) for each in check(spec, kind)]
    assert found == [(str(n), 0, want, None) for n, (_, want) in enumerate(cases)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": "b",', "one whole JSON object"),
        ("[1]", "one whole JSON object"),
        ({"id": "b", "promt": "x", "verify": "true"}, "did you mean 'prompt'"),
        (GOOD | {"id": "b", "Verifier": "false"}, "'Verifier'; did you mean 'verifier_files'"),
        (GOOD, "already used at .*:1"),
        (GOOD | {"prompt": " "}, "prompt is empty"),
        (GOOD | {"split": "test"}, "use train or held_out"),
        (GOOD | {"files": {"a/../../b": ""}}, "inside the workspace"),
        (GOOD | {"expected_files": {"/tmp/b": ""}}, "inside the workspace"),
        (GOOD | {"verify": "true", "verifier_files": {"../b": ""}}, "inside the workspace"),
        (GOOD | {"files": {"a": "", "a/b": ""}}, "both a file and a folder"),
        (GOOD | {"files": {"a": 1}}, "Expected `str`"),
        (GOOD | {"expected_files": {}}, "nothing to grade by"),
        (GOOD | {"reference": [{"shell": "ls"}]}, "command, code, action"),
    ],
)
def test_a_bad_line_is_refused_by_number_and_cause(save, line, message):
    with pytest.raises(InputError, match=rf"^[^\n]*\.jsonl:3: .*{message}[^\n]*$"):
        load_tasks(save(GOOD, "", line))


def test_an_unusable_file_is_refused(save, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="holds no tasks"):
        load_tasks(save(""))
    with pytest.raises(InputError, match=r"did you mean .*tâches\.jsonl"):
        load_tasks(save(GOOD).replace("tâches", "taches"))
    (tmp_path / "latin.jsonl").write_bytes(b"\n\xe9")
    with pytest.raises(InputError, match=r"latin\.jsonl:2: not UTF-8"):
        load_tasks(str(tmp_path / "latin.jsonl"))
    monkeypatch.setattr(entries, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="larger than the limit"):
        load_tasks(save(GOOD))


def test_checking_goes_on_past_broken_tasks(save):
    free = {"id": "free", "prompt": "p", "verify": "true"}
    unrunnable = free | {"id": "unrunnable", "verify": "no-such-program"}
    spec, progress = save("{", unrunnable, GOOD | {"needs_processes": True}, free, GOOD), []
    reports = check(spec, limit=4, on_progress=lambda *counts: progress.append(counts))
    assert ".jsonl:1: " in reports[0].error
    assert "could not run" in reports[1].error
    assert "bubblewrap" in reports[2].error
    assert reports[3:] == [TaskReport("free", untouched=1)]
    assert progress == [(1, 4), (2, 4), (3, 4), (4, 4)]


def test_the_split_follows_ids_and_never_empties_training(save):
    def held_out(ids, **fields):
        tasks = load_tasks(save(*(GOOD | {"id": n, "prompt": f"Copy {n}."} | fields for n in ids)))
        assert len(tasks.train) + len(tasks.held_out) == len(ids)
        return {int(task.id) for task in tasks.held_out}

    chosen = held_out(range(200))
    assert 10 <= len(chosen) <= 30
    assert held_out(range(99, -1, -1)) == {n for n in chosen if n < 100}
    assert held_out([min(chosen)]) == set()
    assert held_out(range(200), split="train") == set()
    assert held_out(range(3), split="held_out") == {0, 1, 2}


def test_a_function_gives_tasks_by_file_or_by_module(module):
    tasks = load_tasks(f"{module}:many")
    assert tasks.held_out and len(tasks.train) + len(tasks.held_out) == 50
    assert load_tasks(f"{module}:endless").train[10**8].id == "t100000000"
    assert check("my_tasks:endless", limit=2) == [TaskReport("t0", 0, 1), TaskReport("t1", 0, 1)]
    reports = check(f"{module}:mixed")
    assert [report.reference for report in reports] == [1, None, None, 1]
    assert "tasks[2]: the contents of files must be bytes" in reports[2].error


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("mayn", "did you mean 'many'"),
        ("leaky", r"held_out\[0\]: the id 'a' is already used"),
        ("mixed", r"tasks\[1\]: expected a Task, got int"),
        ("nothing", "returned NoneType"),
        ("crashes", rf"my_tasks\.py:{len(MODULE.splitlines())}: ZeroDivisionError"),
    ],
)
def test_a_bad_function_is_refused(module, function, message):
    with pytest.raises(InputError, match=message):
        load_tasks(f"{module}:{function}")
