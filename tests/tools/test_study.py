"""The study's plan, its refusals, and the whole of one on the tiny model."""

import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from support import Silent

from whiffletree.engine.jobs import study as study_job
from whiffletree.engine.jobs.study import run_study
from whiffletree.engine.jobs.study_digests import files_digests
from whiffletree.engine.jobs.study_plan import StudyConfig, plan_seed
from whiffletree.engine.runtime.preflight import checked_tasks, harnesses_of
from whiffletree.proxy.errors import InputError, Stopped
from whiffletree.rollout.eval.reports import StoredEvaluation
from whiffletree.rollout.eval.study.results import read_study, write_study
from whiffletree.rollout.execution.assignment import training_jobs
from whiffletree.rollout.store.run_folder import RunFolder, flattened
from whiffletree.rollout.tasks import load_tasks
from whiffletree.rollout.tasks.entries import hash_to_unit
from whiffletree.tools.flags import parse
from whiffletree.tools.study import main


def silent(part):
    return Silent()


@pytest.mark.parametrize(
    ("preset", "shown", "outside"), [("study", "train", 7), ("study_qwen3_4b", "00000", 200)]
)
def test_the_arms_share_a_start_and_their_tasks_and_differ_only_in_harnesses(
    preset, shown, outside
):
    plan = plan_seed(parse(StudyConfig, [f"--config={preset}"]), 2)
    parts = {part.name.removeprefix("seed-2/"): part.settings for part in plan.parts}
    start, arms = parts["warm_start"], (parts["single"], parts["multi"])
    assert (start.harnesses, start.steps, start.seed) == (shown, 0, 2)
    single, multi = map(flattened, arms)
    assert {name for name in single if single[name] != multi[name]} == {"harnesses", "run_dir"}
    assert (single["model"], single["warm_start_steps"]) == (f"{start.run_dir}/export", 0)
    met = []
    for arm in arms:
        through = harnesses_of("harnesses", arm.harnesses, arm)
        jobs = [training_jobs(range(999), through, arm.assignment, 2, n) for n in (1, 2, 3)]
        met.append([job.task for step in jobs for job in step])
    assert met[0] == met[1]
    cli = parts["multi-in-claude-code"]
    assert (cli.policy.model, cli.eval_episodes) == (f"{multi['run_dir']}/export", outside)
    assert cli.rollouts.sandbox != "embedded"
    assert list(plan.shards) == ["held_out", "base", "claude-code", "mini-swe-agent"]


@pytest.mark.parametrize("mix", ["claude-code,codex,mini-swe-agent", "claude-code,openclaw"])
def test_the_cli_study_starts_and_compares_in_whichever_mix_it_is_given(mix):
    plan = plan_seed(parse(StudyConfig, ["--config=study_cli", f"--harnesses={mix}"]), 2)
    parts = {part.name.removeprefix("seed-2/"): part.settings for part in plan.parts}
    assert parts["warm_start"].harnesses == parts["single-in-mix"].eval_harnesses == mix
    single, multi = flattened(parts["single"]), flattened(parts["multi"])
    assert {name for name in single if single[name] != multi[name]} == {"harnesses", "run_dir"}
    assert (single["harnesses"], list(plan.shards)) == ("claude-code", ["mix", "opencode"])


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--outside_harnesses=codex", "whiffletree install --harnesses=codex"),
        ("--outside_harnesses=01111", "01111 would be seen in training"),
        ("--warm_start_harnesses=02112", "02112 would be seen in training"),
        ("--eval_harnesses=01111,02112", "01111 would be seen in training; name only unseen"),
        ("--base_harness=train", "names 18 harnesses"),
        ("--harnesses=00000", "needs more than the base"),
        ("--max_replacements=1", "sample unequally"),
        ("--coordinator=auto", "not in a pod"),
    ],
)
def test_a_study_that_cannot_be_fair_or_finish_is_refused_before_it_starts(
    tmp_path, monkeypatch, flag, cause
):
    monkeypatch.setenv("WHIFFLETREE_CLIS", str(tmp_path))
    flags = "--config=smoke", f"--run_dir={tmp_path}/study", "--outside_harnesses=", flag
    with pytest.raises(InputError, match=cause):
        run_study(parse(StudyConfig, flags), silent)
    assert not (tmp_path / "study").exists()


