import asyncio
import contextlib
import signal
import threading
import types

import aiohttp
import pytest
from proxy_support import HELLO, in_loop
from support import Speaker

from whiffletree.engine.config import PolicyConfig, ServeConfig
from whiffletree.engine.jobs import serve as serve_job
from whiffletree.engine.runtime.policy import OpenPolicy
from whiffletree.proxy import control
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.proxy.recorder import SamplingConfig


class OnAThread(Speaker):
    async def sample(self, request):
        await asyncio.to_thread(int)
        return await super().sample(request)


@pytest.fixture
def serve(tiny_folder, tmp_path, monkeypatch):
    """`serve` itself, with a scripted model and a disk that waits until `writable` is set."""
    writable, stored = threading.Event(), []

    def write_shard(place, episodes):
        assert writable.wait(50)
        if state.is_full:
            raise OSError("no space left")
        stored.extend(episodes)

    state = types.SimpleNamespace(writable=writable, stored=stored, is_full=False)
    monkeypatch.setattr(serve_job, "write_shard", write_shard)
    monkeypatch.setattr(control, "_QUIET_SECONDS", 0.2)
    monkeypatch.setattr(OpenPolicy, "load", lambda *_: None)
    monkeypatch.setattr(OpenPolicy, "sampler", lambda p, *_, **__: OnAThread(p.renderer, "hi"))

    @contextlib.asynccontextmanager
    async def running(**flags):
        policy, ready = PolicyConfig(model=str(tiny_folder), mesh="data=1"), asyncio.Future()
        settings = ServeConfig(run_dir=str(tmp_path), port=0, policy=policy, **flags)
        state.task = asyncio.create_task(
            serve_job.serve(settings, None, lambda url, *_: ready.set_result(url))
        )
        await asyncio.wait([ready, state.task], return_when=asyncio.FIRST_COMPLETED)
        url = (ready if ready.done() else state.task).result()
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:

            async def post(path, key="", **body):
                async with http.post(path, json=body, headers={"x-api-key": key}) as reply:
                    return reply.status, await reply.json()

            async def talk():
                _, episode = await post("/episodes")
                path = f"/e/{episode['id']}/v1/chat/completions"
                await post(path, episode["api_key"], messages=HELLO)
                return f"/episodes/{episode['id']}/finish"

            state.post, state.talk = post, talk
            yield state

    return running


@in_loop
async def test_finishes_hold_up_no_call_and_sigterm_loses_none(serve):
    async with serve() as server:
        paths = [await server.talk() for _ in range(128)]
        finishes = [asyncio.create_task(server.post(path, reward=1)) for path in paths[:100]]
        await asyncio.sleep(0)
        await server.talk()  # while no write can end; this one is never finished
        assert not server.stored
        signal.raise_signal(signal.SIGTERM)
        while (await server.post("/episodes"))[0] != 503:
            pass
        finishes += [asyncio.create_task(server.post(path, reward=1)) for path in paths[100:]]
        await server.post("/episodes")
        server.writable.set()
        assert {status for status, _ in await asyncio.gather(*finishes)} == {200}
        await server.task
    assert [each.reward for each in server.stored] == [1] * 128 + [None]


@in_loop
async def test_an_episode_that_is_never_finished_expires_and_is_stored_without_a_reward(serve):
    async with serve(finish_seconds=0.01, sampling=SamplingConfig(episode_seconds=1.5)) as server:
        server.writable.set()
        path = await server.talk()
        while not server.stored:
            await asyncio.sleep(0.05)
        assert (await server.post(path, reward=1))[0] == 404
        signal.raise_signal(signal.SIGTERM)
        await server.task
    [stored] = server.stored
    assert (stored.reward, len(stored.calls), "never finished" in stored.failure) == (None, 1, True)


@pytest.mark.parametrize("stays_full", [False, True])
@in_loop
async def test_a_finish_that_could_not_be_stored_is_tried_again_at_the_end(serve, stays_full):
    async with serve() as server:
        server.is_full = True
        server.writable.set()
        assert (await server.post(await server.talk(), reward=0.5))[0] == 500
        server.is_full = stays_full
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(InfrastructureError) if stays_full else contextlib.nullcontext():
            await server.task
    assert [each.reward for each in server.stored] == ([] if stays_full else [0.5])
