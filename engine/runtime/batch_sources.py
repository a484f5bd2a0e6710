"""Where each step's batch comes from: fresh episodes, demonstrations, or another run's shards."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import tokenizers

from whiffletree.engine.config import CollectConfig, TrainConfig
from whiffletree.engine.model.decoder import Decoder
from whiffletree.engine.parallel import multihost
from whiffletree.engine.runtime.session import Workbench
from whiffletree.engine.runtime.sft_data import Teacher
from whiffletree.harness_space.harness import Harness
from whiffletree.proxy.errors import InfrastructureError, InputError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.batch_metrics import require_scored
from whiffletree.rollout.execution.assignment import training_groups
from whiffletree.rollout.execution.runner import Job
from whiffletree.rollout.execution.scheduler import Batch, Batches
from whiffletree.rollout.shards import Shard, read_outline
from whiffletree.rollout.store.replay import StoredBatches
from whiffletree.rollout.store.run_folder import RunFolder

type _Fed = tuple[Shard, dict[str, Any]]
type Feed = Callable[[int, Decoder | None], _Fed]
"""From a step, and the weights that it will train, to its batch and metrics on its making."""


def _handed_over(make: Callable[[], _Fed]) -> _Fed:
    """The leader makes a stored shard. The others wait, then read only what they need of it."""
    fed = multihost.lead(make)
    location = multihost.decide(lambda: fed[0].location if fed else "")
    return fed or (read_outline(location), {})


@contextlib.contextmanager
def sampled(
    bench: Workbench, settings: CollectConfig, harnesses: Sequence[Harness], steps: range
) -> Iterator[Feed]:
    assignment = settings.assignment

    def plan(step: int, draw: int) -> list[list[Job]]:
        return training_groups(bench.tasks.train, harnesses, assignment, settings.seed, step, draw)

    def feed(step: int, model: Decoder | None) -> _Fed:
        name, started = f"step-{step:06}", time.perf_counter()
        metrics = bench.publish(model, step - 1)
        metrics = metrics | {"publish_seconds": time.perf_counter() - started}
        version = 0 if model is None else step - 1
        shard, making = _handed_over(lambda: sample(name, step, version))
        return shard, metrics | making

    def report_too_long(batch: Batch) -> None:
        if not batch.too_long:
            return
        first, limit = batch.too_long[0], settings.rollouts.sampling.max_context
        which = f"task {first.task} in harness {first.harness}"
        if not batch.episodes:
            raise InputError(
                f"--max_context={limit}: none of the prompts drawn for this step fits, as that of "
                f"{which}: {first.failure}"
            )
        bench.warn_once(
            "long_prompts",
            f"The prompt of {which} does not fit --max_context={limit}. Such prompts are left "
            "out as they are drawn, and counted in `long_prompts`",
        )

    def sample(name: str, step: int, version: int) -> _Fed:
        assert batches
        published, size = time.perf_counter(), assignment.groups_per_step * assignment.group_size
        with bench.progress.counting(name, size) as advance:
            batch = bench.background.wait(batches.take(step, advance, version))
        bench.rest()
        finished = time.perf_counter()
        everything = [*batch.episodes, *(each for group in batch.replaced for each in group)]
        report_too_long(batch)
        require_scored(everything, settings.batching.max_failed_share)
        shard = bench.store(name, batch.episodes)
        _require_working_verifier(everything)
        lag = version - shard.tree.rows.version
        return shard, {
            "staleness_mean": float(lag.mean()),
            "staleness_max": int(lag.max()),
            "stale_groups": batch.stale_groups,
            "replaced_groups": len(batch.replaced),
            "long_prompts": len(batch.too_long),
            "reward_mean_sampled": statistics.fmean(
                each.reward for each in everything if each.reward is not None
            ),
            "rollout_seconds": finished - published,
            "store_seconds": time.perf_counter() - finished,
        }

    with contextlib.ExitStack() as stack:
        opening = Batches(bench.run_episode, plan, settings.batching, steps).opened
        batches = multihost.lead(lambda: stack.enter_context(bench.background.holding(opening())))
        yield feed


def _require_working_verifier(episodes: Sequence[Episode]) -> None:
    scored = [each for each in episodes if not each.failure]
    if all(each.verifier_error for each in scored):
        cause = scored[0].detail.partition("\n")[0]
        raise InfrastructureError(
            f"the verifier broke in all {len(scored)} scored episodes of this step, as for task "
            f"{scored[0].task}: {cause}"
        )


def demonstrated(bench: Workbench, teacher: Teacher, stage: str, earlier_steps: int) -> Feed:
    def feed(step: int, model: Decoder | None) -> _Fed:
        name, number = f"{stage}-{step:06}", earlier_steps + step
        return _handed_over(lambda: (bench.store(name, teacher.lesson(bench, number)), {}))

    return feed


def stored(bench: Workbench, settings: TrainConfig) -> Feed:
    batches = multihost.lead(lambda: _stored_batches(settings, bench))

    def read(step: int) -> _Fed:
        assert batches
        shard = batches.shard(step)
        if not shard.location and jax.process_count() > 1:  # merged from many, in memory
            shard = bench.store(f"step-{step:06}", shard.episodes)
        return shard, {}

    return lambda step, model: _handed_over(lambda: read(step))


def _stored_batches(settings: TrainConfig, bench: Workbench) -> StoredBatches:
    """Refuses episodes whose ids or log-probs would mean something else to this run."""
    folder = RunFolder(settings.shards)
    folder.require_trainable()
    theirs = folder.settings("collect", "train", "serve")
    tokenizer = tokenizers.Tokenizer.from_buffer((folder.model / "tokenizer.json").read_bytes())
    if tokenizer.get_vocab() != bench.policy.renderer.tokenizer.get_vocab():
        raise InputError(f"--shards: {folder.path} was sampled with another tokenizer")
    sampling = settings.rollouts.sampling
    if theirs["temperature"] != sampling.temperature and settings.algorithm != "sft":
        raise InputError(f"--shards: pass --temperature={theirs['temperature']}, as it was sampled")
    if theirs["max_context"] > sampling.max_context:
        raise InputError(f"--shards: pass --max_context={theirs['max_context']}, as it was sampled")
    if theirs.get("algorithm") == "sft" != settings.algorithm:
        raise InputError(f"--shards: {folder.path} holds demonstrations; pass --algorithm=sft")
    first_rules, size = bench.folder.has_first_rules(), settings.assignment.groups_per_step
    least = settings.sft_min_reward if settings.algorithm == "sft" and not first_rules else None
    repeats = settings.repeat_shards or first_rules
    batches = StoredBatches(folder, bench.folder, size, 0 if repeats else settings.steps, least)
    if settings.algorithm == "grpo" and not batches.has_groups():
        raise InputError(
            f"--shards: GRPO compares episodes of one task and harness, and the first batch of "
            f"{folder.path} has no two such"
        )
    return batches
