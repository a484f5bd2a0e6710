"""What one episode scores, and what it costs, does not grow with the others."""

import asyncio
import os
import time
import tracemalloc
from contextlib import AsyncExitStack
from contextvars import Context
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import Speaker, tool_call

from whiffletree.harness_space.sandbox import Limits
from whiffletree.harness_space.space import STANDARD
from whiffletree.proxy import clock
from whiffletree.rollout.execution.runner import Job, RolloutConfig, Runner
from whiffletree.rollout.sandboxes import embedded, open_sandbox, waiting
from whiffletree.rollout.sandboxes.supervisor import Stopwatch
from whiffletree.rollout.task import Task, Verdict
from whiffletree.rollout.tasks.entries import FilesOnDisk
from whiffletree.rollout.verifiers.commands import run_checker
from whiffletree.rollout.verifiers.files import Absent, ExpectedWorkspace, Lines, Unchanged
from whiffletree.rollout.verifiers.grading import grade

MIB = 2**20


@pytest.fixture
def pass_a_day(monkeypatch):
    """Moves the clocks of agents and verifiers, and lets each see it."""
    skipped = []
    now = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped))
    monkeypatch.setattr(clock, "time", now)
    monkeypatch.setattr(embedded, "_MOST_WORKERS", 2)
    clocks, create = [], clock.Clock.__init__
    monkeypatch.setattr(clock.Clock, "__init__", lambda c, s: clocks.append(c) or create(c, s))

    async def pass_a_day():
        skipped.append(86400)
        for each in clocks:
            each._shortened.set()
        for _ in range(20):
            await asyncio.sleep(0)

    return pass_a_day


async def until_queued(count):
    slots = embedded._worker_slots(asyncio.get_running_loop())
    while len(slots._waiters or ()) < count:
        await asyncio.sleep(0.01)


async def hang(sandbox):
    await sandbox.run("sleep 999", seconds=999)


def test_128_right_episodes_score_the_same_alone_and_beside_100_that_hang(pass_a_day):
    async def verify(sandbox, last_message):
        return Verdict(float((await sandbox.run("echo 1")).stdout))

    async def play(hanging):
        boxes = [embedded.Embedded("/workspace", Limits()) for _ in range(128 + hanging)]
        stuck = [asyncio.create_task(hang(box)) for box in boxes[128:]]
        scores = asyncio.gather(*(grade(Task("t", "", verify), box, "") for box in boxes[:128]))
        if hanging:
            await until_queued(len(boxes) - 2)
            await pass_a_day()
        for each in stuck:
            each.cancel()
        return await scores

    assert asyncio.run(play(0)) == asyncio.run(play(100)) == [Verdict(1)] * 128


def test_an_agent_is_not_timed_while_its_command_waits_for_a_worker(renderer, pass_a_day):
    others = []

    async def release():
        await until_queued(1)
        await pass_a_day()
        for each in others[:2]:
            each.cancel()

    class Crowded(Speaker):
        async def sample(self, request):
            if not others:
                boxes = [embedded.Embedded("/workspace", Limits()) for _ in range(2)]
                work = [*map(hang, boxes), release()]
                others.extend(asyncio.create_task(each, context=Context()) for each in work)
            return await super().sample(request)

    task = Task("t", "Write.", ExpectedWorkspace({"out": Lines(("1",))}))
    model = Crowded(renderer, tool_call("execute_bash", command="echo 1 > out"), "Done.")
    [episode] = Runner(renderer, RolloutConfig()).sample(
        [Job(task, STANDARD.harness("00000"), 0)], model
    )
    assert (episode.reward, episode.ending) == (1, "finished")


@pytest.mark.parametrize(
    ("threads", "counted"),
    [
        ({"asleep": (0, 0)}, 10),
        ({"beside others": (1, 9), "its shell": (0, 0.5)}, 1),
        ({name: (5, 5) for name in ("in", "its", "own", "way")}, 10),
        ({"at the lowest priority": (0.01, 9.99)}, 0.5),
    ],
)
def test_a_commands_time_leaves_out_what_others_took(threads, counted):
    stopwatch = Stopwatch()
    stopwatch.read(5, {name: (ran / 2, waited / 2) for name, (ran, waited) in threads.items()})
    assert stopwatch.read(10, threads) == pytest.approx(counted)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel counts no waits")
