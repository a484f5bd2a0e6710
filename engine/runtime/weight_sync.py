"""Gets the trainer's weights to whatever samples: the embedded sampler, or SGLang servers."""

import asyncio
import contextlib
import hashlib
import itertools
import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from whiffletree.engine.config import CollectConfig, RunConfig, TrainConfig
from whiffletree.engine.kernels.tree_attention import TILE
from whiffletree.engine.model.decoder import Decoder, completed, trainable
from whiffletree.engine.model.hf_io import save_weights
from whiffletree.engine.model.lora import adapted, save_adapter
from whiffletree.engine.parallel import multihost, placement
from whiffletree.engine.parallel.mesh import first_tensor_group, packs_at_once
from whiffletree.engine.runtime.policy import OpenPolicy
from whiffletree.engine.sampler.scheduler import EmbeddedSampler
from whiffletree.engine.trainer import step as train_step
from whiffletree.engine.trainer.algorithms import step_config
from whiffletree.engine.trainer.packing import pack_tree
from whiffletree.proxy.call import Call
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.sampler import Sample, Sampler, SampleRequest, Span
from whiffletree.proxy.sglang import Fleet, Needs, Probe, open_fleet
from whiffletree.rollout.execution.event_loop import EventLoopThread
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.rollout.tree import build_tree

_PROBE_TEXT = (
    "The agent lists the folder, reads notes.txt, and writes the sum of 12 and 30 to it.\n"
    '{"name": "bash", "arguments": {"command": "sort -u names.csv | head -n 3 > out/top.txt"}}\n'
    "Then it checks the result, finds that one line is missing, and tries again."
)
_PROBE_TOKENS = 64
_LEAST_GAP_LIMIT = 0.1
"""On an accelerator, even float32 is multiplied with fewer bits."""
_GAP_A_STALE_STEP = 1.0


class Publisher(Protocol):
    @property
    def sampler(self) -> Sampler:
        """The same object, whatever is published."""
        ...

    def publish(self, model: Decoder, version: int) -> dict[str, float]:
        """Requests made after it returns get this version. Returns metrics for the metrics.

        Every process must call it. Only the leader samples, or rests.
        """
        ...

    def rest(self) -> bool:
        """Between batches. Says whether it dropped the weights, until the next `publish`."""
        ...


class _Embedded:
    def __init__(self, policy: OpenPolicy, background: EventLoopThread, overlapped: bool) -> None:
        if overlapped and first_tensor_group(placement.own_mesh(policy.mesh)).size > 1:
            raise InputError(  # its collectives and the trainer's could wait for each other
                "--max_staleness: the embedded sampler overlaps with training only if it fits one "
                "device; use SGLang servers, or a mesh that splits the model by fsdp alone"
            )
        self.sampler = self
        self._policy, self._background, self._overlapped = policy, background, overlapped
        self._current: EmbeddedSampler | None = None
        self._retiring: set[asyncio.Task[None]] = set()

    async def sample(self, request: SampleRequest) -> Sample:
        assert self._current, "nothing is published"
        return await self._current.sample(request)

    def publish(self, model: Decoder, version: int) -> dict[str, float]:
        multihost.lead(self.rest)
        if self._overlapped:  # the next update reuses the model's memory
            model = completed(jax.tree.map(jnp.copy, trainable(model)), model)
        model = placement.with_leader(model, self._policy.mesh, self._policy.dtype)
        multihost.lead(
            lambda: self._background.wait(self._switch(self._policy.sampler(model, version)))
        )
        return {}

    def rest(self) -> bool:
        if not self._overlapped:
            self._background.wait(self._switch(None))
        return not self._overlapped

    async def _switch(self, sampler: EmbeddedSampler | None) -> None:
        """Replies under way are finished by the weights that began them."""
        old, self._current = self._current, sampler
        if old:
            self._retiring.add(task := asyncio.create_task(old.retire()))
            task.add_done_callback(self._retiring.discard)
            if not sampler:
                await task


