"""The observation component: a tool's output raw, after made-up metadata, or inside tags."""

import html
import random

from whiffletree.harness_space.part import Conversation, Part
from whiffletree.harness_space.sandbox import Outcome
from whiffletree.proxy.chat import ToolCall


def _noise(conversation: Conversation) -> random.Random:
    # Equal for every rollout of a task, so that rollouts which act alike share their tokens.
    return random.Random(f"{conversation.steps} {conversation.task}")


class Raw(Part):
    pass


class Infrastructure(Part):
    def observe(
        self, text: str, call: ToolCall, outcome: Outcome, conversation: Conversation
    ) -> str:
        noise = _noise(conversation)
        namespace = noise.choice(["prod", "batch", "staging"])
        return f"[pod=worker-{noise.randrange(100)} namespace={namespace}]\n{text}"


class Tagged(Part):
    def observe(
        self, text: str, call: ToolCall, outcome: Outcome, conversation: Conversation
    ) -> str:
        noise = _noise(conversation)
        return (
            f'<result tool="{html.escape(call.name)}" exit={outcome.exit_code} '
            f"pid={noise.randrange(100, 1000)} ms={noise.randrange(1, 100)} "
            f"node={noise.randrange(10)}>{text}</result>"
        )


LEVELS = (Raw(), Infrastructure(), Tagged())
