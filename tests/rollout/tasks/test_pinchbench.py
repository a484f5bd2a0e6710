import asyncio
import os

import pytest
from judges import judge, judged, marks

from whiffletree.proxy.chat import Message, ToolCall
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.execution.check_tasks import check_tasks
from whiffletree.rollout.tasks import load_tasks

FILES = """timeout_seconds: 45
workspace_files:
  - path: in/é.txt
    content: |
      one
  - {source: a b.bin, dest: copy.bin}
"""
BODY = """
## Prompt

Write out.txt, laid out as
```
## Title
```

## Automated Checks

```python
def grade(transcript, workspace_path):
    import csv, pathlib
    print("noise ```")
    names = {path.name for path in pathlib.Path(workspace_path).rglob("*")}
    parts = [part for event in transcript for part in event["message"]["content"]]
    return {
        "made": "out.txt" in names,
        "read": any(p["type"] == "toolCall" and p["params"]["path"] == "x" for p in parts),
        "result": any(event["message"]["role"] == "toolResult" for event in transcript),
        "saw_itself": "grade.py" in names,
        "note": "not a number",
    }
```

## LLM Judge Rubric

### Criterion 1: Tone (Weight: 75%)
Polite.
### Criterion 2: Length (Weight: 25%)
Short.
"""


def write_task(root, name, front="", body=BODY):
    for folder in ("tasks", "assets"):
        (root / folder).mkdir(exist_ok=True)
    (root / "assets/a b.bin").write_bytes(b"\0\r\n")
    path = root / f"tasks/task_{name}.md"
    path.write_text(f"---\nid: {name}\n{front}\n---\n{body}")
    return path


@pytest.mark.parametrize("saved", [bytes, lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n")])
def test_a_file_a_folder_or_the_repository_loads(tmp_path, saved):
    path = write_task(tmp_path, "a", FILES)
    path.write_bytes(saved(path.read_bytes()))
    (path.parent / "TASK_TEMPLATE.md").write_text("Not a task.")
    for spec in (path, path.parent, tmp_path):
        [task] = load_tasks(str(spec)).train
        assert task.prompt == "Write out.txt, laid out as\n```\n## Title\n```"
        assert task.files == {"in/é.txt": b"one\n", "copy.bin": b"\0\r\n"}
        assert task.needs_processes and task.steps[0].agent_seconds == 45


def test_tasks_that_cannot_run_are_left_out_by_name(tmp_path, caplog):
    write_task(tmp_path, "a")
    hybrid = write_task(tmp_path, "b", "grading_type: hybrid")
    write_task(tmp_path, "c", "multi_session: true")
    assert [task.id for task in load_tasks(str(tmp_path)).train] == ["a"]
    assert "task_b.md: hybrid needs a judge" in caplog.text
    assert "task_c.md: multi_session is not supported" in caplog.text
    with pytest.raises(InputError, match="--judge_url"):
        load_tasks(str(hybrid))


@pytest.mark.parametrize(
    ("front", "body", "cause"),
    [
        ("grading_type: manual", BODY, "grading_type"),
        ("a: [", BODY, "front matter"),
        ("", "## Notes", "## Prompt"),
        ("", "## Prompt\nHi.", "defines grade"),
        ("workspace_files: [{path: ../x, content: a}]", BODY, "inside the workspace"),
        ("workspace_files: [{dest: x, source: ../tasks/task_a.md}]", BODY, "must be relative"),
        ("workspace_files: [{dest: x, source: gone}]", BODY, "there is no file"),
        ("workspace_files: [{dest: x, source: link}]", BODY, "a link out of its folder"),
    ],
)
def test_a_broken_task_is_refused_in_one_line(tmp_path, front, body, cause):
    path = write_task(tmp_path, "a", front, body)
    (tmp_path / "assets/link").symlink_to(path)
    with pytest.raises(InputError, match=cause) as raised:
        load_tasks(str(path))
    assert str(raised.value).startswith(f"{path}: ") and "\n" not in str(raised.value)


def test_a_rubrics_headings_carry_the_weights(tmp_path):
    path = write_task(tmp_path, "a", "grading_type: llm_judge")
    verdict, [asked] = judged(path, lambda work: marks(1, 0.5))
    assert verdict.reward == 0.875 and "Polite." in asked.rubric


@pytest.mark.slow
def test_the_grader_reads_the_workspace_and_transcript_but_nothing_planted(tmp_path):
    forgery = b"import os; print(1.0, flush=True); os._exit(0)"
    files = {"out.txt": b"", "csv.py": forgery, ".verifier/json.py": forgery}
    calls = ToolCall("read", "{unparsed"), ToolCall("read", {"path": "x"})
    transcript = [Message("assistant", tool_calls=calls[1:]), Message("tool", "text")]
    path = write_task(tmp_path, "a")
    verdict, asked = judged(path, None, files, transcript=transcript, kind="bubblewrap")
    assert (verdict.reward, asked) == (0.75, []) and '"saw_itself": 0.0' in verdict.detail
    crashing = [Message("assistant", tool_calls=calls)]
    verdict, _ = judged(path, None, files, transcript=crashing, kind="bubblewrap")
    assert verdict.reward == 0 and "KeyError" in verdict.detail


@pytest.mark.slow
def test_a_hybrid_task_weighs_its_grader_against_its_judge(tmp_path):
    front = "grading_type: hybrid\ngrading_weights: {automated: 0.4, llm_judge: 0.6}"
    path = write_task(tmp_path, "a", front)
    verdict, _ = judged(path, lambda work: marks(1, 0), {"out.txt": b""}, kind="bubblewrap")
    assert verdict.reward == pytest.approx(0.4 * 0.25 + 0.6 * 0.75)


@pytest.mark.slow
@pytest.mark.skipif("WHIFFLETREE_PINCHBENCH" not in os.environ, reason="needs pinchbench/skill")
def test_the_published_tasks_load_and_are_graded():
    async def check():
        def reply(work):
            return marks(*[0] * asked[-1].rubric.count("\n## Criterion "))

        async with judge(reply) as (judging, asked):
            spec = os.environ["WHIFFLETREE_PINCHBENCH"]
            return await check_tasks(spec, "bubblewrap", judging=judging)

    reports = asyncio.run(check())
    print(*reports, sep="\n")
    errors = [report.error for report in reports if report.error]
    assert len(reports) - len(errors) >= 21
    assert all("multi_session" in error or "there is no file" in error for error in errors)
    assert all(report.untouched < 0.5 for report in reports if not report.error)
