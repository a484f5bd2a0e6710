"""Evaluates a model of ours or an outside endpoint. Only the former starts JAX."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from whiffletree.engine.config import MAY_ALWAYS_CHANGE, EvalConfig
from whiffletree.engine.runtime.preflight import (
    checked_tasks,
    evaluated_in,
    fitted_to,
    harnesses_of,
    held_out_of,
    trained_in,
)
from whiffletree.engine.runtime.progress import Progress
from whiffletree.engine.runtime.session import Session, open_endpoint
from whiffletree.harness_space.harness import Harness
from whiffletree.harness_space.selection import load_space
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.eval.batch_metrics import report_failures
from whiffletree.rollout.eval.behaviours import label_behaviours
from whiffletree.rollout.eval.comparison import compare, refuse_edited
from whiffletree.rollout.eval.reports import baseline
from whiffletree.rollout.eval.scores import Evaluation, evaluation, shard_name
from whiffletree.rollout.execution.assignment import evaluation_in
from whiffletree.rollout.execution.journal import Journal
from whiffletree.rollout.execution.runner import all_of
from whiffletree.rollout.filesystem import names_in, place_of
from whiffletree.rollout.shards import write_shard
from whiffletree.rollout.store.run_folder import RunFolder, flattened
from whiffletree.rollout.tasks.identity import content_digest

log = logging.getLogger(__name__)

_WEIGHTS = ("*.safetensors", "export/*.safetensors", "checkpoints/*/_CHECKPOINT_METADATA")
_MAY_CHANGE = (
    *("against", "behaviours"),
    *("endpoint_key_variable", "endpoint_concurrency", "endpoint_seconds"),
)


def evaluate(settings: EvalConfig, progress: Progress) -> Evaluation:
    """The same command resumes a stopped evaluation. After a finished one it adds another, since
    the weights behind a model's name may have changed."""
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
    with _opened(settings, through, progress) as session:
        folder, background = session.folder, session.background
        journal = Journal(folder, _subject(settings, digests), session.run_episode)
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
    """The harnesses that the model was trained in, if it is a run or lies in one. Those that need
    the user's code are left out, since a folder must not get code loaded unasked."""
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
        raise InputError("--endpoint: goes with neither --ray_address nor sampler servers")


@contextlib.contextmanager
def _opened(
    settings: EvalConfig, harnesses: Sequence[Harness], progress: Progress
) -> Iterator[Session]:
    if settings.relaying.endpoint:
        with open_endpoint("evaluate", settings, _MAY_CHANGE, settings.relaying, progress) as found:
            yield found
        return
    from whiffletree.engine.runtime.export import loadable  # these two import JAX
    from whiffletree.engine.runtime.fixed_model import open_fixed_model

    with (
        loadable(settings.policy.model) as weights,
        open_fixed_model(
            "evaluate", settings, _MAY_CHANGE, harnesses, progress, weights=weights
        ) as session,
    ):
        yield session
