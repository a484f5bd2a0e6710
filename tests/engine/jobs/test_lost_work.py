"""Whatever is done to a run, and in whatever order, its models, logs and the user's files stay."""

import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import runs
from full_disk import on_a_small_disk
from runs import BRIEF, BRIEF_TRAINING, brief, contents, exported
from safetensors.numpy import load_file
from support import COMMAND, Silent, read_lines

from whiffletree.engine.config import EvalConfig, TrainConfig
from whiffletree.engine.jobs import train as train_job
from whiffletree.engine.jobs.evaluate import evaluate
from whiffletree.engine.jobs.train import train
from whiffletree.engine.runtime import evaluator, resume
from whiffletree.engine.runtime.export import export_run
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.eval.reports import StoredEvaluation
from whiffletree.rollout.filesystem import COMMITTED
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.rollout.store.saved_models import saved_steps
from whiffletree.tools import export as export_verb
from whiffletree.tools.flags import parse

unpack = runs.unpack


@pytest.fixture
def run(unpack):
    unpack("run_with_shards_2")
    return RunFolder("run")


class Killed(BaseException):
    """Nothing handles it, so nothing is saved on the way out."""


class At(Silent):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def stepped(self, stage, total, metrics):
        if metrics["step"] == self.step:
            self.act()


def kill():
    raise Killed


def step_of(folder):
    return json.loads(Path(folder, "whiffletree.json").read_text())["step"]


def test_the_best_and_each_finished_model_outlive_pruning(run, monkeypatch, capsys):
    def scored(stage, step, *rest):
        rate = {2: 0.5, 4: 0.9}.get(step, 0.1)
        return evaluator.replace(real(stage, step, *rest), pass_at_1=rate)

    real = evaluator.evaluation
    monkeypatch.setattr(evaluator, "evaluation", scored)
    flags = "--eval_episodes=2", "--eval_every=2", "--keep_checkpoints=1"
    brief(*flags, "--steps=3")
    third = exported(run.path)
    brief(*flags, "--steps=7")
    assert saved_steps(run.checkpoints) == [3, 4, 7]
    for step in "3", "best":
        export_verb.main(["--run_dir=run", f"--step={step}", f"--out={step}"])
    assert [step_of(each) for each in ("3", "best", run.export)] == [3, 4, 7]
    assert "Step 4 is in" in capsys.readouterr().out
    np.testing.assert_equal(load_file("3/model.safetensors"), third)
    with pytest.raises(InputError, match="no such checkpoint; the run has 3, 4, 7"):
        export_run(run, run.export, "float32", step=2)


def test_a_refusal_or_a_finished_run_without_checkpoints_touches_nothing(run):
    brief("--steps=2")
    before = contents(run.path)
    with pytest.raises(InputError, match="already done 2"):
        brief("--steps=1")
    assert contents(run.path) == before
    shutil.rmtree(run.checkpoints)
    before = contents(run.path)
    brief("--steps=2")
    for flag, cause in ("--steps=3", "is gone; train on with --model"), ("--seed=1", "now 1"):
        with pytest.raises(InputError, match=cause):
            brief("--steps=2", flag)
    assert contents(run.path) == before


@pytest.mark.parametrize("edited", "ad")  # one is trained on, and the other is held out
def test_tasks_edited_under_the_same_ids_are_refused(run, edited):
    brief("--steps=1")
    before, source = contents(run.path), Path("tasks.py")
    prompt = f'"Say " + name * (1 + (name == "{edited}")) + "."'
    source.write_text(source.read_text().replace('f"Say {name}."', prompt))
    with pytest.raises(InputError, match="other tasks"):
        brief("--steps=2")
    assert contents(run.path) == before


@pytest.mark.slow
def test_a_finished_model_with_no_checkpoint_is_not_written_over(run):
    brief("--steps=1")
    first = exported(run.path)
    with pytest.raises(Killed):
        brief("--steps=4", "--checkpoint_every=1", progress=At(4, kill))
    shutil.move(run.checkpoints, "elsewhere")
    with pytest.raises(InputError, match="is gone"):
        brief("--steps=4")
    shutil.copytree("elsewhere/3", run.checkpoints / "3")
    brief("--steps=4")
    assert step_of(run.export) == 4
    np.testing.assert_equal(load_file(run.path / "export-step-1/model.safetensors"), first)


