"""What a verb settles before it has a model: its harnesses and its tasks. It needs no JAX."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from msgspec.structs import replace

from whiffletree.engine.config import CollectConfig, EvalConfig, RunConfig, TrainConfig
from whiffletree.harness_space.clis.launcher import Cli
from whiffletree.harness_space.harness import Harness
from whiffletree.harness_space.selection import load_space, select_harnesses
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.eval.scores import Evaluation
from whiffletree.rollout.execution.assignment import evaluation_sample
from whiffletree.rollout.execution.runner import check_ready, refuse_unrunnable
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.rollout.task import Task, TaskSet
from whiffletree.rollout.tasks import load_tasks
from whiffletree.rollout.tasks.mixing import Mixture


class Progress(Protocol):
    """Told of long work as it goes."""

    def counting(self, what: str, total: int) -> AbstractContextManager[Callable[[], None]]: ...

    def stepped(self, stage: str, total: int, metrics: dict[str, Any]) -> None: ...

    def evaluated(self, result: Evaluation) -> None: ...


def harnesses_of(flag: str, spec: str, settings: RunConfig) -> list[Harness]:
    space = load_space(settings.space)
    try:
        harnesses = select_harnesses(spec, space, settings.seed)
    except InputError as error:
        raise InputError(f"--{flag}: {error}") from error
    if not harnesses:
        raise InputError(f"--{flag}={spec}: names no harness")
    return harnesses


def evaluated_in(trained: str) -> str:
    """The default harnesses of an evaluation. The design `train` is there to be held out from."""
    return "held_out" if trained in ("", "train") else f"{trained},held_out"


def with_eval_harnesses(settings: TrainConfig) -> TrainConfig:
    if settings.eval_harnesses:
        return settings
    return replace(
        settings, eval_harnesses=evaluated_in("" if _is_old(settings) else settings.harnesses)
    )


def held_out_of(settings: EvalConfig | TrainConfig, tasks: TaskSet) -> Sequence[Task]:
    """A run that began by evaluating the first tasks goes on so, for its stages to pair."""
    if isinstance(settings, EvalConfig):
        return evaluation_sample(tasks.held_out, settings.eval_tasks or len(tasks.held_out))
    return tasks.held_out[: settings.eval_episodes] if _is_old(settings) else tasks.held_out


def trained_in(settings: RunConfig, trained: str, evaluated: str) -> list[Harness]:
    """Those that get half of an evaluation's episodes."""
    is_default = evaluated == evaluated_in(trained) != "held_out"
    return harnesses_of("harnesses", trained, settings) if is_default else []


def _is_old(settings: RunConfig) -> bool:
    return bool(settings.run_dir) and RunFolder(settings.run_dir).has_first_rules()


def fitted_to[S: RunConfig](harnesses: Sequence[Harness], settings: S) -> S:
    """With the context, and the packs, that outside CLIs were promised."""
    rollouts, context = settings.rollouts, settings.rollouts.cli_max_context
    if context <= rollouts.sampling.max_context or not any(isinstance(h, Cli) for h in harnesses):
        return settings
    if isinstance(settings, TrainConfig) and settings.pack_tokens < context:
        settings = replace(settings, pack_tokens=0)
    sampling = replace(rollouts.sampling, max_context=context)
    return replace(settings, rollouts=replace(rollouts, sampling=sampling))


def checked_tasks(settings: RunConfig, harnesses: Sequence[Harness]) -> TaskSet:
    tasks = load_tasks(settings.tasks, settings.judging, split_by_id=_is_old(settings))
    # Of tasks made on demand, the first stands for all.
    splits = [tasks.train, tasks.held_out]
    parts = [
        p for s in splits for p in ([p for _, p in s.parts] if isinstance(s, Mixture) else [s])
    ]
    some = [task for p in parts for task in (p if isinstance(p, list | tuple) else p[:1])]
    if settings.ray_address:  # each worker checks its own machine
        refuse_unrunnable(some, [], settings.rollouts.sandbox)
    else:
        check_ready(some, harnesses, settings.rollouts)
    if isinstance(settings, CollectConfig) and not tasks.train:
        raise InputError(f"{settings.tasks}: every task is held out, so none is left to train on")
    if (
        isinstance(settings, EvalConfig | TrainConfig)
        and settings.eval_episodes
        and not tasks.held_out
    ):
        raise InputError(
            f"{settings.tasks}: no task is held out for evaluation; add :held_out=FILE or "
            ":held_out=all, give some the split `held_out`, or train with --eval_episodes=0"
        )
    return tasks
