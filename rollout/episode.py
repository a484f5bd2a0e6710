"""One attempt at one task through one harness."""

import msgspec

from whiffletree.proxy.call import Call
from whiffletree.rollout.artifacts import Artifact


class Episode(msgspec.Struct, frozen=True):
    task: str
    harness: str
    calls: tuple[Call, ...]
    reward: float | None = None
    failure: str | None = None
    """Set in place of a reward when the infrastructure broke. A failure is not a zero."""
    ending: str = "finished"
    """Or the budget that ran out, or `harness_crashed`."""
    detail: str = ""
    """What the verifier said."""
    files: tuple[Artifact, ...] = ()
    """What the agent made, changed or deleted in its workspace."""
    files_left_out: int = 0
    """How many more there were than `keep_files`."""
    verifier_error: bool = False
    """The verifier broke, and `detail` says how."""
    source: str = ""
    """The task's source, in a run that mixes several."""
    task_digest: str = ""
    """Of the task's content; empty in episodes that were stored without one."""

    def __post_init__(self) -> None:
        if (self.reward is None) == (self.failure is None):
            raise ValueError("an episode has either a reward or a failure")

    @property
    def sampled_tokens(self) -> int:
        return sum(len(call.sampled_ids) for call in self.calls)

    @property
    def trainable(self) -> bool:
        return not any(call.relayed for call in self.calls)

    @property
    def tool_calls(self) -> int:
        return sum(call.tool_calls for call in self.calls)
