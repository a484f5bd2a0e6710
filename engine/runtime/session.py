"""What training and evaluating share: tasks, a policy, a run folder, and episodes into shards."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from whiffletree.engine.config import (
    MAY_ALWAYS_CHANGE,
    CollectConfig,
    EvalConfig,
    RunConfig,
    TrainConfig,
)
from whiffletree.engine.model.decoder import Decoder
from whiffletree.engine.parallel import multihost
from whiffletree.engine.runtime.export import describe_model
from whiffletree.engine.runtime.policy import OpenPolicy, as_begun, open_policy
from whiffletree.engine.runtime.preflight import (
    Progress,
    checked_tasks,
    fitted_to,
    harnesses_of,
    held_out_of,
    trained_in,
)
from whiffletree.engine.runtime.weight_sync import Publisher, open_publisher
from whiffletree.harness_space.harness import Harness
from whiffletree.harness_space.selection import load_space
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.sampler import Sampler
from whiffletree.rollout.cluster import open_cluster
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.batch_metrics import report_failures
from whiffletree.rollout.eval.reports import logged_evaluations
from whiffletree.rollout.eval.scores import Evaluation, Stage, evaluation, paired_gain, shard_name
from whiffletree.rollout.execution.assignment import evaluation_in
from whiffletree.rollout.execution.event_loop import EventLoopThread, open_event_loop
from whiffletree.rollout.execution.runner import Job, Runner, all_of
from whiffletree.rollout.shards import Shard, read_shard, write_shard
from whiffletree.rollout.store.run_folder import RunFolder, flattened
from whiffletree.rollout.task import Task, TaskSet
from whiffletree.rollout.tasks.identity import digest_of_all

log = logging.getLogger(__name__)

__all__ = ["Progress", "Workbench", "fitted_to", "harnesses_of", "tasks_of", "workbench"]


@dataclasses.dataclass
class Workbench:
    """In a pod, every process calls `publish` and `evaluate`. All else is for the leader."""

    settings: RunConfig
    tasks: TaskSet
    policy: OpenPolicy
    folder: RunFolder
    progress: Progress
    background: EventLoopThread
    publisher: Publisher
    run_episode: Callable[[Job], Awaitable[Episode]]
    _published: tuple[Decoder, int, dict[str, float]] | None = None
    _warned: set[str] = dataclasses.field(default_factory=set)

    @property
    def runner(self) -> Runner:
        return Runner(self.policy.renderer, self.settings.rollouts)

    def publish(self, model: Decoder | None, version: int) -> dict[str, float]:
        """Verbs that do not train pass no model: theirs is being served already."""
        if model is None:
            return {}
        last = self._published
        if not multihost.decide(lambda: bool(last and last[0] is model and last[1] == version)):
            last = self._published = model, version, self.publisher.publish(model, version)
        assert last
        return last[2]

    def rest(self) -> None:
        """Frees the embedded sampler's memory for the trainer, if nothing is being sampled."""
        if self._published and self.publisher.rest():
            self._published = None

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", text)

    def store(self, name: str, episodes: Sequence[Episode]) -> Shard:
        """Returns what was read back: the shard is the hand-over from rollouts to the engine."""
        report_failures(episodes)
        if broken := next((each for each in episodes if each.verifier_error), None):
            self.warn_once(
                "verifier_errors",
                f"The verifier of task {broken.task} broke. Such episodes rank last, and are "
                f"counted in `verifier_errors`:\n{broken.detail}",
            )
        write_shard(self.folder.shard(name), episodes)
        return read_shard(self.folder.shard(name), prompts=False)

    def evaluations(self) -> list[Evaluation]:
        return logged_evaluations(self.folder)

    def evaluate(
        self, stage: Stage, step: int, model: Decoder | None, through: Sequence[Harness]
    ) -> None:
        """Does nothing if the run has this evaluation already."""
        assert isinstance(self.settings, EvalConfig | TrainConfig)
        same = {(stage, step), ("final" if stage == "step" else stage, step)}
        if (count := self.settings.eval_episodes) and multihost.decide(
            lambda: same.isdisjoint((each.stage, each.step) for each in self.evaluations())
        ):
            self.publish(model, step)
            multihost.lead(lambda: self._evaluate(stage, step, through, count))

    def _evaluate(self, stage: Stage, step: int, through: Sequence[Harness], count: int) -> None:
        earlier, settings = self.evaluations(), self.settings
        assert isinstance(settings, EvalConfig | TrainConfig)
        own = (
            trained_in(settings, settings.harnesses, settings.eval_harnesses)
            if isinstance(settings, TrainConfig)
            else []
        )
        jobs = evaluation_in(own, held_out_of(settings, self.tasks), through, count, settings.seed)
        with self.progress.counting(name := shard_name(stage, step), count) as advance:
            episodes = self.background.wait(all_of(map(self.run_episode, jobs), advance))
        self.rest()
        self.store(name, episodes)
        space, total = load_space(settings.space), len(self.tasks.held_out)
        result = evaluation(stage, step, episodes, space, total, {each.id for each in own})
        if starts := [each.stage for each in earlier if each.stage in ("base", "warm_start")]:
            start = self.folder.shard(shard_name(starts[-1], 0))
            before = read_shard(start, prompts=False).episodes
            result = replace(result, gain=paired_gain(starts[-1], before, episodes))
        self.folder.evaluations.append(result)
        self.progress.evaluated(result)