@pytest.fixture
def go_on(tmp_path, monkeypatch):
    """Takes a study one part further, with no training. Gives the ids that the part held out."""
    lines = [{"id": f"t{n}", "prompt": f"Say {n // 2}.", "expected_answer": "a"} for n in range(60)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = "--config=smoke", f"--run_dir={tmp_path}/study", f"--tasks={tmp_path}/t.jsonl"
    flags += "--outside_harnesses=", "--warm_start_steps=0"

    def run(meanwhile=lambda: None, *more):
        held_out = []

        def one_part(part, progress):
            if held_out:
                raise Stopped
            with RunFolder(part.settings.run_dir).claimed(
                "train" if part.trains else "evaluate", {}, ()
            ):
                pass
            held_out.extend(task.id for task in checked_tasks(part.settings, []).held_out)
            meanwhile()

        monkeypatch.setattr(study_job, "_run", one_part)
        with pytest.raises(Stopped):
            run_study(parse(StudyConfig, [*flags, *more]), silent)
        return held_out

    return run


def swap(path, before, after):
    text = path.read_text()
    assert before in text
    path.write_text(text.replace(before, after, 1))


def test_tasks_edited_under_their_ids_stop_a_study_and_refuse_its_resume(go_on, tmp_path):
    with pytest.raises(InputError, match="changed while the study ran"):
        go_on(lambda: swap(tmp_path / "t.jsonl", '"a"', '"b"'))
    with pytest.raises(InputError, match="holds a study with other tasks"):
        go_on()
    swap(tmp_path / "t.jsonl", '"b"', '"a"')
    assert go_on()


def test_a_study_refuses_to_pool_two_versions_of_a_harness(go_on, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "docs/examples/harness.py", code := tmp_path / "h.py")
    flag, text = f"--base_harness={code}:HARNESS", code.read_text()
    with pytest.raises(InputError, match=r"h\.py: changed while the study ran"):
        go_on(lambda: code.write_text(text + "MORE = 1\n"), flag)
    with pytest.raises(InputError, match=r"holds a study with another version of .*h\.py"):
        go_on(lambda: None, flag)
    code.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert go_on(lambda: None, flag)


def test_a_clis_digest_follows_what_it_runs_and_not_what_it_is_given_room_for(tmp_path):
    def digests(lines):
        (path := tmp_path / "a.toml").write_text(f'id = "a"\ncommand = "a"\n{lines}')
        return files_digests(parse(StudyConfig, ["--config=smoke", f"--harnesses={path}"]))["a"]

    assert digests("") == digests("# A note.\nmemory_mb = 9\n[small]")
    assert len({*map(digests, ["", 'version = "2"', '[small]\narguments = "-v"'])}) == 3


@pytest.mark.parametrize("change", [{"loss": "cispo"}, {"advantage": "leave_one_out"}])
def test_a_study_stored_without_an_objective_cannot_go_on_with_another(change, tmp_path):
    stored = read_study(Path(__file__).parents[1] / "data/study")
    assert stored.finished_parts and not change.keys() & stored.protocol.keys()
    write_study(tmp_path, stored)
    usual = stored.protocol | {"loss": "clipped", "advantage": "standardised"}
    assert study_job._taken_up(RunFolder(tmp_path), replace(stored, protocol=usual)) == stored
    with pytest.raises(InputError, match=f"holds a study with --{next(iter(change))}="):
        study_job._taken_up(RunFolder(tmp_path), replace(stored, protocol=usual | change))


def test_a_study_without_a_digest_goes_by_ids_once_and_keeps_its_split(
    go_on, tmp_path, monkeypatch
):
    monkeypatch.setattr(study_job.log, "warning", (said := []).append)
    (folder := tmp_path / "study").mkdir()
    (folder / "run.json").write_text('{"format_version": 1, "verb": "study", "settings": {}}')
    by_id = [f"t{n}" for n in range(60) if hash_to_unit(f"t{n}") < 0.1]
    assert go_on() == by_id != [task.id for task in load_tasks(f"{tmp_path}/t.jsonl").held_out]
    stored = json.loads((folder / "study.json").read_bytes())
    del stored["content_sha256"]
    (folder / "study.json").write_text(json.dumps(stored))
    assert go_on() == go_on() == by_id
    assert len(said) == 1 and "goes by their ids" in said[0]
    swap(tmp_path / "t.jsonl", '"a"', '"b"')
    with pytest.raises(InputError, match="holds a study with other tasks"):
        go_on()


# An untrained model passes about half of these, so no two rates need agree.
TASKS = """
from whiffletree.rollout.task import Task
from whiffletree.rollout.task import TaskSet
from whiffletree.rollout.task import Verdict

async def is_odd(sandbox, last_message):
    return Verdict(len(last_message) % 2)

def tasks():
    made = [Task(f"t{n}", f"Say {n}.", is_odd, reference=()) for n in range(12)]
    return TaskSet(made[:6], made[6:])
"""


class StopsInTheSecondSeed(Silent):
    steps = 0

    def stepped(self, stage, total, metrics):
        self.steps += stage == "grpo"
        if self.steps == 5:  # of two arms of two steps in each seed
            raise Stopped


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_stopped_study_reports_its_finished_seed_and_resumes_without_redoing_it(tmp_path, capsys):
    folder = tmp_path / "a study é"
    (tmp_path / "odd.py").write_text(TASKS)
    flags = ["--config=smoke", f"--run_dir={folder}", f"--tasks={tmp_path}/odd.py:tasks"]
    flags += "--mesh=data=1", "--seeds=2", "--steps=2", "--groups_per_step=1", "--group_size=6"
    flags += "--eval_episodes=6", "--base_episodes=5", "--outside_harnesses=", "--max_turns=1"
    flags += "--harnesses=10000,00200", "--eval_harnesses=00100,20000", "--max_reply_tokens=8"
    flags += "--warm_start_steps=1", "--demonstrations_per_step=1", "--temperature=1.5"
    stopping = StopsInTheSecondSeed()
    with pytest.raises(Stopped):
        run_study(parse(StudyConfig, flags), lambda _: stopping)
    main([*flags, "--so_far"])
    assert capsys.readouterr().out.startswith("Partial study: 1 of 2 seeds finished")
    assert "Partial study" in (folder / "study.svg").read_text()
    finished = written(folder / "seed-0") | written(folder / "seed-1/warm_start")
    copy = tmp_path / "copy"
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("seed-?"))
    with pytest.raises(InputError, match=r"holds a study with --steps=2 \(now 3\)"):
        run_study(parse(StudyConfig, [*flags, "--steps=3"]), silent)

    main([*flags, "--concurrency=64", "--json"])
    printed = capsys.readouterr()
    study = json.loads(printed.out)
    assert "] seed-1/multi-in-base: pass@1 " in printed.err
    assert study == json.loads((folder / "study.json").read_bytes())
    assert finished == written(folder / "seed-0") | written(folder / "seed-1/warm_start")
    assert study["finished_seeds"] == [0, 1]
    assert not list(folder.glob("*/*/checkpoints"))
    reports = {
        name: StoredEvaluation(f"{folder}/{name}").report() for name in study["finished_parts"]
    }
    for where, part in ("held_out", "{}"), ("base", "{}-in-base"):
        for arm in "single", "multi":
            own = [reports[f"seed-{n}/{part.format(arm)}"].pass_at_1 for n in (0, 1)]
            assert study["outcomes"][where]["pass_at_1"][arm]["by_seed"] == pytest.approx(own)
    start = study["outcomes"]["base"]["pass_at_1"]["warm_start"]
    own = [reports[f"seed-{n}/warm_start"].pass_at_1 for n in (0, 1)]
    assert start["by_seed"] == pytest.approx(own)
    assert 0 < start["mean"] < 1
    single, multi = (RunFolder(folder / "seed-1" / arm) for arm in ("single", "multi"))
    assert [len(arm.metrics.read()) for arm in (single, multi)] == [2, 2]
    assert single.evaluations.read()[0] == multi.evaluations.read()[0]  # the same start

    shutil.copy(copy / "seed-0.jsonl", copy / "seed-1.jsonl")  # as if left by another study
    main([*flags, f"--run_dir={copy}", "--json"])  # from the results alone
    assert json.loads(capsys.readouterr().out) == study
    assert not (copy / "seed-0").exists()
    whole = (copy / "seed-0.jsonl").read_bytes()
    (copy / "seed-0.jsonl").write_bytes(b"".join(whole.splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match="one was cut short or edited"):
        run_study(parse(StudyConfig, [*flags, f"--run_dir={copy}"]), silent)
    (copy / "seed-0.jsonl").unlink()
    with pytest.raises(InputError, match=r"seed-0\.jsonl: is missing"):
        run_study(parse(StudyConfig, [*flags, f"--run_dir={copy}"]), silent)
    (folder / "seed-0.jsonl").unlink()  # as in a study of release 0.1.0
    main(flags)
    assert (folder / "seed-0.jsonl").read_bytes() == whole


@pytest.mark.slow
def test_a_study_compares_its_arms_in_each_harness_of_the_mix(tmp_path):
    (tmp_path / "odd.py").write_text(TASKS)
    flags = ["--config=smoke", f"--run_dir={tmp_path}/study", f"--tasks={tmp_path}/odd.py:tasks"]
    flags += "--mesh=data=1", "--seeds=1", "--steps=1", "--groups_per_step=1", "--group_size=6"
    flags += "--eval_episodes=6", "--outside_harnesses=20000", "--max_turns=1"
    flags += "--harnesses=00000,00200", "--eval_harnesses=00200,00000", "--max_reply_tokens=8"
    flags += "--warm_start_steps=1", "--demonstrations_per_step=1", "--temperature=1.5"
    study = run_study(parse(StudyConfig, flags), silent)
    sizes = [(where, each.tasks) for where, each in study.outcomes.items()]
    assert sizes == [("mix", 6), ("00000", 3), ("00200", 3), ("20000", 3)]
    for model in "warm_start", "single", "multi":
        assert not RunFolder(tmp_path / "study/seed-0" / model).evaluations.read()
        report = StoredEvaluation(f"{tmp_path}/study/seed-0/{model}-in-mix").report()
        for where, own in {"mix": report, **report.harnesses}.items():
            assert study.outcomes[where].pass_at_1[model].mean == pytest.approx(own.pass_at_1)
