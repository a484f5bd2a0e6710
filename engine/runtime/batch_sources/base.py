"""What the training loop asks of a batch source."""

from typing import Any, NamedTuple, Protocol

from whiffletree.rollout.shards import Shard


class Batch(NamedTuple):
    shard: Shard
    """The episodes, and the token tree that their calls merge into."""
    metrics: dict[str, Any]
    """About how the batch was made."""


class BatchSource(Protocol):
    on_policy: bool
    """Whether it samples from the policy, whose weights must then be published for each step."""

    def batch(self, step: int) -> Batch:
        """Called for each step in turn, counted from 1. A resumed run starts in the middle."""
        ...