def tasks_of(settings: RunConfig, harnesses: Sequence[Harness]) -> TaskSet:
    return checked_tasks(settings, harnesses) if multihost.leads() else TaskSet((), ())


@contextlib.contextmanager
def workbench(
    verb: str,
    settings: RunConfig,
    tasks: TaskSet,
    harnesses: Sequence[Harness],
    progress: Progress,
    may_change: Sequence[str],
    weights: str = "",
) -> Iterator[Workbench]:
    """`weights` is the folder to load, if that is not what the settings name."""
    if not settings.run_dir:
        raise InputError("--run_dir: name a folder for the run")
    folder = RunFolder(settings.run_dir)
    named, sampling = multihost.decide(
        lambda: as_begun(folder, settings.policy, settings.rollouts.sampling)
    )
    policy = open_policy(replace(named, model=weights or named.model), sampling)
    rollouts = replace(settings.rollouts, sampling=sampling.suited(policy.renderer.reasons))
    settings, runner = replace(settings, rollouts=rollouts), Runner(policy.renderer, rollouts)
    with contextlib.ExitStack() as stack:
        background = stack.enter_context(open_event_loop())
        free = (*MAY_ALWAYS_CHANGE, *may_change)
        multihost.relay_stops(background)
        claim = folder.claimed(verb, flattened(settings), free, on_trial=verb != "evaluate")
        multihost.lead(lambda: stack.enter_context(claim))
        if isinstance(settings, CollectConfig):
            multihost.lead(
                lambda: folder.pin_tasks(_content_digest(tasks), _id_digest(tasks.train))
            )
        if not isinstance(settings, TrainConfig):  # Training does this only at its first start.
            describe_model(policy, settings.rollouts.sampling.temperature, folder.model)
        publisher = stack.enter_context(open_publisher(policy, settings, background, folder))

        def open_episodes() -> Callable[[Job], Awaitable[Episode]]:
            opening = _episodes(settings.ray_address, runner, publisher.sampler, harnesses)
            return stack.enter_context(background.holding(opening))

        run_episode = multihost.lead(open_episodes) or _runs_none
        yield Workbench(
            settings, tasks, policy, folder, progress, background, publisher, run_episode
        )


def _content_digest(tasks: TaskSet) -> str:
    both = digest_of_all(tasks.train) + digest_of_all(tasks.held_out)
    return hashlib.sha256(both.encode()).hexdigest()


def _id_digest(tasks: Sequence[Task]) -> str:
    """For tasks that are made on demand, it covers only their number."""
    ids = [task.id for task in tasks] if isinstance(tasks, list | tuple) else len(tasks)
    return hashlib.sha256(msgspec.json.encode(ids)).hexdigest()


def _runs_none(job: Job) -> Awaitable[Episode]:
    raise AssertionError("only the leader runs episodes")


@contextlib.asynccontextmanager
async def _episodes(
    ray_address: str, runner: Runner, sampler: Sampler, harnesses: Sequence[Harness]
) -> AsyncIterator[Callable[[Job], Awaitable[Episode]]]:
    if ray_address:
        async with open_cluster(ray_address, runner, sampler, harnesses) as run_remotely:
            yield run_remotely
    else:
        async with runner.opened() as run:
            yield lambda job: run(job, sampler)