def test_an_evaluation_of_a_discarded_step_is_gone(run):
    flags = "--steps=3", "--eval_episodes=2", "--checkpoint_every=1"
    with pytest.raises(Killed):
        brief(*flags, "--eval_every=2", progress=At(3, kill))
    assert StoredEvaluation("run").subject() == "stage step, step 2"
    shutil.rmtree(run.checkpoints / "2")
    with pytest.raises(Killed):
        brief(*flags, progress=At(2, kill))
    assert StoredEvaluation("run").subject() == "stage base, step 0"
    assert [line["stage"] for line in run.evaluations.read()] == ["base"]


def test_a_young_run_whose_checkpoints_were_deleted_starts_over_and_keeps_its_lines(
    run, monkeypatch
):
    monkeypatch.setattr(resume.log, "warning", lambda text, *more: said.append(text % more))
    flags, said = ("--steps=4", "--eval_episodes=2", "--eval_every=2", "--checkpoint_every=2"), []
    with pytest.raises(Killed):
        brief(*flags, progress=At(3, kill))
    metrics, (base, second) = run.metrics.read(), run.evaluations.read()
    assert (len(metrics), saved_steps(run.checkpoints), said) == (3, [2], [])
    shutil.rmtree(run.checkpoints)
    with pytest.raises(Killed):
        brief(*flags, progress=At(1, kill))
    assert "none of its 3 steps has a checkpoint" in said[0]
    assert run.evaluations.read() == [base]
    metrics += run.metrics.read()
    brief(*flags)
    assert [line["step"] for line in run.metrics.read()] == [1, 2, 3, 4]
    assert read_lines(run.path / "discarded-metrics.jsonl") == metrics
    assert read_lines(run.path / "discarded-evaluations.jsonl") == [second]


def test_bad_input_saves_the_last_step_but_never_an_update_that_was_refused(run, monkeypatch):
    def refuse(step=2, *rest):
        if step == 2:
            raise InputError("refused")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="refused"):
        patch.setattr(train_job, "check_same_network", refuse)
        brief("--steps=3")
    assert saved_steps(run.checkpoints) == []
    with pytest.raises(InputError, match="refused"):
        brief("--steps=3", progress=At(1, refuse))
    assert saved_steps(run.checkpoints) == [1]


@pytest.mark.parametrize(("presses", "saved"), [(1, [2]), (2, [])])
def test_the_first_ctrl_c_saves_and_a_second_does_not_wait(run, presses, saved):
    def press():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        brief("--steps=9", progress=At(2, press))
    assert saved_steps(run.checkpoints) == saved


@pytest.mark.slow
def test_a_killed_warm_start_goes_on_from_its_checkpoint(tmp_path):
    def warm(name, progress):
        flags = "--config=smoke", "--mesh=data=1", "--eval_episodes=0", "--steps=0"
        train(
            parse(TrainConfig, [*flags, "--warm_start_steps=22", f"--run_dir={tmp_path / name}"]),
            progress,
        )

    with pytest.raises(Killed):
        warm("killed", At(21, kill))
    warm("killed", At(20, kill))  # which it does not come to again
    warm("whole", Silent())
    np.testing.assert_equal(exported(tmp_path / "killed"), exported(tmp_path / "whole"))