def test_a_command_that_others_keep_from_its_core_is_not_timed_out():
    core = min(os.sched_getaffinity(0))
    work = f"taskset -c {core} python3 -c 'import time\nwhile time.process_time() < 0.5: pass'"

    async def run():
        async with open_sandbox("bubblewrap", {}) as sandbox:
            return (await sandbox.run(work, seconds=1.5)).exit_code

    async def play():
        return await asyncio.gather(*(run() for _ in range(6)))

    assert asyncio.run(play()) == [0] * 6


@pytest.mark.slow
def test_libraries_are_told_how_many_threads_to_start():
    async def play():
        async with open_sandbox("bubblewrap", {}, limits=Limits(cpus=2.5)) as sandbox:
            return (await sandbox.run("nproc; echo $OPENBLAS_NUM_THREADS")).stdout

    assert asyncio.run(play()) == "3\n3\n"


def traced(play):
    """What `play` returns, and the most bytes that it held."""
    tracemalloc.start()
    try:
        return asyncio.run(play()), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_episodes_share_a_tasks_files_until_one_changes_them(tmp_path, monkeypatch):
    monkeypatch.setattr(embedded, "_MOST_WORKERS", 2)
    (tmp_path / "big").write_bytes(bytes(2 * MIB))
    files = FilesOnDisk({"big": tmp_path / "big"})

    async def play():
        async with AsyncExitStack() as stack:
            opening = (
                stack.enter_async_context(open_sandbox("embedded", files)) for _ in range(24)
            )
            boxes = await asyncio.gather(*opening)
            await asyncio.gather(*(box.run("echo hi > small") for box in boxes))
            await boxes[0].run("echo mine > big")
            return [await box.read("big", 4) for box in boxes[:2]]

    starts, peak = traced(play)
    assert starts == [b"mine", bytes(4)]
    assert peak < 16 * MIB  # A copy for each would be 48.


@pytest.mark.slow
def test_a_huge_answer_is_not_read_whole():
    task = Task("t", "", ExpectedWorkspace({"out": Lines(("ok",)), "in": Unchanged(b"")}))

    async def play():
        async with open_sandbox("bubblewrap", {}) as sandbox:
            await sandbox.run("yes | head -c 50000000 > out")
            return await grade(task, sandbox, "")

    verdict, peak = traced(play)
    assert verdict == Verdict(0, "out: wrong content") and peak < 2 * MIB


def test_grading_sends_each_file_to_a_worker_only_a_few_times(monkeypatch):
    sent, ask = [], embedded._ask_worker
    monkeypatch.setattr(embedded, "_ask_worker", lambda r: sent.append(len(r.disk)) or ask(r))
    files = {f"in/{n}": b"%d" % n for n in range(400)}
    expected = {path: Unchanged(data) for path, data in files.items()}
    expected |= {f"gone/{n}": Absent() for n in range(400)}

    async def play():
        async with open_sandbox("embedded", files) as sandbox:
            assert await ExpectedWorkspace(expected)(sandbox, "") == Verdict(1)
            assert not (await run_checker(sandbox, "diff in/7 v/in/7", "v", files)).exit_code

    asyncio.run(play())
    assert sum(sent) < 12 * len(files)


def test_a_verifier_that_blocks_uses_up_nobody_elses_time(monkeypatch):
    monkeypatch.setattr(waiting, "_TICK_SECONDS", 0.01)
    blocked = asyncio.Event()

    async def blocks(sandbox, last_message):
        await asyncio.sleep(0.02)
        time.sleep(0.8)
        blocked.set()
        return 0

    async def waits(sandbox, last_message):
        await blocked.wait()
        await asyncio.sleep(0.02)
        return 1

    async def play():
        tasks = Task("a", "", waits, verifier_seconds=0.6), Task("b", "", blocks)
        return await asyncio.gather(*(grade(task, None, "") for task in tasks))

    assert asyncio.run(play()) == [Verdict(1), Verdict(0)]
