"""The proxy in front of a sampler, storing each finished episode as a shard."""

import asyncio
import contextlib
import secrets
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from whiffletree.engine.config import MAY_ALWAYS_CHANGE, ServeConfig
from whiffletree.engine.runtime.export import describe_model
from whiffletree.engine.runtime.policy import as_begun, open_policy
from whiffletree.harness_space.clis.preset import SHIPPED, read_preset
from whiffletree.proxy.control import FinishRequest, OpenEpisodes, control_routes, is_loopback
from whiffletree.proxy.recorder import Recorder, SamplingConfig
from whiffletree.proxy.sampler import Sampler, derive_seed
from whiffletree.proxy.server import Proxy
from whiffletree.proxy.sglang import Needs, open_fleet
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.shards import write_shard
from whiffletree.rollout.store.run_folder import RunFolder, flattened

_WRITERS = 2


async def serve(
    settings: ServeConfig,
    token: str | None,
    on_ready: Callable[[str, str | None, SamplingConfig], None],
) -> None:
    """Serves until SIGTERM or SIGINT. `on_ready` gets the address, the token and the limits."""
    if not token and not is_loopback(settings.host):
        token = secrets.token_urlsafe(24)
    folder, proxy = RunFolder(settings.run_dir), Proxy()
    named, sampling = as_begun(folder, settings.policy, settings.sampling)
    policy = open_policy(named, sampling)
    settings = replace(settings, sampling=sampling.suited(policy.renderer.reasons))
    free = (*MAY_ALWAYS_CHANGE, "host", "port", "seed", "finish_seconds")
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(folder.claimed("serve", flattened(settings), free))
        describe_model(policy, settings.sampling.temperature, folder.model)
        sampler: Sampler
        if settings.servers.wanted:
            needs = Needs(max_context=policy.max_context, dtype=settings.policy.dtype)
            opening = open_fleet(settings.servers, policy.folder, needs, folder.local / "sglang")
            sampler = await stack.enter_async_context(opening)
        else:
            sampler = policy.sampler(policy.load(policy.dtype), version=0)
        stored = len(folder.shard_names())  # so that a restart samples with new seeds
        markers = [marker for name in SHIPPED for marker in read_preset(name).roles]
        # Shards get threads of their own, since the clients' calls need the loop's default ones.
        writers = stack.enter_context(ThreadPoolExecutor(_WRITERS, "shard-writer"))

        def new_recorder(number: int) -> Recorder:
            seed = derive_seed(settings.seed, stored, number)
            return Recorder(policy.renderer, sampler, settings.sampling, seed, markers)

        async def store(identifier: str, recorder: Recorder, finish: FinishRequest | None) -> None:
            episode = _episode(identifier, recorder, finish)
            place = folder.shard(f"episode-{identifier}")
            await asyncio.wrap_future(writers.submit(write_shard, place, [episode]))

        stop = asyncio.Event()
        for each in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(each, stop.set)
        episodes = OpenEpisodes(settings.finish_seconds)
        routes = control_routes(proxy, new_recorder, store, token, episodes)
        async with proxy.listening(settings.host, settings.port, routes):
            on_ready(proxy.url, token, settings.sampling)
            await stop.wait()
            await episodes.close()


def _episode(identifier: str, recorder: Recorder, finish: FinishRequest | None) -> Episode:
    calls = tuple(recorder.calls)
    if finish is None:
        return Episode(identifier, "client", calls, None, "its client never finished it")
    failure = recorder.failure or (None if calls else "no call was sampled")
    names = finish.task or identifier, finish.harness or "client"
    ending = recorder.spent or "finished"
    return Episode(*names, calls, None if failure else finish.reward, failure, ending)
