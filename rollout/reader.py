"""Stored episodes for other trainers, as trees or as flat sequences. It needs no JAX."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.episode import Episode, with_broken_ranked_last
from whiffletree.rollout.filesystem import Place, place_of
from whiffletree.rollout.filters import Filters, trained_calls
from whiffletree.rollout.shards import read_shard
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.rollout.tree import Floats, Ints, TokenTree, calls_of

__all__ = ["Filters", "FlatSequence", "TreeShard", "read_sequences", "read_trees"]

_FOR_TRAINING = ("step", "episode")
_MAIN_CALLS = Filters()


class TreeShard(msgspec.Struct, frozen=True, eq=False):
    name: str
    tree: TokenTree
    episodes: tuple[Episode, ...]
    """Their calls' `prompt_ids` are empty: a prompt is the path above the call's first row."""
    row_episode: Ints
    row_trained: NDArray[np.bool_]


class FlatSequence(msgspec.Struct, frozen=True, eq=False):
    """The four arrays line up: entry i is about token i."""

    ids: Ints
    loss_mask: NDArray[np.bool_]
    logprobs: Floats
    """The sampler's log-probs, and 0 where the mask is false."""
    versions: Ints
    """The policy version that sampled each token, and -1 where the mask is false."""
    reward: float
    task: str
    harness: str
    shard: str
    episode: int
    """The episode's index in the shard. All its sequences share its reward."""


def read_trees(
    location: str | Place, filters: Filters = _MAIN_CALLS, stages: Collection[str] = _FOR_TRAINING
) -> Iterator[TreeShard]:
    """One shard, or those of a run whose names start with one of `stages`, one at a time."""
    for path in _shards(place_of(location), stages):
        shard = read_shard(path, prompts=False)
        episodes, call = tuple(with_broken_ranked_last(shard.episodes)), shard.tree.rows.call
        if not all(each.trainable for each in episodes):
            raise InputError(f"{path}: is not trainable: an endpoint gave its replies, and no ids")
        trained = np.array([t for each in episodes for t in trained_calls(each, filters)], bool)
        owner = np.repeat(
            np.arange(len(episodes), dtype=np.int32), [len(e.calls) for e in episodes]
        )
        yield TreeShard(path.stem, shard.tree, episodes, owner[call], trained[call])


def _shards(place: Place, stages: Collection[str]) -> list[Place]:
    if place.suffix == ".zarr":
        return [place]
    run = RunFolder(place)
    run.require_trainable()
    names, stages = run.shard_names(), [stages] if isinstance(stages, str) else stages
    wanted = [name for name in names if name.partition("-")[0] in stages]
    if "step" in stages and (elsewhere := run.episodes_elsewhere()):
        raise InputError(f"{place}: {elsewhere}; read that run, or leave 'step' out of `stages`")
    if names and not wanted:
        found = sorted({name.partition("-")[0] for name in names})
        raise InputError(f"{place}: has no shard of the stages {list(stages)}, only of {found}")
    return [run.shard(name) for name in wanted]


def read_sequences(
    location: str | Place,
    per: Literal["leaf", "call"] = "leaf",
    filters: Filters = _MAIN_CALLS,
    stages: Collection[str] = _FOR_TRAINING,
) -> Iterator[FlatSequence]:
    """Every trained token that an episode sampled is under the mask of just one sequence."""
    if per not in ("leaf", "call"):
        raise InputError(f"per={per!r}: choose from 'leaf' and 'call'")
    for shard in read_trees(location, filters, stages):
        ends = np.cumsum([0, *(len(call.sampled_ids) for call in calls_of(shard.episodes))])
        spans = map(slice, ends[:-1], ends[1:])
        for number, episode in enumerate(shard.episodes):
            own = [next(spans) for _ in episode.calls]
            own = [span for span in own if shard.row_trained[span].any()]
            for branch in _branches(shard.tree, own) if per == "leaf" else [[s] for s in own]:
                yield _flat(shard, number, np.r_[tuple(branch)])


def _branches(tree: TokenTree, calls: Sequence[slice]) -> list[list[slice]]:
    """Calls, given by their rows, in groups that lie along one path and do not overlap."""
    node = tree.rows.node
    branches: list[list[slice]] = []  # each from its leaf upwards
    for call in sorted(calls, key=lambda call: node[call.stop - 1], reverse=True):
        tip = node[call.stop - 1]
        below = (b for b in reversed(branches) if tip < node[b[-1].start] < tree.subtree_end[tip])
        if branch := next(below, None):
            branch.append(call)
        else:
            branches.append([call])
    return sorted((branch[::-1] for branch in branches), key=lambda branch: branch[-1].start)


def _flat(shard: TreeShard, number: int, rows: NDArray[np.intp]) -> FlatSequence:
    tree, episode = shard.tree, shard.episodes[number]
    path = tree.path(tree.rows.node.item(rows[-1]))
    at = np.searchsorted(path, tree.rows.node[rows])
    mask, logprobs = np.zeros(len(path), bool), np.zeros(len(path), np.float32)
    versions = np.full(len(path), -1, np.int32)
    mask[at], logprobs[at], versions[at] = True, tree.rows.logprob[rows], tree.rows.version[rows]
    assert episode.reward is not None  # no call of a failed episode is trained
    about = episode.reward, episode.task, episode.harness, shard.name, number
    return FlatSequence(tree.token[path], mask, logprobs, versions, *about)
