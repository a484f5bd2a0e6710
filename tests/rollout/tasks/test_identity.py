import json
import random
import shutil

import pytest
from msgspec.structs import replace

from whiffletree.rollout.task import Task, Verdict
from whiffletree.rollout.tasks import load_tasks
from whiffletree.rollout.tasks.entries import hash_to_unit
from whiffletree.rollout.tasks.identity import content_digest, digest_of_all

LINE = {"id": "a", "prompt": "Add.", "files": {"x": "1"}, "expected_answer": "2"}


def load(folder, lines, **options):
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return load_tasks(str(folder / "t.jsonl"), **options)


def expecting(answer):
    async def verifier(sandbox, message):
        return Verdict(float(message == answer))

    return Task("a", "Add.", verifier)


@pytest.mark.parametrize(
    "edit",
    [
        {"prompt": "Add!"},
        {"files": {"x": "2"}},
        {"files": {"y": "1"}},
        {"expected_answer": "3"},
        {"verify": "true"},
    ],
)
def test_an_edit_under_the_same_id_changes_the_digest(tmp_path, edit):
    before, after = load(tmp_path, [LINE]).train, load(tmp_path, [LINE | edit]).train
    assert before[0].digest != after[0].digest and digest_of_all(before) != digest_of_all(after)


def test_an_id_and_a_reference_are_not_content(tmp_path):
    renamed = LINE | {"id": "b", "reference": "echo 2"}
    assert load(tmp_path, [LINE]).train[0].digest == load(tmp_path, [renamed]).train[0].digest


def test_the_data_in_a_closure_is_content():
    first, same, other = (content_digest(expecting(answer)) for answer in ("1", "1", "2"))
    assert first == same != other
    assert content_digest(replace(expecting("1"), lowest_reward=-1.0)) != first


def test_files_on_disk_count_by_what_they_hold_and_not_by_where(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/q.csv").write_text("question,answer,source_files\nSum?,3,n.txt")
    (tmp_path / "a/n.txt").write_text("1 2")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, moved = (load_tasks(f"{tmp_path}/{name}/q.csv").train[0].digest for name in "ab")
    (tmp_path / "b/n.txt").write_text("2 1")
    assert first == moved != load_tasks(f"{tmp_path}/b/q.csv").train[0].digest


@pytest.mark.parametrize("seed", range(5))
def test_equal_tasks_fall_on_one_side_and_only_they_move(tmp_path, seed):
    rng = random.Random(seed)
    lines = [
        LINE
        | {
            "id": f"{seed}-{n}",
            "prompt": rng.choice(["Add {}.", " Add\N{NO-BREAK SPACE} {}."]).format(question),
        }
        | rng.choice([{}] * 8 + [{"split": "train"}, {"split": "held_out"}])
        for n, question in enumerate(rng.choices(range(300), k=400))
    ]
    new, old = load(tmp_path, lines), load(tmp_path, lines, split_by_id=True)
    assert {task.id for task in old.held_out} == {
        line["id"]
        for line in lines
        if line.get("split", hash_to_unit(line["id"]) < 0.1) in ("held_out", True)
    }
    asked = {line["id"]: line["prompt"].split()[1] for line in lines}
    assert len(new.train) + len(new.held_out) == 400
    assert not {asked[t.id] for t in new.train} & {asked[t.id] for t in new.held_out}
    moved = {task.id for task in new.held_out} ^ {task.id for task in old.held_out}
    assert moved and all(list(asked.values()).count(asked[name]) > 1 for name in moved)


def test_digests_are_those_that_stored_runs_hold(tmp_path):
    (tmp_path / "q.csv").write_text("question,answer\nSum?,3")
    lines = [LINE | {"expected_files": {"y": "2", "x": None}, "verify": "true"}]
    sets = load(tmp_path, lines), load_tasks(f"{tmp_path}/q.csv"), load_tasks("builtin")
    sets += (load(tmp_path, [{"question": "Sum?", "answer": 3}]),)
    pinned = ["3a93bbf4", "2e66c18a", "550f32a6", "5b322e6c"]
    assert [digest_of_all(each.train)[:8] for each in sets] == pinned
