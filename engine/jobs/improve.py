"""Gives the improvement loop its model: the embedded sampler, SGLang servers or an endpoint."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence

from msgspec.structs import replace

from whiffletree.engine.config import MAY_ALWAYS_CHANGE, RunConfig
from whiffletree.engine.runtime.preflight import Progress, fitted_to
from whiffletree.harness_space.harness import Harness
from whiffletree.harness_space.selection import harness_of, load_space
from whiffletree.harness_space.units.unit import REGRESSION
from whiffletree.proxy.api_client import ApiClient, EndpointConfig
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.relay import EstimatingRenderer
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.execution.event_loop import EventLoopThread, open_event_loop
from whiffletree.rollout.execution.runner import Job, Runner, all_of, check_ready, refuse_unrunnable
from whiffletree.rollout.improve.digests import digest, files_digest, source_digest
from whiffletree.rollout.improve.trials import TrialSetup
from whiffletree.rollout.improve.unit_store import UnitStore, run_name
from whiffletree.rollout.store.run_folder import RunFolder, flattened
from whiffletree.rollout.task import TaskSet
from whiffletree.rollout.tasks import load_tasks

_NO_BEARING = {
    *MAY_ALWAYS_CHANGE,
    *("model", "endpoint", "endpoint_key_variable", "endpoint_concurrency", "endpoint_seconds"),
}
# Any other flag counts only when it is not at its default, so that a new one voids no evidence.
_ALWAYS_HASHED = {
    *("cli_max_context", "cli_prompts", "command_seconds", "container_seconds", "cpus"),
    *("disk_bytes", "docker_image", "docker_network", "dtype", "endpoint_fields", "endpoint_limit"),
    *("episode_seconds", "judge_characters", "judge_model", "judge_temperature", "keep_processes"),
    *("max_context", "max_episode_tokens", "max_reply_tokens", "max_turns", "memory_bytes"),
    *("output_bytes", "processes", "sandbox", "temperature", "thinking"),
}


class ImproveConfig(RunConfig, frozen=True, kw_only=True):
    relaying: EndpointConfig = EndpointConfig()


def conditions(store: UnitStore, settings: ImproveConfig) -> dict[str, str]:
    """Hashes of the model's files, and of every setting that bears on an episode."""
    settings = fitted_to([_incumbent(store, settings)], settings)
    if not (model := settings.policy.model):
        raise InputError("--model: name a model, or a preset such as --config=improve_example")
    if settings.relaying.endpoint:
        model = digest(settings.relaying.endpoint, model)
    elif model != "tiny":
        from whiffletree.engine.model.architecture import locate

        model = files_digest(folder := locate(model), list(folder.iterdir()))
    parts = settings.policy, settings.rollouts, settings.judging, settings.relaying
    defaults = flattened(ImproveConfig())
    bearing = [
        (name, value)
        for part in parts
        for name, value in flattened(part).items()
        if name in _ALWAYS_HASHED or (name not in _NO_BEARING and value != defaults[name])
    ]
    space = source_digest(settings.space, store.unit)
    return {"model": model, "settings": digest(sorted(bearing), space)}


@contextlib.contextmanager
def open_trial_setup(
    store: UnitStore, settings: ImproveConfig, progress: Progress
) -> Iterator[TrialSetup]:
    if settings.relaying.endpoint and (settings.ray_address or settings.servers.wanted):
        raise InputError("--endpoint: goes with neither --ray_address nor SGLang servers")
    harnesses, tasks_digest = [_incumbent(store, settings)], store.tasks_digest(settings.judging)
    tasks, cases = store.tasks(settings.judging), []
    if store.unit.text(REGRESSION).strip():
        listed = load_tasks(str(store.unit.path / REGRESSION), settings.judging)
        cases = [*listed.train, *listed.held_out]
    # Of tasks made on demand, the first stands for all.
    splits = [s if isinstance(s, list | tuple) else s[:1] for s in (tasks.train, tasks.held_out)]
    some = [task for split in (*splits, cases) for task in split]
    if settings.ray_address:  # each worker checks its own machine
        refuse_unrunnable(some, [], settings.rollouts.sandbox)
    else:
        check_ready(some, harnesses, settings.rollouts)
    hashes = conditions(store, settings)
    run_dir = str(store.run(run_name(**hashes)).path)
    settings = replace(fitted_to(harnesses, settings), run_dir=run_dir)
    with _opened(settings, tasks, harnesses, progress) as (background, run_episode):

        def sample(name: str, jobs: Sequence[Job]) -> list[Episode]:
            background.check_stop()
            with progress.counting(name, len(jobs)) as advance:
                return background.wait(all_of(map(run_episode, jobs), advance))

        yield TrialSetup(
            sample=sample,
            wait=background.wait,
            tasks=tasks,
            cases=cases,
            tasks_digest=tasks_digest,
            model_digest=hashes["model"],
            settings_digest=hashes["settings"],
            space=load_space(settings.space),
            sandbox=settings.rollouts.sandbox,
        )


@contextlib.contextmanager
def _opened(
    settings: ImproveConfig, tasks: TaskSet, harnesses: Sequence[Harness], progress: Progress
) -> Iterator[tuple[EventLoopThread, Callable[[Job], Awaitable[Episode]]]]:
    flags = flattened(settings)  # any may change: the folder is named for those that may not
    if not settings.relaying.endpoint:
        from whiffletree.engine.runtime.session import workbench  # which starts JAX

        with workbench("improve", settings, tasks, harnesses, progress, list(flags)) as bench:
            yield bench.background, bench.run_episode
        return
    client = ApiClient(settings.relaying, settings.policy.model)
    with (
        open_event_loop() as background,
        RunFolder(settings.run_dir).claimed("improve", flags, flags),
        background.holding(client.connected()),
        background.holding(Runner(EstimatingRenderer(), settings.rollouts).opened()) as run,
    ):
        yield background, lambda job: run(job, client)


def _incumbent(store: UnitStore, settings: ImproveConfig) -> Harness:
    return harness_of(store.incumbent(), store.unit.manifest.name, load_space(settings.space))
