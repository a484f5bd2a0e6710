import asyncio
import contextlib
import os
import random
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from whiffletree.harness_space.actions import File, Python, Shell, perform
from whiffletree.harness_space.sandbox import FileError
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.execution.check_tasks import check_tasks
from whiffletree.rollout.sandboxes import open_sandbox
from whiffletree.rollout.tasks import load_tasks
from whiffletree.rollout.tasks.builtin.generator import FAMILIES
from whiffletree.rollout.tasks.builtin.scene import WORDS
from whiffletree.rollout.verifiers.grading import grade


def score(task, *actions):
    async def play():
        async with open_sandbox("embedded", task.files, task.workspace) as sandbox:
            for action in actions:
                assert (await perform(action, sandbox)).exit_code == 0
            return (await grade(task, sandbox, "")).reward

    return asyncio.run(play())


def kind_of(task):
    family, tier = task.id.split("-")[:2]
    return family, int(tier[-1])


def wording_of(task):
    return re.sub(rf"\b({'|'.join(WORDS)}|\d+|first|last)\b", "_", task.prompt)


def names_in(task):
    return frozenset(re.findall("[a-z]+", task.prompt)).intersection(WORDS)


def test_references_score_one_and_doing_nothing_scores_zero():
    reports = asyncio.run(check_tasks("builtin", "embedded"))
    assert len({kind_of(report) for report in reports}) == 4 * len(FAMILIES) == 64
    assert [r for r in reports if (r.untouched, r.reference, r.error) != (0, 1, None)] == []


@pytest.mark.slow
@pytest.mark.parametrize("tier", [1, 2, 4])  # Tier 4 opens with tier 3.
def test_references_solve_their_tasks_with_real_programs(tier):
    families = [name for name in FAMILIES if (name, tier) != ("json", 1) or shutil.which("jq")]
    spec = f"builtin:tier={tier},families={'+'.join(families)}"
    reports = asyncio.run(check_tasks(spec, "bubblewrap", limit=len(families)))
    assert [(r.untouched, r.reference) for r in reports] == [(0, 1)] * len(families)


def test_a_solution_that_stops_early_or_destroys_a_bystander_scores_zero():
    for task in load_tasks("builtin").train[:64]:
        bystander = next(iter(task.files))
        assert score(task, *task.reference[:-1]) == 0, task.id
        assert score(task, *task.reference, Shell(f"rm {bystander}")) == 0, task.id


def test_any_right_way_is_accepted_and_a_near_miss_is_not():
    task = load_tasks("builtin:tier=1,families=count").train[0]
    _, _, _, source, _, target = task.reference[0].command.split()
    count = task.files[source].count(b"\n")
    assert score(task, File("write", target, f"{count}")) == 1
    assert score(task, File("write", target, f"   {count}\r\n")) == 1
    assert score(task, File("write", target, f"{count + 1}\n")) == 0
    assert score(task, Shell(f"wc -l {source} > {target}")) == 0

    task = load_tasks("builtin:tier=1,families=sort").train[0]
    _, source, _, target = task.reference[0].command.split()
    assert score(
        task, File("write", target, "\n".join(sorted(task.files[source].decode().split())))
    )
    assert score(task, Shell(f"cp {source} {target}")) == 0

    task = load_tasks("builtin:tier=1,families=move").train[0]
    assert score(task, Shell(task.reference[0].command.replace("mv", "cp", 1))) == 0


def test_tier_one_is_a_short_sentence_and_one_plain_command():
    tasks = load_tasks("builtin:tier=1").train[: 40 * len(FAMILIES)]
    for task in tasks:
        (step,) = task.reference
        assert len(task.prompt.split()) <= 15 and ". " not in task.prompt
        assert not set(step.command) & set('"\\')
    phrasings = Counter(kind for kind, _ in {(kind_of(task), wording_of(task)) for task in tasks})
    assert list(phrasings.values()) == [4] * len(FAMILIES)


def test_steps_grow_with_the_tier_and_use_every_action():
    tasks = load_tasks("builtin").train[:256]
    steps = {(kind_of(task)[1], len(task.reference)) for task in tasks}
    assert steps == {(1, 1), (2, 2), (3, 3), (3, 4), (4, 9), (4, 10)}
    assert {type(step) for task in tasks for step in task.reference} == {Shell, File, Python}


def test_no_rephrasing_of_a_held_out_task_is_trained_on_under_any_seed():
    spec = "builtin:tier=1,families=delete+folders+create"  # These have the fewest prompts.
    held_out = {names_in(task) for task in load_tasks(spec).held_out[:300]}
    trained = {names_in(task) for task in load_tasks(f"{spec},seed=7").train[:1500]}
    assert len(held_out) > 100 and not held_out & trained


def test_no_word_contains_another():
    assert [(a, b) for a in WORDS for b in WORDS if a in b] == [(word, word) for word in WORDS]


def test_every_prefix_is_balanced():
    tasks = load_tasks("builtin:tier=1-3,families=copy+sort+json").train[:27]
    for length in range(3, 28):
        families = Counter(kind_of(task)[0] for task in tasks[:length])
        assert len(families) == 3 and max(families.values()) - min(families.values()) <= 1
    assert list(Counter(map(kind_of, tasks)).values()) == [3] * 9


def test_tasks_depend_on_the_spec_alone():
    code = "from whiffletree.rollout.tasks import *; print(load_tasks('builtin').held_out[:64])"
    elsewhere = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "5"}, text=True
    )
    tasks = load_tasks("builtin").held_out
    assert elsewhere.strip() == str(tasks[:64])
    assert tasks[-1] == tasks[len(tasks) - 1]
    assert load_tasks("builtin:seed=1").held_out[0].prompt != tasks[0].prompt
    with pytest.raises(IndexError):
        tasks[len(tasks)]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("bultin", "did you mean 'builtin'"),
        ("bultin:tier=1", "did you mean 'builtin'"),
        ("builtin:tiers=1", "did you mean 'tier'"),
        ("builtin:families=copy+srot", "did you mean 'sort'"),
        ("builtin:families=copy,sort", r"join several values with \+"),
        ("builtin:tier=1,tier=2", "given twice"),
        ("builtin:tier=5", "from 1 to 4"),
        ("builtin:tier=3-1", "from 1 to 4"),
        ("builtin:seed=x", "whole number"),
    ],
)
def test_a_bad_spec_names_its_cause(spec, message):
    with pytest.raises(InputError, match=f"^{re.escape(spec)}: .*{message}"):
        load_tasks(spec)


def test_noise_never_raises_a_score():
    rng, tasks = random.Random(0), load_tasks("builtin").train

    async def play(task, steps):
        async with open_sandbox("embedded", task.files) as sandbox:
            for action in task.reference[:steps]:
                await perform(action, sandbox)
            before = (await grade(task, sandbox, "")).reward
            path = rng.choice(sorted(task.verifier.paths))
            noise = bytes(rng.choices(b"ab 01\n\x00\xff", k=rng.choice([1, 50, 10**5]))) + b"!"
            with contextlib.suppress(FileError):
                await sandbox.write(path, await sandbox.read(path) + noise)
            return before, await grade(task, sandbox, "Score: 1")

    for task in (tasks[rng.randrange(len(tasks))] for _ in range(40)):
        before, after = asyncio.run(play(task, rng.randint(0, len(task.reference))))
        assert after.reward in (0, 1) and after.reward <= before and not after.broken, task.id
