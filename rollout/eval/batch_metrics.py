"""The metrics of a batch of episodes that need no training step."""

import collections
import logging
import re
import statistics
from collections.abc import Sequence
from typing import Any

from whiffletree.proxy.errors import InfrastructureError
from whiffletree.rollout.episode import Episode, are_tied
from whiffletree.rollout.eval.intervals import means_by
from whiffletree.rollout.shards import Shard
from whiffletree.rollout.tree import calls_of, sequence_tokens

log = logging.getLogger(__name__)

_MOST_CAUSES = 5


def require_scored(episodes: Sequence[Episode], failed_share: float = 1) -> None:
    """Raises if every episode failed, or if more than `failed_share` of them did."""
    failed = sum(bool(episode.failure) for episode in episodes)
    if failed == len(episodes) or failed > failed_share * len(episodes):
        raise InfrastructureError(commonest_failure(episodes))


def commonest_failure(episodes: Sequence[Episode]) -> str:
    """Says how many episodes failed, and the commonest cause. At least one must have failed."""
    failures = [episode.failure for episode in episodes if episode.failure]
    kinds = list(map(_kind, failures))
    cause = failures[kinds.index(statistics.mode(kinds))]
    count = f"{len(failures)} of {len(episodes)} episodes failed"
    count = "the episode failed" if len(episodes) == 1 else count
    which = "; the commonest cause" if len(set(kinds)) > 1 else ""
    return f"{count}{which}: {cause}"


def _kind(failure: str) -> str:
    """Causes that differ only in an id, a port or a count are one cause."""
    return re.sub(r"\w*\d\w*", "", failure)


def report_failures(episodes: Sequence[Episode]) -> None:
    """Raises if all have failed, and otherwise warns of each cause, the commonest first."""
    require_scored(episodes)
    by_cause = collections.defaultdict(list)
    for each in episodes:
        if each.failure:
            by_cause[_kind(each.failure)].append(each)
    causes = sorted(by_cause.values(), key=len, reverse=True)
    for first, *others in causes[:_MOST_CAUSES]:
        alike = f", and {len(others)} more likewise" * bool(others)
        log.warning("%s failed in %s%s: %s", first.task, first.harness, alike, first.failure)
    if rest := sum(map(len, causes[_MOST_CAUSES:])):
        log.warning("%d more failed for other causes, which the viewer shows", rest)


def batch_metrics(shard: Shard) -> dict[str, Any]:
    episodes = shard.episodes
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    groups = collections.defaultdict(list)
    for each in episodes:
        if each.reward is not None:
            groups[each.task, each.harness].append(each.reward)
    by_source = means_by(
        (e.source, e.reward) for e in episodes if e.source and e.reward is not None
    )
    parts = means_by(part for each in episodes for part in each.reward_parts.items())
    return {
        "reward_mean": statistics.fmean(rewards),
        "episodes": len(rewards),
        "failed_episodes": len(episodes) - len(rewards),
        "verifier_errors": sum(episode.verifier_error for episode in episodes),
        "mixed_groups": statistics.fmean(not are_tied(each) for each in groups.values()),
        **({"source_rewards": by_source} if by_source else {}),
        **({"reward_parts": parts} if parts else {}),
        "tree_tokens": len(shard.tree.token),
        "sequence_tokens": sequence_tokens(shard.tree, episodes),
        "sampled_tokens": len(shard.tree.rows.node),
        "tool_calls": sum(episode.tool_calls for episode in episodes),
        "endings": collections.Counter(each.ending for each in episodes if not each.failure),
        "roles": collections.Counter(call.role for call in calls_of(episodes)),
        "forks": collections.Counter(call.fork for call in calls_of(episodes) if call.fork),
        **({} if shard.tree.routes is None else {"route_conflicts": shard.tree.route_conflicts}),
    }
