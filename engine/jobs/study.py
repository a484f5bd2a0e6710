"""Runs a study of one harness against many, part by part and seed by seed. It resumes."""

import gc
import logging
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from whiffletree.engine.config import MAY_ALWAYS_CHANGE, TrainConfig
from whiffletree.engine.jobs.study_digests import files_digests, ids_digest
from whiffletree.engine.jobs.study_plan import Part, SeedPlan, StudyConfig, plan_seed
from whiffletree.engine.runtime.preflight import (
    checked_tasks,
    fitted_to,
    harnesses_of,
    tasks_digest,
)
from whiffletree.engine.runtime.progress import Progress
from whiffletree.engine.runtime.session import claim, open_session
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.eval.reports import StoredEvaluation
from whiffletree.rollout.eval.study.plot import plot
from whiffletree.rollout.eval.study.results import (
    Study,
    outcomes,
    read_study,
    rests_on,
    write_study,
)
from whiffletree.rollout.eval.study.summaries import (
    Summary,
    read_summaries,
    summaries_file,
    summarise,
    write_summaries,
)
from whiffletree.rollout.execution.event_loop import open_event_loop
from whiffletree.rollout.execution.runner import Runner
from whiffletree.rollout.filesystem import remove_folder, write_whole
from whiffletree.rollout.store.run_folder import WHEN_ABSENT, RunFolder, flattened
from whiffletree.rollout.task import TaskSet

log = logging.getLogger(__name__)

_MAY_CHANGE = (
    *MAY_ALWAYS_CHANGE,
    *("checkpoint_every", "keep_checkpoints", "keep_shards"),
    *("pack_tokens", "remat", "probe_tolerance", "profile_steps"),
)


def run_study(settings: StudyConfig, progress_of: Callable[[str], Progress]) -> Study:
    """`progress_of` is given the name of a part that only evaluates, and "" for one that trains."""
    # Both arms take the default of many harnesses, so that they meet the same tasks.
    settings = replace(settings, assignment=settings.assignment.suited(harnesses=2))
    seeds = list(range(settings.seed, settings.seed + settings.seeds))
    plans = [plan_seed(settings, seed) for seed in seeds]
    folder, flags = RunFolder(settings.run_dir), flattened(settings)
    tasks = _ready_tasks(plans[0].parts, settings.run_dir)
    fresh = Study(
        planned_seeds=seeds,
        protocol={name: value for name, value in flags.items() if name not in _MAY_CHANGE},
        tasks_sha256=ids_digest(tasks),
        content_sha256=tasks_digest(tasks),
        files_sha256={k: v for p in plans[0].parts for k, v in files_digests(p.settings).items()},
    )
    _taken_up(folder, fresh)  # before the claim, which records the flags
    with folder.claimed("study", flags, may_change=flags):
        if not (study := _taken_up(folder, fresh)).content_sha256:
            log.warning(
                "This study has no digest of its tasks' content, so it goes by their ids this once"
            )
        study = replace(study, content_sha256=fresh.content_sha256, files_sha256=fresh.files_sha256)
        write_study(folder.path, study)
        summaries = [_stored_summaries(folder, each) for each in plans[: len(study.finished_seeds)]]
        if not rests_on(study, summaries):
            raise InputError(
                f"{folder.path}: its seed-N.jsonl files do not give the results in study.json; "
                "one was cut short or edited, so copy them again"
            )
        study = _without_lost_parts(study, plans[len(summaries) :])
        for plan in plans[len(summaries) :]:
            for part in plan.parts:
                if part.name not in study.finished_parts:
                    done, total = len(study.finished_parts), len(plans) * len(plan.parts)
                    log.info("Part %d of %d: %s", done + 1, total, part.name)
                    _keep_to_the_study(part, folder, study)
                    _run(part, progress_of("" if part.trains else part.name))
                    folder.check_held()
                    study = replace(study, finished_parts=[*study.finished_parts, part.name])
                    write_study(folder.path, study)
                # Later parts need only this one's export, which is a quarter of its size.
                remove_folder((run := RunFolder(part.settings.run_dir)).reference)
                if not settings.eval_every:  # with it, a checkpoint may hold the best model
                    remove_folder(run.checkpoints)
            summaries.append(_new_summaries(folder, plan))
            finished = seeds[: len(summaries)]
            study = replace(study, finished_seeds=finished, outcomes=outcomes(summaries))
            write_whole(folder.path / "study.svg", plot(study).encode())
            write_study(folder.path, study)
            log.info("%s", study.standing)
    return study


def _without_lost_parts(study: Study, unfinished: Sequence[SeedPlan]) -> Study:
    """A copy of a study's results has none of the run folders of the seed that was under way."""
    parts = (part for plan in unfinished for part in plan.parts)
    lost = {part.name for part in parts if not RunFolder(part.settings.run_dir).is_begun()}
    return replace(study, finished_parts=[n for n in study.finished_parts if n not in lost])


