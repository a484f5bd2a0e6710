"""Batches from the shards of another run, for `--shards`."""

import tokenizers

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.parallel import multihost
from whiffletree.engine.runtime.batch_sources.base import Batch
from whiffletree.engine.runtime.session import Session
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.store.replay import StoredBatches
from whiffletree.rollout.store.run_folder import RunFolder


class StoredShards:
    on_policy = False

    def __init__(self, settings: TrainConfig, session: Session) -> None:
        source, run = RunFolder(settings.shards), session.folder
        _check_sampled_alike(source, settings, session.runner.renderer.tokenizer.get_vocab())
        first_rules, size = run.has_first_rules(), settings.assignment.groups_per_step
        least = settings.sft_min_reward if settings.algorithm == "sft" and not first_rules else None
        needed = 0 if settings.repeat_shards or first_rules else settings.steps
        self._session, self._batches = session, StoredBatches(source, run, size, needed, least)
        if settings.algorithm == "grpo" and not self._batches.has_groups():
            raise InputError(
                f"--shards: GRPO compares episodes of one task and harness, and the first batch of "
                f"{source.path} has no two such"
            )

    def batch(self, step: int) -> Batch:
        shard = self._batches.shard(step)
        if not shard.location and multihost.has_peers():  # they cannot read this host's memory
            shard = self._session.store(f"step-{step:06}", shard.episodes)
        return Batch(shard, {})


def _check_sampled_alike(source: RunFolder, settings: TrainConfig, vocab: dict[str, int]) -> None:
    """Refuses episodes whose ids or log-probs would mean something else to this run."""
    source.require_trainable()
    theirs, sampling = source.settings("collect", "train", "serve"), settings.rollouts.sampling
    tokenizer = tokenizers.Tokenizer.from_buffer((source.model / "tokenizer.json").read_bytes())
    if tokenizer.get_vocab() != vocab:
        raise InputError(f"--shards: {source.path} was sampled with another tokenizer")
    if theirs["temperature"] != sampling.temperature and settings.algorithm != "sft":
        raise InputError(f"--shards: pass --temperature={theirs['temperature']}, as it was sampled")
    if theirs["max_context"] > sampling.max_context:
        raise InputError(f"--shards: pass --max_context={theirs['max_context']}, as it was sampled")
    if theirs.get("algorithm") == "sft" != settings.algorithm:
        raise InputError(f"--shards: {source.path} holds demonstrations; pass --algorithm=sft")
