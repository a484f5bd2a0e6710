"""`smoke`, stopped at seeded moments, ends as if it had never been stopped."""

import os
import random
import signal
import subprocess
import time

import numpy as np
import pytest
from runs import exported, untimed
from support import COMMAND, read_lines

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("WHIFFLETREE_KILLS", "3"))
# A moment is a line of the log and a delay after it, so that it falls alike on any machine.
LINES = (
    *("grpo 2/4", "warm start 60/60", "final:", "grpo 1/4", "warm_start:", "grpo 4/4"),
    *("grpo 3/4", "tiny in", "base:", "warm start 30/60"),
)


def start(folder, *flags):
    command = [*COMMAND, "train", "--config=smoke", f"--run_dir={folder}", *flags]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def stop(folder, line, delay, how, *flags):
    """The log and the exit status."""
    log = ""
    with start(folder, *flags) as process:
        while line not in log:
            log += next(process.stderr)
        time.sleep(delay)
        process.send_signal(how)
        return log + process.stderr.read(), process.wait()


def finish_and_compare(folder, uninterrupted):
    with start(folder) as process:
        log = process.stderr.read()
    assert process.returncode == 0, log
    assert untimed(folder) == untimed(uninterrupted)
    evaluations = [read_lines(each / "evaluations.jsonl") for each in (folder, uninterrupted)]
    assert evaluations[0] == evaluations[1]
    np.testing.assert_equal(exported(folder), exported(uninterrupted))
    return log


@pytest.mark.parametrize("seed", range(KILLS))
def test_after_sigkill_the_same_command_resumes(smoke_run, tmp_path, seed):
    line = LINES[seed % len(LINES)]
    delay = random.Random(seed).uniform(0, 0.1 if line == "final:" else 0.6)
    assert stop(tmp_path, line, delay, signal.SIGKILL)[1] == -signal.SIGKILL
    finish_and_compare(tmp_path, smoke_run[0])


def test_sigterm_checkpoints_in_the_warm_start_and_between_steps(smoke_run, tmp_path):
    for line in "warm start 30/60", "grpo 1/4":
        log, status = stop(tmp_path, line, 0, signal.SIGTERM, "--checkpoint_every=99")
        assert (status, "stopped by SIGTERM" in log, "Traceback" in log) == (143, True, False)
    assert "Resuming the warm start" in log
    assert "warm start 30/60" not in log
    done = len(untimed(tmp_path))
    assert f"Resuming after step {done}" in finish_and_compare(tmp_path, smoke_run[0])