def _ready_tasks(parts: Sequence[Part], run_dir: str) -> TaskSet:
    """Checks every part first, so that a missing CLI or sandbox does not waste hours."""
    distinct = {(p.settings.harnesses, p.settings.eval_harnesses): p.settings for p in parts}
    for specs, settings in distinct.items():
        harnesses = harnesses_of("harnesses", ",".join(specs), settings)
        tasks = checked_tasks(replace(settings, run_dir=run_dir), harnesses)
    return tasks


def _keep_to_the_study(part: Part, folder: RunFolder, study: Study) -> None:
    """Each part loads its tasks and harnesses anew, so it must find the same ones, split alike."""
    run, flags = RunFolder(part.settings.run_dir), flattened(part.settings)
    if folder.has_first_rules() and not run.is_begun():
        with run.claimed("train" if part.trains else "evaluate", flags, flags, rules=1):
            pass
    if tasks_digest(checked_tasks(part.settings, [])) != study.content_sha256:
        raise InputError(f"--tasks={part.settings.tasks}: its tasks changed while the study ran")
    for name, digest in files_digests(part.settings).items():
        if study.files_sha256.get(name, digest) != digest:
            raise InputError(f"{name}: changed while the study ran")


def _taken_up(folder: RunFolder, fresh: Study) -> Study:
    """The study to go on with. Other flags, files or tasks are refused once a part has finished."""
    if not (stored := read_study(folder.path)) or not stored.finished_parts:
        return fresh
    protocol = WHEN_ABSENT | stored.protocol
    changes = [
        f"--{name}={protocol[name]} (now {value})"
        for name, value in fresh.protocol.items()
        if protocol.get(name, value) != value
    ]
    changes += [
        f"another version of {name}"
        for name, digest in stored.files_sha256.items()
        if fresh.files_sha256.get(name) != digest
    ]
    edited = stored.content_sha256 not in ("", fresh.content_sha256)
    if changes or edited or stored.tasks_sha256 != fresh.tasks_sha256:
        what = ", ".join(changes) or "other tasks than --tasks now lists"
        raise InputError(f"{folder.path}: holds a study with {what}; use another --run_dir")
    return stored


def _run(part: Part, progress: Progress) -> None:
    from whiffletree.engine.jobs.train import train  # here, so that a refusal is quick

    (train if part.trains else _evaluate)(part.settings, progress)
    gc.collect()  # the next part needs the device's memory


def _evaluate(settings: TrainConfig, progress: Progress) -> None:
    """Unlike `evaluate`, it publishes the weights: running servers hold those of the last part."""
    from whiffletree.engine.runtime.evaluator import Evaluator
    from whiffletree.engine.runtime.export import describe_model
    from whiffletree.engine.runtime.policy import open_run_policy
    from whiffletree.engine.runtime.weight_sync import open_weight_sync

    harnesses = harnesses_of("harnesses", settings.eval_harnesses, settings)
    settings = fitted_to(harnesses, settings)
    tasks, run = checked_tasks(settings, harnesses), RunFolder(settings.run_dir)
    policy, settings = open_run_policy(settings, run)
    runner, ray = Runner(policy.renderer, settings.rollouts), settings.ray_address
    with (
        open_event_loop() as background,
        claim(run, "evaluate", settings, _MAY_CHANGE),
        open_weight_sync(policy, settings, background, run) as sync,
        open_session(run, background, runner, sync.sampler, harnesses, ray, progress) as session,
    ):
        describe_model(policy, settings.rollouts.sampling.temperature, run.model)
        evaluator = Evaluator(settings, session, sync, tasks, harnesses)
        evaluator.evaluate("base", 0, policy.load(policy.dtype))


def _stored_summaries(folder: RunFolder, plan: SeedPlan) -> list[Summary]:
    """Reads a finished seed's file. If there is none, makes it from the seed's run folders."""
    if (found := read_summaries(path := summaries_file(folder.path, plan.seed))) is not None:
        return found
    if not RunFolder(plan.parts[-1].settings.run_dir).is_begun():
        raise InputError(f"{path}: is missing, and so are that finished seed's run folders")
    return _new_summaries(folder, plan)


def _new_summaries(folder: RunFolder, plan: SeedPlan) -> list[Summary]:
    """It replaces any file of this seed, since that may be another study's."""
    found = [
        summarise(where, model, episode)
        for where, shards in plan.shards.items()
        for model, shard in shards.items()
        for episode in StoredEvaluation(str(shard)).episodes
    ]
    write_summaries(summaries_file(folder.path, plan.seed), found)
    return found
