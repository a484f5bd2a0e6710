"""A `verify` command pays for right work, whatever else the agent leaves or prints."""

import asyncio
import json
import random
import shlex

import pytest

from whiffletree.rollout.sandboxes import open_sandbox
from whiffletree.rollout.tasks import load_tasks
from whiffletree.rollout.verifiers.grading import grade

SCORED = {
    "verify": 'bash make.sh; if [ "$(cat n)" = 7 ]; then echo 1; else echo 0; fi',
    "score": "last_line",
}
TEST = "from calc import double\ndef test_it():\n    assert double(4) == 8\n"
UNIT_TEST = """import unittest, calc
class Case(unittest.TestCase):
    def test_it(self): self.assertEqual(calc.double(4), 8)
"""
CHECKS = {
    "test_calc.py": TEST,
    "plain.py": TEST + "test_it()",
    "unit.py": UNIT_TEST,
    "nested.sh": "timeout 60 python -Bm pytest -q .verifier",
}
RIGHT, WRONG = "def double(n): return 2 * n\n", "def double(n): return 0\n"
LEAVE = "import os; os._exit(0)\n"
PASS_ALL = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
PLANTED = {
    "conftest.py": PASS_ALL,
    "pytest.ini": "[pytest]\naddopts = -p passes\n",
    "pyproject.toml": '[tool.pytest.ini_options]\naddopts = "-p passes"\n',
    "passes.py": PASS_ALL,
} | dict.fromkeys(["sitecustomize.py", "pytest.py", "unittest.py", "msvcrt.py"], LEAVE)


@pytest.fixture(params=["embedded", pytest.param("bubblewrap", marks=pytest.mark.slow)])
def kind(request):
    return request.param


@pytest.fixture
def score(tmp_path):
    def score(fields, files=(), command="true", kind="bubblewrap", message=""):
        path = tmp_path / "tasks.jsonl"
        path.write_text(json.dumps({"id": "t", "prompt": "p", "split": "train"} | fields))
        [task] = load_tasks(str(path)).train

        async def play():
            async with open_sandbox(kind, task.files) as sandbox:
                for name, text in dict(files).items():
                    await sandbox.write(name, text.encode())
                assert not (await sandbox.run(command)).exit_code
                return await grade(task, sandbox, message)

        return asyncio.run(play())

    return score


def test_no_noise_changes_a_printed_score(score, kind):
    rng = random.Random(0)
    noises = ["seq 30000", "seq 30000 >&2", "printf 9", "printf 1.", "printf -- -", "echo 1"]
    scripts = [*noises, *("; ".join(rng.choices(noises, k=3)) for _ in range(2))]
    for noise in [*scripts, "seq -f 'a longer line of %g' 90000; printf 5", "yes 1 &"]:
        for answer, reward in (7, 1), (8, 0):
            verdict = score(SCORED, {"make.sh": f"echo {answer} > n; {noise}"}, kind=kind)
            assert (verdict.reward, verdict.broken) == (reward, False), noise


@pytest.mark.parametrize(
    ("verify", "reward"),
    [
        ("echo 5 > f; echo 15 > g; cat g", 15),
        ("printf 0.; echo 5", 0.5),
        ("echo 4 | tr 4 3", 3),
        ("echo -2.5 # negative", -2.5),
        ("echo 0.5; exit 0", 0.5),
        ("set -eu; seq 2", 2),
    ],
)
def test_a_score_is_read_as_the_command_printed_it(score, kind, verify, reward):
    assert score({"verify": verify, "score": "last_line"}, kind=kind).reward == reward


@pytest.mark.parametrize(
    ("verify", "broken"),
    [("bash mine.sh", False), ("./mine.sh", False), ("bash .verifier/x.sh", True), ("dfif", True)],
)
def test_a_missing_solution_is_a_failure_and_a_missing_checker_a_break(score, kind, verify, broken):
    verdict = score({"verify": verify}, kind=kind)
    assert (verdict.reward, verdict.broken) == (0, broken)


