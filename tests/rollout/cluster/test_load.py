import asyncio
import gc
import os
import re
import resource
import sys
from pathlib import Path

import pytest

from whiffletree.harness_space.space import STANDARD
from whiffletree.proxy.recorder import SamplingConfig
from whiffletree.proxy.sampler import Sample, Span, derive_seed
from whiffletree.rollout.execution.runner import Job, RolloutConfig, Runner, all_of
from whiffletree.rollout.task import Task, Verdict

EPISODES, TURNS = 1000, 20
CALL = '<tool_call>{"name": "execute_bash", "arguments": {"command": "%s"}}</tool_call>'


class Crowd:
    """Plays every episode's script. All must be waiting at once at the first and the last turn."""

    def __init__(self, renderer, numbers):
        self.renderer, self.all_here = renderer, asyncio.Barrier(len(numbers))
        self.turns = {derive_seed(n, "main", t): (n, t) for n in numbers for t in range(TURNS)}
        self.heard = {}

    async def sample(self, request):
        number, turn = self.turns.pop(request.seed)
        if turn in (0, TURNS - 1):
            await self.all_here.wait()
        line = CALL % f"echo {turn} >> log; cat name" if turn < TURNS - 1 else f"I am {number}."
        ids = self.renderer.tokenizer.backend_tokenizer.encode(line, add_special_tokens=False).ids
        ids.append(self.renderer.end_of_turn)
        self.heard[number, turn] = hash((*request.prompt_ids, None, *ids))
        return Sample(ids, [-float(number)] * len(ids), (Span(turn, len(ids)),))


async def report(sandbox, last_message):
    return Verdict(1.0, f"{last_message} {(await sandbox.read('log')).decode().split()}")


async def check_a_wave(renderer, run, numbers):
    crowd, harness = Crowd(renderer, numbers), STANDARD.harness("00000")
    tasks = {n: Task(str(n), f"You are #{n}#.", report, {"name": b"#%d#" % n}) for n in numbers}
    episodes = await all_of(run(Job(task, harness, n), crowd) for n, task in tasks.items())
    steps = [str(turn) for turn in range(TURNS - 1)]
    for number, episode in zip(numbers, episodes, strict=True):
        assert (episode.task, episode.failure, episode.ending) == (str(number), None, "finished")
        assert episode.detail == f"I am {number}. {steps}"
        assert len(episode.calls) == TURNS
        before = []
        for turn, call in enumerate(episode.calls):
            assert hash((*call.prompt_ids, None, *call.sampled_ids)) == crowd.heard[number, turn]
            assert (call.logprobs[0], call.versions[0].version, call.fork) == (-number, turn, None)
            assert call.prompt_ids[: len(before)] == before
            before = call.prompt_ids + call.sampled_ids
        assert re.findall(r"#(\d+)#", renderer.text(before)) == [str(number)] * TURNS


async def held_now():
    """Python's blocks, open files, and resident bytes."""
    await asyncio.sleep(1)  # for the proxy to see its connections close
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return (
        sys.getallocatedblocks(),
        len(os.listdir("/proc/self/fd")),
        pages * resource.getpagesize(),
    )


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("WHIFFLETREE_LONG"), reason="WHIFFLETREE_LONG is unset")
def test_a_thousand_episodes_at_once_are_neither_lost_nor_crossed_and_leave_nothing_behind(
    renderer,
):
    sampling = SamplingConfig(max_turns=TURNS, max_context=8192)
    runner = Runner(renderer, RolloutConfig(concurrency=EPISODES, sampling=sampling))

    async def two_waves():
        async with asyncio.timeout(1500), runner.opened() as run:
            await check_a_wave(renderer, run, range(1000, 1000 + EPISODES))
            first = await held_now()
            await check_a_wave(renderer, run, range(5000, 5000 + EPISODES))
            return first, await held_now()

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))  # as most systems start a process
    try:
        first, second = asyncio.run(two_waves())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert second[0] - first[0] < EPISODES, "an episode leaves an object behind"
    assert second[1] <= first[1]
    assert second[2] - first[2] < 32 * 2**20
