"""Which of an episode's calls are trained."""

from collections.abc import Sequence
from typing import Annotated, get_args

import msgspec
from msgspec import Meta

from whiffletree.proxy.call import Call
from whiffletree.proxy.chat import Role
from whiffletree.proxy.errors import InputError, suggest
from whiffletree.rollout.episode import Episode

_ROLES: tuple[str, ...] = get_args(Role.__value__)
_RETRIES = (None, "repeated_request", "reply_dropped")


class Filters(msgspec.Struct, frozen=True, kw_only=True):
    train_roles: Annotated[
        str,
        Meta(
            description="The roles of the model calls to train on, separated by commas, from "
            f"{', '.join(_ROLES)}."
        ),
    ] = "main"
    drop_dead_leaves: Annotated[
        bool,
        Meta(
            description="Train only on an episode's longest branch between one rewrite of its "
            "history and the next."
        ),
    ] = False
    max_leaves: Annotated[
        int,
        Meta(
            ge=0,
            description="Leave out of training any episode with more branches than this; 0 sets "
            "no limit.",
        ),
    ] = 0

    def __post_init__(self) -> None:
        for role in self.roles:
            if role not in _ROLES:
                raise InputError(f"--train_roles: no role is named {role!r}{suggest(role, _ROLES)}")

    @property
    def roles(self) -> list[str]:
        return [each.strip() for each in self.train_roles.split(",")]


def roles_for(train_summaries: bool) -> str:
    """Some runs hold `--train_summaries` in place of `--train_roles`."""
    return "main,summary" if train_summaries else "main"


def trained_calls(episode: Episode, filters: Filters) -> list[bool]:
    if episode.reward is None or over_branched(episode, filters):
        return [False] * len(episode.calls)
    dead = dead_leaves(episode.calls) if filters.drop_dead_leaves else set()
    roles = filters.roles
    return [call.role in roles and at not in dead for at, call in enumerate(episode.calls)]


def filter_counts(episodes: Sequence[Episode], filters: Filters) -> dict[str, int]:
    scored = [each for each in episodes if each.reward is not None]
    kept = [each for each in scored if not over_branched(each, filters)]
    dead = sum(len(dead_leaves(each.calls)) for each in kept if filters.drop_dead_leaves)
    return {"dead_leaves": dead, "over_branched_episodes": len(scored) - len(kept)}


def over_branched(episode: Episode, filters: Filters) -> bool:
    own = {at: call for at, call in enumerate(episode.calls) if call.role in ("main", "resent")}
    leaves = own.keys() - {call.follows for call in own.values()}
    return 0 < filters.max_leaves < len(leaves)


def dead_leaves(calls: Sequence[Call]) -> set[int]:
    """The main calls off the longest branch between history rewrites. Ties go to the latest."""
    segments: list[dict[int, int]] = []  # each call's depth
    for at, call in enumerate(calls):
        if call.role in ("main", "resent", "undelivered"):
            if not segments or call.fork not in _RETRIES:
                segments.append({})
            if call.role == "main":
                segments[-1][at] = 1 + segments[-1].get(_followed(call), 0)
    dead: set[int] = set()
    for depths in filter(None, segments):
        tip = max(reversed(depths), key=depths.__getitem__)
        while depths.pop(tip, None):
            tip = _followed(calls[tip])
        dead |= depths.keys()
    return dead


def _followed(call: Call) -> int:
    return -1 if call.follows is None else call.follows