@pytest.mark.slow
def test_ctrl_c_at_a_terminal_exits_with_130_and_loses_no_step(run):
    command = [*COMMAND, "train", *BRIEF_TRAINING, "--steps=9999", "--checkpoint_every=9999"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        next(line for line in process.stderr if "grpo 2/" in line)
        os.killpg(process.pid, signal.SIGINT)
        log = process.stderr.read()
    assert (process.returncode, "Traceback" in log) == (130, False), log
    assert saved_steps(run.checkpoints) == [len(run.metrics.read())]


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_a_save_that_never_ends(run):
    Path("stuck.py").write_text(
        "import sys, threading\n"
        "from whiffletree.engine.trainer.checkpoints import Checkpoints\n"
        "from tasks import tasks\n"
        "def hang(*arguments):\n"
        "    print('stuck', file=sys.stderr, flush=True)\n"
        "    threading.Event().wait()\n"
        "Checkpoints._finish = hang\n"
    )
    command = [*COMMAND, "train", *BRIEF_TRAINING, "--tasks=stuck.py:tasks", "--steps=9999"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for awaited in "grpo 1/", "stuck":
                next(line for line in process.stderr if awaited in line)
                process.send_signal(signal.SIGINT)
            assert (process.wait(120), "Traceback" in process.stderr.read()) == (130, False)
        finally:
            process.kill()


@pytest.mark.slow
def test_an_export_fills_an_empty_mount_point(run, tmp_path):
    (out := tmp_path / "disk").mkdir()
    command = *COMMAND, "export", "--run_dir=run_with_shards_2", f"--out={out}"
    script = f'mkdir {out}/lost+found && "$@" && ls -A {out}'
    done = on_a_small_disk(out, "2m", "sh", "-c", script, "sh", *command)
    assert {"config.json", "lost+found", "model.safetensors"} <= set(done.stdout.split()), done


@pytest.mark.slow
def test_a_lora_run_exports_after_it_and_its_base_have_moved(run, tmp_path, monkeypatch):
    brief("--steps=1", "--lora_rank=2")
    merged = exported(run.path)
    (moved := tmp_path / "moved").mkdir()
    for name in "run", "tiny_model":
        shutil.move(name, moved)
    with pytest.raises(InputError, match="name it with --base_model"):
        export_run(run := RunFolder("moved/run"), tmp_path / "a", "float32")
    export_verb.main(["--run_dir=moved/run", "--out=a", "--base_model=moved/tiny_model"])
    monkeypatch.chdir(moved)
    export_run(run, tmp_path / "b", "float32")
    for name in "ab":
        np.testing.assert_equal(load_file(tmp_path / name / "model.safetensors"), merged)
    export_run(run, run.export, "float32", "adapter")
    config = json.loads((run.export / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(moved / "tiny_model")
    assert not {"config.json", "model.safetensors"} & set(os.listdir(run.export))


class History:
    """Acts on a run at random, and remembers what must never be lost."""

    def __init__(self, run, seed):
        self.run, self.rng, self.steps = run, random.Random(seed), 0
        self.finished, self.files, self.lines = {}, {}, {}

    def train(self, more=1, progress=None):
        self.steps += more * self.rng.randint(1, 3)
        every = (f"--{name}_every={self.rng.randint(1, 3)}" for name in ("eval", "checkpoint"))
        flags = f"--steps={self.steps}", "--eval_episodes=2", "--keep_checkpoints=1", *every
        brief(*flags, progress=progress)
        self.finished.setdefault(self.steps, exported(self.run.path))
        np.testing.assert_equal(exported(self.run.path), self.finished[self.steps])

    def resume(self):
        self.train(more=0)

    def kill(self):
        self.steps += 3
        with pytest.raises(Killed):
            self.train(0, At(self.steps - self.rng.randrange(3), kill))
        *earlier, last = saved_steps(self.run.checkpoints)
        if earlier and last > self.safe and self.rng.random() < 0.5:  # it was being written
            (self.run.checkpoints / str(last) / COMMITTED).unlink()

    def evaluate(self):
        flags = [*BRIEF, "--model=run", "--eval_episodes=2"]
        evaluate(parse(EvalConfig, [*flags, f"--run_dir=e{self.rng.random()}"]), Silent())
        with pytest.raises(InputError, match="holds a run of `train`"):
            evaluate(parse(EvalConfig, [*flags, "--model=tiny_model", "--run_dir=run"]), Silent())

    def export(self):
        step = self.rng.choice(["best", "latest", *self.finished])
        assert export_run(self.run, self.run.export, "float32", step=step) == step_of("run/export")

    def write(self):
        for folder in "", "export", "export/.git", "checkpoints", "shards", "model":
            path = self.run.path / folder / self.rng.choice(["README.md", "HEAD", "7.txt"])
            path.parent.mkdir(exist_ok=True)
            path.write_text(self.files.setdefault(path, str(self.rng.random())))

    def check(self):
        saved = saved_steps(self.run.checkpoints)
        assert set(self.finished) <= set(saved)
        assert {path: path.read_text() for path in self.files} == self.files
        self.safe = saved[-1]
        for log in self.run.metrics, self.run.evaluations:
            lines, before = log.read(), self.lines.get(log.path, [])
            assert lines[: len(before)] == before
            self.lines[log.path] = [line for line in lines if line["step"] <= self.safe]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_commands_loses_a_finished_model_a_log_line_or_a_users_file(run, seed):
    history = History(run, seed)
    acts = ["train", "kill", "resume", "evaluate", "export", "write"] * 2
    for act in "train", *history.rng.sample(acts, len(acts)), "resume":
        getattr(history, act)()
        history.check()
    assert [line["step"] for line in run.metrics.read()] == list(range(1, history.steps + 1))
    for step, weights in history.finished.items():
        export_run(run, run.export, "float32", step=step)
        np.testing.assert_equal(exported(run.path), weights)