class _Served:
    def __init__(
        self,
        fleet: Fleet | None,
        policy: OpenPolicy,
        background: EventLoopThread,
        settings: RunConfig,
        folder: Path,
    ) -> None:
        self._fleet = fleet
        self._policy, self._background, self._settings = policy, background, settings
        self._folder, self._numbers = folder, itertools.count()

    @property
    def sampler(self) -> Fleet:
        assert self._fleet, "only the leader has the servers"
        return self._fleet

    def publish(self, model: Decoder, version: int) -> dict[str, float]:
        folder = self._folder / str(next(self._numbers))
        multihost.lead(lambda: folder.mkdir(parents=True))
        adapter = model.architecture.adapter is not None
        if adapter:
            save_adapter(model, folder, self._policy.dtype)
        else:
            save_weights(model, folder, self._policy.dtype)
        probe = self._probe(model)
        return multihost.decide(lambda: self._hand_over(folder, version, probe, adapter))

    def _hand_over(
        self, folder: Path, version: int, probe: Probe, adapter: bool
    ) -> dict[str, float]:
        if not adapter:
            shutil.copyfile(self._policy.folder / "config.json", folder / "config.json")
        taken = self._background.wait(self.sampler.publish(folder, version, probe, adapter))
        for earlier in set(self._folder.iterdir()) - {folder}:
            shutil.rmtree(earlier)
        return {"probe_gap": taken.probe_gap, "servers": taken.servers}

    def rest(self) -> bool:
        return False

    def _probe(self, model: Decoder) -> Probe:
        assert isinstance(self._settings, TrainConfig)
        policy, mesh = self._policy, self._policy.mesh
        ids = policy.renderer.tokenizer.encode(_PROBE_TEXT, add_special_tokens=False)
        ids = ids[: min(_PROBE_TOKENS, policy.max_context // 2 + 1)]
        count = len(ids) - 1
        tree = build_tree([Call(ids[:1], ids[1:], [0.0] * count, (Span(0, count),))])
        shape = (
            math.lcm(TILE, mesh.shape["sequence"]),
            packs_at_once(mesh),
            placement.own_packs(mesh),
        )
        [batch] = pack_tree(tree, np.arange(count), tree.rows.logprob, *shape)
        config = step_config(self._settings, mesh)._replace(temperature=1.0)
        [found] = train_step.outputs(train_step.cast(model, policy.dtype), [batch], config)
        logprobs = np.zeros(count)
        np.put(logprobs, *train_step.by_row(batch, found))
        return Probe(ids, logprobs.tolist(), _tolerance(self._settings, policy))


def _tolerance(settings: TrainConfig, policy: OpenPolicy) -> float:
    return settings.probe_tolerance or (1e-3 if policy.dtype == "float32" else 0.5)


def check_same_network(
    step: int, metrics: Mapping[str, float], settings: TrainConfig, policy: OpenPolicy
) -> None:
    """Called before the loop takes up the weights of a step, so that spoilt ones are not saved."""
    if "staleness_mean" not in metrics:  # stored shards may be another model's
        return
    limit = max(_tolerance(settings, policy), _LEAST_GAP_LIMIT)
    limit += _GAP_A_STALE_STEP * metrics["staleness_mean"]
    if (gap := metrics.get("logprob_gap", 0)) > limit:
        raise InputError(
            f"step {step}: logprob_gap is {gap:.3g}, past {limit:.3g}, so the sampler and the "
            "trainer are different networks, and the step is not kept; look at the sampler's "
            "kernels and quantisation, or raise --probe_tolerance"
        )


def _needs(policy: OpenPolicy, settings: RunConfig) -> Needs:
    routes = isinstance(settings, CollectConfig) and bool(policy.architecture.experts)
    if not isinstance(settings, TrainConfig):
        return Needs(max_context=policy.max_context, routes=routes, dtype=settings.policy.dtype)
    adapter = adapted(policy.architecture, settings.lora).adapter
    return Needs(
        max_context=policy.max_context,
        routes=routes,
        publishes=True,
        dtype=np.dtype(policy.dtype).name,
        lora_rank=settings.lora.lora_rank,
        lora_targets=adapter.targets if adapter else (),
    )


@contextlib.contextmanager
def open_publisher(
    policy: OpenPolicy, settings: RunConfig, background: EventLoopThread, run: RunFolder
) -> Iterator[Publisher]:
    """Under a verb that does not train, it samples from the model as it is, at once."""
    training = settings if isinstance(settings, TrainConfig) else None
    if not settings.servers.wanted:
        embedded = _Embedded(policy, background, bool(training and training.batching.max_staleness))
        if not training:
            embedded.publish(policy.load(policy.dtype), 0)
        yield embedded
        return
    needs, folder = _needs(policy, settings), _weights_folder(settings, run)
    if not multihost.leads():
        yield _Served(None, policy, background, settings, folder)
        return
    shutil.rmtree(folder, ignore_errors=True)
    try:
        opening = open_fleet(settings.servers, policy.folder, needs, run.local / "sglang")
        with background.holding(opening) as fleet:
            yield _Served(fleet, policy, background, settings, folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _weights_folder(settings: RunConfig, run: RunFolder) -> Path:
    if shared := settings.servers.sglang_weights_dir:
        name = hashlib.sha256(str(run.path).encode()).hexdigest()[:12]
        return Path(shared).expanduser() / f"whiffletree-{name}"
    return run.local / "published"
