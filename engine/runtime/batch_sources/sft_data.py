"""Batches for SFT: demonstrations of the tasks, played through the harnesses."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Sequence

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.parallel import multihost
from whiffletree.engine.runtime.batch_sources.base import Batch, BatchSource
from whiffletree.engine.runtime.batch_sources.chats import ChatData, check_epochs
from whiffletree.engine.runtime.session import Session
from whiffletree.harness_space.clis.launcher import Cli
from whiffletree.harness_space.harness import Demonstrating, Harness
from whiffletree.harness_space.plain import PlainHarness
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.model_demonstrator import demonstrator_client
from whiffletree.proxy.sampler import derive_seed
from whiffletree.rollout.chats.loading import ChatTasks
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.execution.assignment import demonstration_jobs
from whiffletree.rollout.execution.demonstrations import Demonstrations
from whiffletree.rollout.execution.runner import refuse_unrunnable
from whiffletree.rollout.task import Task, TaskSet

log = logging.getLogger(__name__)

_SPARE_DRAWS = 8
"""How often a step draws again if all its demonstrations fail, so that bad luck ends no run."""
_REMEDY = "give --demonstrator_url, or pass --warm_start_steps=0 --algorithm=grpo"


class SftData:
    """Makes the next step's demonstrations while this step trains."""

    on_policy = False

    def __init__(
        self,
        settings: TrainConfig,
        session: Session,
        tasks: TaskSet,
        harnesses: Sequence[Harness],
        warm_start: bool,
    ) -> None:
        self._settings, self._session, self._warm_start = settings, session, warm_start
        self._tasks, self._harnesses = tasks, harnesses
        self._maker = Demonstrations(session.runner, settings.demonstrator, settings.sft_min_reward)
        self._begun: dict[int, asyncio.Task[list[Episode]]] = {}
        self._was_kept: dict[str, bool] = {}
        self._first_step = 0

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for each in self._begun.values():
                each.cancel()
            await asyncio.gather(*self._begun.values(), return_exceptions=True)

    def batch(self, step: int) -> Batch:
        session, stage = self._session, "warm_start" if self._warm_start else "step"
        session.background.check_stop()
        episodes = session.background.wait(self._take(step))
        return Batch(session.store(f"{stage}-{step:06}", episodes), {})

    async def _take(self, step: int) -> list[Episode]:
        episodes = await (self._begun.pop(step, None) or self._demonstrate(step))
        last = self._settings.warm_start_steps if self._warm_start else self._settings.steps
        self._first_step = self._first_step or step  # a resume knows nothing of earlier steps
        for each in episodes:
            self._was_kept[each.harness] = self._was_kept.get(each.harness) or not each.failure
        if step == last and (bare := [name for name, kept in self._was_kept.items() if not kept]):
            message = "Every demonstration in %s failed, so SFT saw none there from step %d on"
            log.warning(message, ", ".join(bare), self._first_step)
        if step < last and not all(episode.failure for episode in episodes):
            self._begun[step + 1] = asyncio.create_task(self._demonstrate(step + 1))
        return episodes

    async def _demonstrate(self, step: int) -> list[Episode]:
        settings = self._settings
        count, seed = settings.demonstrations_per_step, settings.seed
        # The algorithm's steps go on through the tasks from where the warm start left off.
        number = step if self._warm_start else settings.warm_start_steps + step
        tasks, harnesses, _ = _demonstrable(settings, self._tasks, self._harnesses)
        episodes: list[Episode] = []
        for each in seed, *(derive_seed(seed, "spare", n + 1) for n in range(_SPARE_DRAWS)):
            if all(episode.failure for episode in episodes):
                jobs = demonstration_jobs(tasks, harnesses, count, each, number)
                episodes += await self._maker.make(jobs)
        return episodes


@contextlib.contextmanager
def open_sft_source(
    settings: TrainConfig,
    session: Session,
    tasks: TaskSet,
    harnesses: Sequence[Harness],
    warm_start: bool = False,
) -> Iterator[BatchSource]:
    if isinstance(tasks, ChatTasks):
        yield ChatData(settings, session, tasks.chats, warm_start)
    else:
        source = SftData(settings, session, tasks, harnesses, warm_start)
        with session.background.holding(source.opened()):
            yield source


@multihost.on_leader
def check_sft_data(settings: TrainConfig, tasks: TaskSet, harnesses: Sequence[Harness]) -> None:
    client = demonstrator_client(settings.demonstrator)
    if isinstance(tasks, ChatTasks):
        check_epochs(settings, tasks.chats)
    elif settings.warm_start_steps or (settings.algorithm == "sft" and not settings.shards):
        for cause in _demonstrable(settings, tasks, harnesses)[2]:
            log.warning("%s. SFT leaves this CLI out", cause)
        return
    if client:
        log.warning("--demonstrator_url has no effect without a warm start or SFT on tasks")


def _demonstrable(
    settings: TrainConfig, tasks: TaskSet, harnesses: Sequence[Harness]
) -> tuple[Sequence[Task], Sequence[Harness], list[str]]:
    """The tasks and harnesses that SFT can use, and why any CLI is left out. Tasks made on demand
    are all taken to be usable."""
    unable = {h.id: why for h in harnesses if isinstance(h, Cli) and (why := _unable(h, settings))}
    # A run that has built-in harnesses to warm-start in need not do so in its CLIs.
    if unable and not any(isinstance(each, Demonstrating) for each in harnesses):
        raise InputError(next(iter(unable.values())))
    solved, able = tasks.train, [each for each in harnesses if each.id not in unable]
    if settings.demonstrator.demonstrator_url:
        return solved, able, [*unable.values()]
    able = [each for each in able if isinstance(each, Demonstrating | Cli)]
    if isinstance(solved, list | tuple):
        solved = [task for task in solved if task.reference is not None]
    if not solved:
        raise InputError(f"{settings.tasks}: no task has a reference for SFT; {_REMEDY}")
    if not able:
        raise InputError(f"{settings.harnesses}: no harness has a `demonstration`; {_REMEDY}")
    if plain := next((each for each in able if isinstance(each, PlainHarness)), None):
        seen = solved if isinstance(solved, list) else solved[:1]
        if unfit := next((t for t in seen if not plain.demonstration(t.reference or (), "")), None):
            able = [each for each in able if not isinstance(each, PlainHarness)]
            if not able:
                raise InputError(
                    f"the reference of {unfit.id} needs a shell or files, which `plain` does not "
                    f"offer; name other --harnesses, {_REMEDY}"
                )
    return solved, able, [*unable.values()]


def _unable(cli: Cli, settings: TrainConfig) -> str:
    if not (cli.preset.demonstration or settings.demonstrator.demonstrator_url):
        return (
            f"{cli.spec}: has no [demonstration] to say how it runs a command; add one as "
            f"docs/harnesses.md shows, {_REMEDY}"
        )
    try:  # With Ray, nothing else has checked this machine.
        refuse_unrunnable([], [cli], settings.rollouts.sandbox)
    except InputError as error:
        return f"demonstrations run on this machine, where {error}"
    return ""
