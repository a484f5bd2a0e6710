"""Evaluates a model of ours or an outside endpoint. Only the former starts JAX."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence

from msgspec.structs import replace

from whiffletree.engine.config import MAY_ALWAYS_CHANGE, EvalConfig
from whiffletree.engine.runtime.preflight import (
    Progress,
    checked_tasks,
    evaluated_in,
    fitted_to,
    harnesses_of,
    held_out_of,
    trained_in,
)
from whiffletree.harness_space.harness import Harness
from whiffletree.harness_space.selection import load_space
from whiffletree.proxy.api_client import ApiClient
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.relay import EstimatingRenderer
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.batch_metrics import report_failures
from whiffletree.rollout.eval.behaviours import label_behaviours
from whiffletree.rollout.eval.comparison import compare, refuse_edited
from whiffletree.rollout.eval.reports import baseline
from whiffletree.rollout.eval.scores import Evaluation, evaluation, shard_name
from whiffletree.rollout.execution.assignment import evaluation_in
from whiffletree.rollout.execution.event_loop import EventLoopThread, open_event_loop
from whiffletree.rollout.execution.journal import Journal
from whiffletree.rollout.execution.runner import Job, Runner, all_of
from whiffletree.rollout.filesystem import names_in, place_of
from whiffletree.rollout.shards import write_shard
from whiffletree.rollout.store.run_folder import RunFolder, flattened
from whiffletree.rollout.task import TaskSet
from whiffletree.rollout.tasks.identity import content_digest

log = logging.getLogger(__name__)

type _Opened = tuple[RunFolder, EventLoopThread, Callable[[Job], Awaitable[Episode]]]

_WEIGHTS = ("*.safetensors", "export/*.safetensors", "checkpoints/*/_CHECKPOINT_METADATA")
_MAY_CHANGE = (
    *("against", "behaviours"),
    *("endpoint_key_variable", "endpoint_concurrency", "endpoint_seconds"),
)


def evaluate(settings: EvalConfig, progress: Progress) -> Evaluation:
    """A stopped evaluation goes on. After a finished one it samples again, since the weights
    behind a name may have changed, and keeps both."""
    _check(settings)
    trained = "" if settings.harnesses else _trained_in(settings.policy.model)
    settings = replace(settings, harnesses=settings.harnesses or evaluated_in(trained))
    through = harnesses_of("harnesses", settings.harnesses, settings)
    settings, own = fitted_to(through, settings), trained_in(settings, trained, settings.harnesses)
    tasks, before = checked_tasks(settings, through), baseline(settings.against)
    chosen, count = held_out_of(settings, tasks), settings.eval_episodes
    jobs = evaluation_in(own, chosen, through, count, settings.seed, settings.attempts)
    digests = {job.task.id: job.task.digest or content_digest(job.task) for job in jobs}
    refuse_edited(settings.against, before, digests)
    relayed = settings.relaying.endpoint
    opening = _relayed(settings) if relayed else _loaded(settings, tasks, through, progress)
    with opening as (folder, background, run_episode):
        journal = Journal(folder, _subject(settings, digests), run_episode)
        with progress.counting("evaluation", len(jobs)) as advance:
            episodes = background.wait(all_of(map(journal.run, range(len(jobs)), jobs), advance))
        report_failures(episodes)
        number = max((line["step"] + 1 for line in folder.evaluations.read()), default=0)
        write_shard(folder.shard(shard_name("base", number)), episodes)
        space, total = load_space(settings.space), len(tasks.held_out)
        result = evaluation("base", number, episodes, space, total, {each.id for each in own})
        if before:
            result = replace(result, comparison=compare(settings.against, before, episodes))
        if settings.judging.judge_url and settings.behaviours:
            with progress.counting("behaviours", result.episodes) as advance:
                labelling = label_behaviours(episodes, settings.judging, advance)
                result = replace(result, behaviours=background.wait(labelling))
        folder.evaluations.append(result)
        journal.clear()
    progress.evaluated(result)
    return result


def _trained_in(model: str) -> str:
    """If the model is a run, or lies in one. Code that a folder names is never loaded unasked."""
    place = place_of(model)
    runs = (RunFolder(each) for each in (place, place.parent, place.parent.parent))
    if not (model and names_in(place) and (run := next((r for r in runs if r.is_begun()), None))):
        return ""
    spec = str(run.settings().get("harnesses", "")) if run.verb() == "train" else ""
    if run.settings().get("space") or not all(
        name.strip() in ("plain", "train", "held_out", "all") or name.strip().isdecimal()
        for name in filter(None, spec.split(","))
    ):
        log.info("%s trained in %s; name it in --harnesses to evaluate there", run.path, spec)
        return ""
    return spec


def _subject(settings: EvalConfig, tasks: dict[str, str]) -> object:
    """All that must be the same for a stopped evaluation to go on."""
    model = place_of(settings.policy.model)
    weights = [each for name in _WEIGHTS for each in model.glob(name)]
    stamps = sorted((each.name, each.stat().st_mtime) for each in weights)
    free = (*MAY_ALWAYS_CHANGE, *_MAY_CHANGE)
    return [{k: str(v) for k, v in flattened(settings).items() if k not in free}, tasks, stamps]


def _check(settings: EvalConfig) -> None:
    if not settings.run_dir:
        raise InputError("--run_dir: name a folder for the run")
    if not settings.eval_episodes:
        raise InputError("--eval_episodes=0: there is nothing to evaluate")
    if settings.policy.model.startswith(("http://", "https://")):
        raise InputError("--model: give an API's address as --endpoint, and here its model's name")
    if settings.relaying.endpoint and (settings.ray_address or settings.servers.wanted):
        raise InputError("--endpoint: goes with neither --ray_address nor SGLang servers")


@contextlib.contextmanager
def _loaded(
    settings: EvalConfig, tasks: TaskSet, through: Sequence[Harness], progress: Progress
) -> Iterator[_Opened]:
    from whiffletree.engine.runtime.export import loadable
    from whiffletree.engine.runtime.session import workbench

    with (
        loadable(settings.policy.model) as weights,
        workbench("evaluate", settings, tasks, through, progress, _MAY_CHANGE, weights) as bench,
    ):
        yield bench.folder, bench.background, bench.run_episode


@contextlib.contextmanager
def _relayed(settings: EvalConfig) -> Iterator[_Opened]:
    client = ApiClient(settings.relaying, settings.policy.model)
    folder = RunFolder(settings.run_dir)
    with (
        open_event_loop() as background,
        folder.claimed("evaluate", flattened(settings), (*MAY_ALWAYS_CHANGE, *_MAY_CHANGE)),
        background.holding(client.connected()),
        background.holding(Runner(EstimatingRenderer(), settings.rollouts).opened()) as run,
    ):
        yield folder, background, lambda job: run(job, client)
