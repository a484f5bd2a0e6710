"""The episodes of another run, as batches to learn from."""

import collections
import itertools

import msgspec

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.filesystem import read_if_there, write_whole
from whiffletree.rollout.shards import Shard, read_shard
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.rollout.tree import build_tree, calls_of


class StoredBatches:
    """A batch is one step of `collect` or `train`, or `groups_per_step` groups from `serve`."""

    def __init__(
        self,
        source: RunFolder,
        run: RunFolder,
        groups_per_step: int,
        needed: int = 0,
        min_reward: float | None = None,
    ) -> None:
        """Refuses a source with fewer batches than `needed`. With `min_reward`, only episodes
        that have earned it are used."""
        self._folder, self._min_reward, self._batches = source, min_reward, list[list[str]]()
        # The source may grow or be pruned, and a resumed run must keep its order.
        order = run.path / "batches.json"
        if run.metrics.read() and (kept := read_if_there(order)):
            self._batches = msgspec.json.decode(kept, type=list[list[str]])
        if len(self._batches) < max(needed, 1):
            self._batches += self._unused_batches(groups_per_step)
            self._require(needed)
            write_whole(order, msgspec.json.encode(self._batches))

    def _require(self, needed: int) -> None:
        path, count = self._folder.path, len(self._batches)
        which = (
            "" if self._min_reward is None else f" that reach --sft_min_reward={self._min_reward:g}"
        )
        if not count:
            raise InputError(f"--shards: {path} holds no episodes{which or ' to learn from'}")
        if count < needed:
            raise InputError(
                f"--steps={needed}: {path} has episodes{which} for only {count}; pass "
                f"--steps={count}, or --repeat_shards to go through them again"
            )

    def has_groups(self) -> bool:
        episodes = self.shard(1).episodes
        return len({(each.task, each.harness) for each in episodes}) < len(episodes)

    def shard(self, step: int) -> Shard:
        """After the last batch, the first comes again."""
        names = self._batches[(step - 1) % len(self._batches)]
        if len(names) == 1 and self._min_reward is None:
            return read_shard(self._folder.shard(names[0]), prompts=False)
        shards = [read_shard(self._folder.shard(name)) for name in names]
        episodes = tuple(each for shard in shards for each in shard.episodes if self._is_used(each))
        return Shard(build_tree(calls_of(episodes)), episodes)

    def _is_used(self, episode: Episode) -> bool:
        if episode.reward is None or self._min_reward is None:
            return episode.reward is not None
        return episode.reward >= self._min_reward and not episode.verifier_error

    def _unused_batches(self, groups_per_step: int) -> list[list[str]]:
        def used(name: str) -> list[Episode]:
            episodes = read_shard(self._folder.shard(name), prompts=False).episodes
            return list(filter(self._is_used, episodes))

        names = sorted(set(self._folder.shard_names()).difference(*self._batches))
        steps = [name for name in names if name.startswith("step-")]
        batches = [[name] for name in steps if self._min_reward is None or used(name)]
        groups = collections.defaultdict[tuple[str, str], list[str]](list)
        for name in names:
            for episode in used(name) if name.startswith("episode-") else ():
                groups[episode.task, episode.harness].append(name)
        for some in itertools.batched(groups.values(), groups_per_step):
            batches.append([name for group in some for name in group])
        return batches