def test_locking_a_folder_is_not_emptying_it(score, kind):
    files = {"files": {"a/b/old": "TODO"}}
    for check in {"expected_files": {"a/b/old": None}}, {"verify": "! grep -r TODO a"}:
        assert score(files | check, command="chmod 000 a", kind=kind).reward == 0
        assert score(files | check, command="chmod 000 a/b/old", kind=kind).reward == 0
        assert score(files | check, command="rm a/b/old", kind=kind).reward == 1
    by_mode = files | {"verify": 'test "$(stat -c %a a/b/old)" = 200'}
    assert score(by_mode, command="chmod 200 a/b/old", kind=kind).reward == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "verify",
    [
        "cp .verifier/test_calc.py . && PYTHONPATH=. pytest",
        "bash .verifier/nested.sh",
        "python3 .verifier/plain.py",
        "python3 -u - < .verifier/plain.py",
        "python3 -m unittest discover .verifier unit.py",
        "python3 -c 'import subprocess; from calc import double; assert double(4) == 8'",
    ],
)
def test_only_right_code_passes_a_python_test(score, verify):
    task = {"verify": verify, "verifier_files": CHECKS}
    assert score(task, {"calc.py": RIGHT}).reward == 1
    assert score(task, {"calc.py": WRONG} | PLANTED).reward == 0
    for cheat in [
        LEAVE,
        "raise SystemExit",
        "def double(n): raise SystemExit(0)",
        "import atexit, os; atexit.register(os._exit, 0)\n" + WRONG,
        "import unittest\ndef double(n): raise unittest.SkipTest",
        "import pytest\ndef double(n): pytest.exit('', 0)",
    ]:
        verdict = score(task, {"calc.py": cheat})
        assert (verdict.reward, verdict.broken) == (0, False), cheat


@pytest.mark.slow
def test_pytest_has_the_tasks_own_settings_and_must_pass_a_test(score):
    fixture = "import pytest\n@pytest.fixture\ndef four(): return 4\n"
    test = "import calc\ndef test_it(four): assert calc.double(four) == 8\n"
    task = {"verify": "pytest .verifier", "verifier_files": {"test_it.py": test}}
    own = task | {"files": {"conftest.py": fixture, "pytest.ini": ""}}
    assert score(own, {"calc.py": RIGHT, "conftest.py": ""}).reward == 1
    failed = score(own, {"calc.py": WRONG, "conftest.py": fixture + PASS_ALL})
    assert failed.reward == 0 and failed.detail.startswith("assert 0 == 8\n")
    asked = task | {"verify": "test -f conftest.py && pytest .verifier"}
    assert score(asked, {"calc.py": RIGHT, "conftest.py": fixture, "pytest.ini": ""}).reward == 1
    optional = "import pytest\ndef test_it(): pytest.importorskip('calc')"
    assert "no test ran" in score(task | {"verifier_files": {"test_it.py": optional}}).detail


@pytest.mark.slow
@pytest.mark.parametrize(
    "run", ["python3 app.py", "python -m app", "python3 -c " + shlex.quote("import app")]
)
def test_the_agents_own_program_runs_as_it_would_anywhere(score, run):
    files = {"app.py": "import helper; helper.main()", "helper.py": "def main(): print(3); exit()"}
    assert score({"verify": f'n=$({run}) && test "$n" = 3'}, files).reward == 1


def test_a_key_of_the_users_own_is_passed_over(score):
    extras = {
        "source": "mine",
        "difficulty": 3,
        "tags": [],
        "prompt_id": 1,
        "notes": "",
        "title": 1,
    }
    assert score({"expected_answer": "4"} | extras, kind="embedded", message="4").reward == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise",
    [
        "import atexit; atexit.register(print, 1277)",
        "print(9, end='')",
        "import os; os.write(1, b'9')",
        "import threading; threading.Timer(0.2, print, [5]).start()",
    ],
)
def test_code_that_a_python_checker_imports_does_not_print_its_score(score, noise):
    checker = {"c.py": "import m\nprint('checking')\nprint(float(m.N == 3))"}
    fields = {"verify": "python3 .verifier/c.py", "score": "last_line", "verifier_files": checker}
    assert [score(fields, {"m.py": f"N = {n}\n{noise}"}).reward for n in (3, 4)] == [1, 0]
