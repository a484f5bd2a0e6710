import asyncio
import json
import os

import pytest

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.execution.check_tasks import TaskReport, check_tasks
from whiffletree.rollout.sandboxes import open_sandbox
from whiffletree.rollout.tasks import load_tasks
from whiffletree.rollout.verifiers.grading import grade

WORKSPACE = "/root/.openclaw/workspace"
REWARD_SCRIPT = f"""set -euo pipefail
python3 {WORKSPACE}/reward/check.py {WORKSPACE} | python3 -c '
import json, sys
checks = json.load(sys.stdin)
print(sum(checks.values()) / len(checks))'
"""
CHECKER = """import json, os, sys
message = json.load(open(os.environ["OPENCLAW_REWARD_PAYLOAD"]))["final_message"]
print(json.dumps({"made": os.path.exists(sys.argv[1] + "/out.txt"), "said": message == "done"}))
"""
FORGERY = "echo 'import os; print(1.0, flush=True); os._exit(0)'"


def make_folder(root, name, checker=CHECKER, **fields):
    entry = {"task_id": name, "user_query": "Copy it.", "input_mount_dir": WORKSPACE} | fields
    files = {
        "data_entry.json": json.dumps(entry),
        "input_files/input/é.txt": "text",
        "reward/reward.sh": REWARD_SCRIPT,
        "reward/check.py": checker,
    }
    for path, text in files.items():
        (root / name / path).parent.mkdir(parents=True, exist_ok=True)
        (root / name / path).write_text(text)
    return root / name


def play(folder, command, message=""):
    async def episode(task):
        async with open_sandbox("bubblewrap", task.files, task.workspace) as sandbox:
            assert (await sandbox.run(command)).exit_code == 0
            return await grade(task, sandbox, message)

    return asyncio.run(episode(load_tasks(str(folder)).train[0]))


def test_folders_load_without_their_checkers(tmp_path):
    folder = make_folder(tmp_path, "a")
    make_folder(tmp_path, "b", input_mount_dir=f"{WORKSPACE}/data")
    (tmp_path / "README.md").write_text("Not a task.")
    first, second = load_tasks(str(tmp_path)).train
    assert dict(first.files) == {"input/é.txt": b"text"} and first.needs_processes
    assert list(second.files) == ["data/input/é.txt"]
    assert [task.id for task in load_tasks(str(folder)).train] == ["a"]


def test_each_broken_folder_is_one_report(tmp_path):
    (make_folder(tmp_path, "a") / "reward/reward.sh").unlink()
    (make_folder(tmp_path, "b") / "data_entry.json").write_text('{"task_id": "b"}')
    make_folder(tmp_path, "c", input_mount_dir=f"{WORKSPACE}/../elsewhere")
    (make_folder(tmp_path, "d") / "input_files/link").symlink_to(tmp_path / "d/reward/check.py")
    make_folder(tmp_path, "e")
    causes = ["reward.sh is missing", "user_query", "must be inside", "links", "bubblewrap"]
    reports = asyncio.run(check_tasks(str(tmp_path), "embedded"))
    for report, cause in zip(reports, causes, strict=True):
        assert report.error.startswith(str(tmp_path / report.id)) and cause in report.error
    with pytest.raises(InputError, match=r"/a: reward/reward\.sh is missing"):
        load_tasks(str(tmp_path))
    with pytest.raises(InputError, match=r"no data_entry\.json"):
        load_tasks(str(tmp_path / "e/input_files"))


@pytest.mark.slow
def test_the_checker_arrives_last_and_gives_partial_credit(tmp_path):
    folder = make_folder(tmp_path, "a")
    assert play(folder, "test ! -e reward && cp input/é.txt out.txt").reward == 0.5
    assert play(folder, "touch out.txt", "done").reward == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "planting",
    [
        f"{FORGERY} > json.py",
        f"mkdir reward && {FORGERY} > reward/json.py",
        f"mkdir /tmp/r && ln -s /tmp/r reward && {FORGERY} > /tmp/r/json.py",
        "mkdir reward && ln -s /dev/null reward/check.py",
        f"d=$(python3 -m site --user-site); mkdir -p $d && {FORGERY} > $d/usercustomize.py",
    ],
)
def test_nothing_planted_reaches_the_checker(tmp_path, planting):
    assert play(make_folder(tmp_path, "a"), planting, "done").reward == 0.5


@pytest.mark.slow
def test_a_checker_that_cannot_run_is_an_error_in_a_check_and_zero_in_an_episode(tmp_path):
    broken = make_folder(tmp_path, "a", checker="import not_installed")
    make_folder(tmp_path, "b")
    first, second = asyncio.run(check_tasks(str(tmp_path), "bubblewrap"))
    assert "No module named 'not_installed'" in first.error
    assert second == TaskReport("b", untouched=0)
    verdict = play(broken, "touch out.txt")
    assert verdict.reward == 0 and "not_installed" in verdict.detail


@pytest.mark.slow
@pytest.mark.skipif("WHIFFLETREE_CLAWGYM" not in os.environ, reason="needs ClawGym's train folder")
def test_the_published_tasks_load_and_are_graded():
    spec = os.environ["WHIFFLETREE_CLAWGYM"]
    tasks = load_tasks(spec)
    assert len(tasks.train) + len(tasks.held_out) == 2000
    reports = asyncio.run(check_tasks(spec, "bubblewrap", limit=20))
    assert [report for report in reports if report.error or report.untouched >= 0.5] == []
