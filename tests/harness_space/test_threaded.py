import asyncio
import json
import sys
import threading
import types
import urllib.request

import pytest
from support import Speaker

from whiffletree.harness_space import threaded
from whiffletree.rollout.execution.runner import Job, RolloutConfig, Runner
from whiffletree.rollout.task import Task, Verdict


async def wrote_its_answer(sandbox, last_message):
    return Verdict(float((await sandbox.run("cat said")).stdout == last_message == "hi"))


def ask(endpoint):
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]}).encode()
    url = f"{endpoint.base_url}/v1/chat/completions"
    request = urllib.request.Request(url, body, {"x-api-key": endpoint.api_key})
    with urllib.request.urlopen(request, timeout=30) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def play(renderer, *runs):
    task = Task("t", "Greet.", wrote_its_answer)
    jobs = [Job(task, types.SimpleNamespace(id="mine", run=run), 0) for run in runs]
    return Runner(renderer, RolloutConfig()).sample(jobs, Speaker(renderer, "hi"))


def test_harnesses_that_block_run_side_by_side_and_one_that_exits_ends_no_other(renderer):
    together = threading.Barrier(3, timeout=30)

    async def blocks(prompt, sandbox, endpoint):
        together.wait()
        await sandbox.write("said", (said := ask(endpoint)).encode())
        return said

    def plain(prompt, sandbox, endpoint):
        return asyncio.run(blocks(prompt, sandbox, endpoint))

    async def exits(prompt, sandbox, endpoint):
        sys.exit(ask(endpoint))

    episodes = play(renderer, blocks, blocks, plain, exits)
    assert [each.reward for each in episodes] == [1, 1, 1, 0]
    assert episodes[-1].ending == "harness_crashed"


def test_a_harness_that_blocks_past_its_end_cannot_reach_the_sandbox(monkeypatch):
    monkeypatch.setattr(threaded, "_GRACE_SECONDS", 0.01)
    blocked, released, done, written = threading.Event(), threading.Event(), threading.Event(), []

    async def write(path, data):
        written.append(path)

    def run(prompt, sandbox, endpoint):
        asyncio.run(sandbox.write("early", b""))
        blocked.set()
        released.wait(30)
        try:
            asyncio.run(sandbox.write("late", b""))
        finally:
            done.set()

    async def episode():
        harness, sandbox = types.SimpleNamespace(run=run), types.SimpleNamespace(write=write)
        agent = asyncio.create_task(threaded.run_harness(harness, "", sandbox, None))
        await asyncio.to_thread(blocked.wait, 30)
        agent.cancel()
        with pytest.raises(asyncio.CancelledError):
            await agent
        released.set()
        assert await asyncio.to_thread(done.wait, 30)

    asyncio.run(episode())
    assert written == ["early"]
