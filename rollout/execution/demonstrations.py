"""Episodes for SFT: a reference solution or a stronger model, played through a harness."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import Sequence

from msgspec.structs import replace

from whiffletree.harness_space.clis.launcher import Cli
from whiffletree.harness_space.clis.script import CliScript, refusal
from whiffletree.harness_space.harness import Demonstrating
from whiffletree.proxy.api_client import ApiClient
from whiffletree.proxy.call import transcript
from whiffletree.proxy.demonstrator import Script
from whiffletree.proxy.model_demonstrator import (
    DemonstratorConfig,
    ModelDemonstrator,
    demonstrator_client,
)
from whiffletree.rollout.environments.base import NO_MODEL
from whiffletree.rollout.environments.local import open_environment
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.invalid_calls import count_calls
from whiffletree.rollout.execution.demonstration_cache import DemonstrationCache
from whiffletree.rollout.execution.runner import Job, RolloutConfig, RunEpisode, Runner, all_of
from whiffletree.rollout.execution.steps import Reference, open_for
from whiffletree.rollout.task import Task


@dataclasses.dataclass
class Demonstrations:
    runner: Runner
    demonstrator: DemonstratorConfig = dataclasses.field(default_factory=DemonstratorConfig)
    pass_reward: float = 1.0

    async def make(self, jobs: Sequence[Job]) -> list[Episode]:
        """An episode for each job, in order. Those that must not be imitated are marked failed."""
        client = demonstrator_client(self.demonstrator)
        connected = client.connected() if client else contextlib.nullcontext()
        async with connected, self.runner.opened() as run:
            return await all_of(self._one(job, run, client) for job in jobs)

    @functools.cached_property
    def _cache(self) -> DemonstrationCache:
        return DemonstrationCache(self.runner, self.pass_reward)

    async def _one(self, job: Job, run: RunEpisode, client: ApiClient | None) -> Episode:
        script = _script(job, "Done.")
        if script and not isinstance(job.harness, Cli):  # It costs no more than a look-up.
            return await self._by_reference(job, run, script)
        cache, model = self._cache, None if script else self.demonstrator
        key = await asyncio.to_thread(cache.key, job, model)
        if cached := cache.read(key, job):
            return cached
        if script:
            episode = await self._by_reference(job, run, script)
        elif client:
            episode = await run(job, ModelDemonstrator(client, self.runner.renderer.reasons))
            fault = self._fault(job, episode, is_strict=True)
            episode = _failed(episode, "the demonstrator", fault)
        else:
            cause = "it has no reference that this harness can play; see --demonstrator_url"
            episode = Episode(job.task.id, job.harness.id, (), failure=cause)
        if not episode.failure:
            cache.write(key, episode)
        return episode

    async def _by_reference(self, job: Job, run: RunEpisode, script: Script) -> Episode:
        episode = await run(job, script)
        if episode.reward is not None and episode.reward < 1 and episode.ending == "finished":
            # The verifier may want an answer in the last message.
            answer = await _printed_last(job.task, self.runner.settings)
            if answer and (answering := _script(job, answer)):
                second = await run(job, answering)
                if (second.reward or 0) > episode.reward:
                    episode, script = second, answering
        # RL under the same --max_turns would give this work its reward without the closing words.
        lacks_only_closing = (
            episode.ending == "max_turns" and len(script.replies) == script.given + 1
        )
        is_strict = lacks_only_closing or isinstance(job.harness, Cli)
        fault = self._fault(job, episode, is_strict, lacks_only_closing)
        return _failed(episode, "the reference", fault)

    def _fault(self, job: Job, episode: Episode, is_strict: bool, may_be_cut: bool = False) -> str:
        """Why the episode must not be imitated. Unless `is_strict`, any reward above 0 will do."""
        if episode.reward is None:
            return ""
        if any(call.stop_reason == "length" for call in episode.calls):
            return "overruns --max_reply_tokens or --max_context"
        passes = episode.reward >= self.pass_reward and not episode.verifier_error
        if episode.ending != "finished" and not (may_be_cut and passes):
            return f"ends in {episode.ending}"
        if is_strict and count_calls([episode]).invalid:
            return f"makes a call that fits none of the tools of {episode.harness}"
        if isinstance(cli := job.harness, Cli) and (
            said := refusal(cli.preset, transcript(episode.calls))
        ):
            return f"makes a call that {cli.id} refuses: {' '.join(said.split()):.300}"
        if is_strict and not passes:
            return f"scores {episode.reward:g}, short of --sft_min_reward ({episode.detail})"
        if not is_strict and episode.reward <= 0:
            return f"scores {episode.reward:g} ({episode.detail})"
        return ""


def _script(job: Job, answer: str) -> Script | None:
    task, harness = job.task, job.harness
    if task.reference is None:
        return None
    if isinstance(harness, Cli) and harness.preset.demonstration:
        return CliScript(harness.preset, task.prompt, task.reference, answer)
    if isinstance(harness, Demonstrating) and (
        said := harness.demonstration(task.reference, answer)
    ):
        return Script(said)
    return None


async def _printed_last(task: Task, settings: RolloutConfig) -> str:
    async with (
        open_for(task, settings.sandbox, settings.limits) as sandbox,
        open_environment(task, sandbox, settings.limits) as environment,
        environment.acting(task.prompt, NO_MODEL) as start,
    ):
        return (await Reference(task.reference or ())(sandbox, start.toolbox)).strip()


def _failed(episode: Episode, who: str, fault: str) -> Episode:
    return replace(episode, reward=None, failure=f"{who} {fault}") if fault else episode
