"""The training loop: evaluate, warm-start, step, evaluate, export. Running it again resumes.

Every process runs it. What goes to `multihost.lead` or `decide` runs on the leader alone.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import numpy as np
from tensorboardX import SummaryWriter

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.kernels.tree_attention import attention_path
from whiffletree.engine.model.decoder import Decoder
from whiffletree.engine.model.hf_io import abstract_decoder, load_decoder
from whiffletree.engine.model.lora import adapted, fresh_adapter
from whiffletree.engine.parallel import multihost
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.runtime import batch_sources
from whiffletree.engine.runtime.export import (
    base_of,
    describe_adapter,
    describe_model,
    export_model,
    set_aside_last_copy,
)
from whiffletree.engine.runtime.preflight import with_eval_harnesses
from whiffletree.engine.runtime.session import (
    Progress,
    Workbench,
    fitted_to,
    harnesses_of,
    tasks_of,
    workbench,
)
from whiffletree.engine.runtime.sft_data import Teacher
from whiffletree.engine.runtime.weight_sync import check_same_network
from whiffletree.engine.trainer.algorithms import (
    check_step,
    initial_state,
    learn,
    pack_length,
    sft_step,
)
from whiffletree.engine.trainer.checkpoints import Checkpoints
from whiffletree.engine.trainer.flops import profiled_steps, profiling
from whiffletree.engine.trainer.step import TrainState, cast, fresh_state
from whiffletree.harness_space.harness import Harness
from whiffletree.proxy.errors import InfrastructureError, InputError, Stopped
from whiffletree.rollout.eval.batch_metrics import batch_metrics
from whiffletree.rollout.eval.scores import Evaluation
from whiffletree.rollout.filesystem import local_copy, remove_folder
from whiffletree.rollout.filters import filter_counts
from whiffletree.rollout.shards import Shard
from whiffletree.rollout.store.saved_models import can_go_on, spared_steps

log = logging.getLogger(__name__)

_MIN_WARM_START_INTERVAL = 20
"""Steps between its checkpoints. They sample nothing, so a save can cost more than several."""
_MAY_CHANGE_ON_RESUME = (
    *("steps", "eval_every", "checkpoint_every", "keep_checkpoints", "keep_shards"),
    *("pack_tokens", "remat", "export_dtype", "export_as", "probe_tolerance", "profile_steps"),
    "repeat_shards",
)


def train(settings: TrainConfig, progress: Progress) -> list[Evaluation]:
    """Runs or resumes the run in `settings.run_dir`, and returns its evaluations."""
    with multihost.joined(settings) as shared:
        return _train(shared, progress)


def _train(settings: TrainConfig, progress: Progress) -> list[Evaluation]:
    settings = with_eval_harnesses(settings)
    harnesses = harnesses_of("harnesses", settings.harnesses, settings)
    held_out = harnesses_of("eval_harnesses", settings.eval_harnesses, settings)
    settings = fitted_to(used := [*harnesses, *held_out], settings)
    tasks = tasks_of(settings, used)
    _check(settings)
    teacher = multihost.lead(lambda: Teacher.of(settings, tasks, harnesses)) or Teacher(
        settings, (), ()
    )
    with (
        workbench("train", settings, tasks, used, progress, _MAY_CHANGE_ON_RESUME) as bench,
        Checkpoints(bench.folder.checkpoints, settings.keep_checkpoints) as checkpoints,
    ):
        folder = bench.folder
        if multihost.decide(lambda: can_go_on(folder, settings.steps)):
            stored = batch_sources.stored(bench, settings) if settings.shards else None
            run = _Run(settings, bench, checkpoints, harnesses, held_out, teacher, stored)
            model = run.steps(*run.start()).model  # the optimiser's moments are let go
            bench.evaluate("final", settings.steps, model, held_out)
            checkpoints.wait()
            multihost.lead(partial(set_aside_last_copy, folder))
            form, base = (
                (settings.export_dtype, settings.export_as),
                multihost.lead(lambda: base_of(folder)),
            )
            export_model(model, folder.model, folder.export, *form, settings.steps, base or "")
        else:
            log.info("%s: is finished, and has only its export; nothing is changed", folder.path)
        return multihost.lead(bench.evaluations) or []


@dataclasses.dataclass(frozen=True)
class _Run:
    settings: TrainConfig
    bench: Workbench
    checkpoints: Checkpoints
    harnesses: Sequence[Harness]
    held_out: Sequence[Harness]
    teacher: Teacher
    stored: batch_sources.Feed | None

    def steps(self, state: TrainState, done: int) -> TrainState:
        settings, bench, saved = self.settings, self.bench, done
        reference = self._reference(state, done)
        events = SummaryWriter(
            bench.folder.events, purge_step=done + 1, write_to_disk=multihost.leads()
        )
        with (
            contextlib.closing(events),
            self._feed(range(done + 1, settings.steps + 1)) as feed,
        ):
            try:
                while done < settings.steps:
                    if self._is_evaluated(done):
                        bench.evaluate("step", done, state.model, self.held_out)
                    multihost.lead(bench.background.check_stop)
                    self.checkpoints.check()
                    with self._profiling(done + 1):
                        began = time.perf_counter()
                        shard, making = feed(done + 1, state.model)
                        fed = time.perf_counter()
                        updated, metrics = learn(
                            state, shard, done + 1, reference, settings, bench.policy.mesh
                        )
                        check_same_network(done + 1, metrics | making, settings, bench.policy)
                        state = jax.block_until_ready(updated)  # a refused step is never saved
                        done, now = done + 1, time.perf_counter()
                        metrics |= {"train_seconds": now - fed, "step_seconds": now - began}
                        multihost.lead(partial(self._report, done, shard, metrics | making, events))
                    is_due = done % settings.checkpoint_every == 0 or done == settings.steps
                    if is_due or self._is_evaluated(done):  # which may prove to be the best
                        saved = done
                        self._save(done, state)
            except (Stopped, InfrastructureError, InputError) as error:
                if done > saved and _can_save_after(error, state):
                    log.info("Saving step %d before stopping", done)
                    self._save(done, state)
                raise
        return state

    def _is_evaluated(self, step: int) -> bool:
        every = self.settings.eval_every
        return bool(step and every and self.settings.eval_episodes) and step % every == 0

    def _save(self, step: int, state: TrainState) -> None:
        self.checkpoints.wait()  # the best may be the one that is still being written
        self.checkpoints.save(
            step, state, multihost.decide(lambda: spared_steps(self.bench.folder))
        )

    def start(self) -> tuple[TrainState, int]:
        """The state that the next step begins with, and the number of steps done."""
        settings, bench, policy = self.settings, self.bench, self.bench.policy
        done = multihost.decide(lambda: self.checkpoints.latest)
        path = attention_path(policy.mesh, policy.architecture.head_dim, policy.dtype)
        log.info("Tree attention: %s, on packs of %d tokens", path, pack_length(settings))
        architecture = adapted(policy.architecture, settings.lora)
        base = policy.load(policy.dtype) if architecture.adapter else None

        def restored(checkpoints: Checkpoints, step: int) -> TrainState:
            state = checkpoints.state(step, architecture, policy.mesh)
            for name in base.weights if base is not None else ():
                checkpoints.check_base(step, name, state.model.on(base).weight(name))
            return state._replace(model=state.model.on(base))

        if done is not None:
            log.info("Resuming after step %d", done)
            state = restored(self.checkpoints, done)
            shapes = abstract_decoder(architecture, policy.mesh).on(base)
            if critic := initial_state(shapes, settings, policy.mesh).critic:
                state = state._replace(critic=self.checkpoints.critic(done, critic))
            multihost.lead(partial(self._go_on_from, done))
        else:
            multihost.lead(partial(self._go_on_from, -1))
            temperature, folder = settings.rollouts.sampling.temperature, bench.folder
            multihost.lead(partial(describe_model, policy, temperature, folder.model))
            if (adapter := architecture.adapter) and base is not None:
                model = fresh_adapter(architecture, base, policy.mesh, settings.seed)
                multihost.lead(
                    partial(describe_adapter, adapter, settings.policy.model, policy, folder)
                )
            else:
                model = policy.load(np.float32)
            bench.evaluate("base", 0, model, self.held_out)
            if settings.warm_start_steps:
                model = self._warm_start(model, restored)
            state, done = initial_state(model, settings, policy.mesh), 0
            if settings.warm_start_steps:
                self.checkpoints.save(0, state)
        if multihost.decide(bench.folder.warm_start.exists):
            self.checkpoints.wait()
            multihost.lead(partial(remove_folder, bench.folder.warm_start))
        if settings.warm_start_steps and not done:
            bench.evaluate("warm_start", 0, state.model, self.held_out)
        return state, done

    def _go_on_from(self, step: int) -> None:
        """Until here a refusal leaves the folder as it was."""
        self.bench.folder.discard_after(step)
        self.bench.folder.accept()

    def _warm_start(
        self, model: Decoder, restored: Callable[[Checkpoints, int], TrainState]
    ) -> Decoder:
        settings, bench, mesh = self.settings, self.bench, self.bench.policy.mesh
        steps, every = (
            settings.warm_start_steps,
            max(settings.checkpoint_every, _MIN_WARM_START_INTERVAL),
        )
        feed = batch_sources.demonstrated(bench, self.teacher, "warm_start", 0)
        with Checkpoints(bench.folder.warm_start, 1) as checkpoints:
            if saved := multihost.decide(lambda: checkpoints.latest) or 0:
                log.info("Resuming the warm start after step %d", saved)
            state = restored(checkpoints, saved) if saved else fresh_state(model, mesh)
            for step in range(saved + 1, steps + 1):
                try:
                    shard, _ = feed(step, None)
                except (Stopped, InfrastructureError, InputError) as error:
                    if step - 1 > saved and _can_save_after(error, state):
                        checkpoints.save(step - 1, state)
                    raise
                rate = settings.warm_start_learning_rate * (steps + 1 - step) / steps
                state, metrics = sft_step(state, shard, rate, settings, mesh)
                if step % every == 0 and step < steps:
                    checkpoints.save(saved := step, state)
                if multihost.leads():
                    metrics = {"step": step} | batch_metrics(shard) | metrics
                    bench.progress.stepped("warm start", steps, metrics)
        return state.model

    def _reference(self, state: TrainState, done: int) -> Decoder | None:
        """The reference policy, if the loss has a KL term."""
        folder, policy, model = self.bench.folder, self.bench.policy, state.model
        if not self.settings.objective.kl_weight:
            return None
        if model.base is not None:  # merging would round the adapter away, and double the base
            with Checkpoints(folder.reference) as kept:
                if not done:
                    kept.save(0, state._replace(critic=None))
                    kept.wait()
                adapter = kept.weights(0, model.architecture, policy.mesh)
            return cast(adapter, policy.dtype).on(model.base)
        if not done:
            export_model(model, folder.model, folder.reference, "float32")
        with local_copy(folder.reference) as reference:
            return load_decoder(reference, policy.mesh, policy.dtype)

    def _feed(self, steps: range) -> AbstractContextManager[batch_sources.Feed]:
        if self.stored:
            return contextlib.nullcontext(self.stored)
        if self.settings.algorithm == "sft":
            earlier = self.settings.warm_start_steps
            feed = batch_sources.demonstrated(self.bench, self.teacher, "step", earlier)
            return contextlib.nullcontext(feed)
        return batch_sources.sampled(self.bench, self.settings, self.harnesses, steps)

    def _profiling(self, step: int) -> AbstractContextManager[None]:
        if multihost.leads() and step in profiled_steps(self.settings.profile_steps):
            return profiling(self.bench.folder.path / "profiles" / f"step-{step:06}")
        return contextlib.nullcontext()

    def _report(
        self, step: int, shard: Shard, metrics: dict[str, Any], events: SummaryWriter
    ) -> None:
        settings, metrics = self.settings, {"step": step} | batch_metrics(shard) | metrics
        metrics |= filter_counts(shard.episodes, settings.objective.filters)
        tokens = metrics["packed_tokens"] * (1 - metrics["padding_share"])
        metrics["tokens_per_second"] = tokens / metrics["train_seconds"]
        metrics["model_flops_per_second"] = metrics["model_flops"] / metrics["train_seconds"]
        if metrics["skipped_updates"]:
            log.warning("Step %d: a gradient is not finite, so its update is skipped", step)
        elif settings.algorithm == "grpo" and not metrics["gradient_norm"]:
            log.warning("Step %d: no group's rewards differ, so there is nothing to learn", step)
        self.bench.folder.metrics.append(metrics)
        self.bench.progress.stepped(settings.algorithm, settings.steps, metrics)
        for name, value in metrics.items():
            if isinstance(value, int | float):
                events.add_scalar(name, value, step)
        if settings.keep_shards:
            self.bench.folder.prune_shards(step + 1 - settings.keep_shards)


def _can_save_after(error: BaseException, state: TrainState) -> bool:
    """Bad input may have been met by one process of a pod alone, or halfway through an update."""
    if isinstance(error, InputError) and jax.process_count() > 1:
        return False
    return not any(array.is_deleted() for array in jax.tree.leaves(state))


def _check(settings: TrainConfig) -> None:
    check_step(settings, make_mesh(settings.policy.mesh))
    profiled_steps(settings.profile_steps)
    if settings.assignment.group_size < 2:
        if settings.algorithm == "grpo" and not settings.shards:
            raise InputError("--group_size=1: GRPO compares episodes, so it needs at least 2")
        if settings.batching.max_replacements:
            raise InputError("--max_replacements: a group of 1 never has rewards that differ")
    if settings.algorithm == "sft" and settings.objective.kl_weight:
        log.warning("--kl_weight has no effect on the loss of --algorithm=sft")
    if settings.algorithm == "ppo" and settings.steps <= settings.critic_warmup_steps:
        log.warning(
            "All %d steps warm up the critic, so the policy will not change", settings.steps
        )
    if settings.export_as == "adapter" and not settings.lora.lora_rank:
        raise InputError("--export_as=adapter: there is no adapter without --lora_rank")
