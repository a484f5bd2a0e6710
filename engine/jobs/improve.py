"""Gives the improvement loop its model: the embedded sampler, SGLang servers or an endpoint."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from msgspec.structs import replace

from whiffletree.engine.config import MAY_ALWAYS_CHANGE, RunConfig
from whiffletree.engine.runtime.preflight import check_runnable, fitted_to
from whiffletree.engine.runtime.progress import Progress
from whiffletree.engine.runtime.session import Session, open_endpoint
from whiffletree.harness_space.harness import Harness
from whiffletree.harness_space.selection import harness_of, load_space
from whiffletree.harness_space.units.unit import REGRESSION
from whiffletree.proxy.api_client import EndpointConfig
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.execution.runner import Job
from whiffletree.rollout.improve.digests import digest, files_digest, source_digest
from whiffletree.rollout.improve.trials import TrialSetup
from whiffletree.rollout.improve.unit_store import UnitStore, run_name
from whiffletree.rollout.store.run_folder import flattened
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
        from whiffletree.engine.model.hub import locate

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
        raise InputError("--endpoint: goes with neither --ray_address nor sampler servers")
    harnesses, tasks_digest = [_incumbent(store, settings)], store.tasks_digest(settings.judging)
    tasks, cases = store.tasks(settings.judging), []
    if store.unit.text(REGRESSION).strip():
        listed = load_tasks(str(store.unit.path / REGRESSION), settings.judging)
        cases = [*listed.train, *listed.held_out]
    check_runnable([tasks.train, tasks.held_out, cases], harnesses, settings)
    hashes = conditions(store, settings)
    run_dir = str(store.run(run_name(**hashes)).path)
    settings = replace(fitted_to(harnesses, settings), run_dir=run_dir)
    with _opened(settings, harnesses, progress) as session:

        def sample(name: str, jobs: Sequence[Job]) -> list[Episode]:
            session.background.check_stop()
            return session.run(name, jobs)

        yield TrialSetup(
            sample=sample,
            wait=session.background.wait,
            tasks=tasks,
            cases=cases,
            tasks_digest=tasks_digest,
            model_digest=hashes["model"],
            settings_digest=hashes["settings"],
            space=load_space(settings.space),
            sandbox=settings.rollouts.sandbox,
        )


def _opened(
    settings: ImproveConfig, harnesses: Sequence[Harness], progress: Progress
) -> AbstractContextManager[Session]:
    flags = flattened(settings)  # all may change, since the folder is named after those that matter
    if settings.relaying.endpoint:
        return open_endpoint("improve", settings, flags, settings.relaying, progress)
    from whiffletree.engine.runtime.fixed_model import open_fixed_model  # which imports JAX

    return open_fixed_model("improve", settings, flags, harnesses, progress)


def _incumbent(store: UnitStore, settings: ImproveConfig) -> Harness:
    return harness_of(store.incumbent(), store.unit.manifest.name, load_space(settings.space))
