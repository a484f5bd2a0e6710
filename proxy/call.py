"""The record of one request to the model."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from whiffletree.proxy.chat import Message, Role, Tool
from whiffletree.proxy.sampler import RELAYED, Span

type StopReason = Literal["end_of_turn", "stop_string", "length"]
type ForkCause = Literal[
    "repeated_request",
    "tools_changed",
    "reply_edited",
    "reply_dropped",
    "history_rewritten",
    "compacted",
    "side_conversation",
]


class Call(msgspec.Struct, frozen=True):
    prompt_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float]
    versions: tuple[Span, ...]
    role: Role = "main"
    stop_reason: StopReason = "end_of_turn"
    tool_calls: int = 0
    fork: ForkCause | None = None
    """Why this call does not carry on from the end of an earlier one."""
    follows: int | None = None
    """The earlier call whose conversation, reply included, this one carries on."""
    messages: tuple[Message, ...] = ()
    """The messages that the request added to that conversation, followed by the reply."""
    tools: tuple[Tool, ...] = ()
    """The tools on offer; empty if this call follows another, whose tools it shares."""
    routes: bytes = b""
    """Expert choices, as in `Sample`. Earlier tokens have theirs in the call that it follows."""

    @property
    def relayed(self) -> bool:
        """Whether an outside endpoint replied, in which case the ids and log-probs are all 0."""
        return any(span.version == RELAYED for span in self.versions)


def conversation(calls: Sequence[Call], index: int) -> tuple[list[Message], tuple[Tool, ...]]:
    """The messages of a call's request and then its reply, and the tools on offer."""
    chain = [calls[index]]
    while (earlier := chain[-1].follows) is not None:
        chain.append(calls[earlier])
    return [message for call in reversed(chain) for message in call.messages], chain[-1].tools


def transcript(calls: Sequence[Call], start: int = 0) -> list[Message]:
    """The main agent's messages from call `start` on, even those later dropped or rewritten."""
    messages: list[Message] = []
    answered: set[str] = set()
    for call in calls[start:]:
        if call.role == "main":
            *sent, reply = call.messages
            # After a fork, only the messages that follow the last echoed reply are new.
            if messages and (call.fork or call.follows is None):
                echoes = [at for at, each in enumerate(sent) if each.role == "assistant"]
                sent = sent[echoes[-1] + 1 if echoes else -1 :]
            messages += [each for each in sent if each.tool_call_id not in answered] + [reply]
            answered.update(filter(None, (each.tool_call_id for each in sent)))
    return messages
