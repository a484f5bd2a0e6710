"""The workflow component: no rule, a plan first, or a plan and progress reports.

A call that comes before a required plan or report is not run.
"""

import re
from collections.abc import Sequence

from whiffletree.harness_space.actions import Action
from whiffletree.harness_space.part import Conversation, Part, outline
from whiffletree.proxy.chat import Message

CHECK_EVERY = 3


def _writes(label: str, text: str) -> bool:
    return re.search(rf"\b{label}\W{{0,2}}:\W*\w", text, re.IGNORECASE) is not None


class Free(Part):
    pass


class PlanFirst(Part):
    instructions = "Before acting, write Plan: and your plan."

    def interject(self, reply: Message, conversation: Conversation) -> str | None:
        if conversation.steps:
            return None
        planned = [_writes("Plan", text) for _, text in conversation.said]
        if reply.tool_calls:
            return None if any(planned) else "Not run. First write Plan: and your plan."
        return "Go ahead." if planned[-1] and not any(planned[:-1]) else None

    def model_preface(self, actions: Sequence[Action], done: int) -> str:
        return f"Plan: {outline(actions)}." if actions and not done else ""


class PlanAndCheck(PlanFirst):
    instructions = f"{PlanFirst.instructions} Report every {CHECK_EVERY} steps."

    def interject(self, reply: Message, conversation: Conversation) -> str | None:
        if not _check_due(conversation.steps):
            return super().interject(reply, conversation)
        since = [text for steps, text in conversation.said if steps == conversation.steps]
        reported = [_writes("Progress", text) for text in since]
        if reply.tool_calls:
            return None if any(reported) else "Not run. First write Progress: and where you are."
        return "Go on." if reported[-1] and not any(reported[:-1]) else None

    def reminder(self, conversation: Conversation) -> str | None:
        due = _check_due(conversation.steps)
        return "Before another call, write Progress: and where you are." if due else None

    def model_preface(self, actions: Sequence[Action], done: int) -> str:
        if _check_due(done) and done < len(actions):
            return f"Progress: {done} steps done; next, {outline(actions[done : done + 1])}."
        return super().model_preface(actions, done)


def _check_due(steps: int) -> bool:
    return steps > 0 and steps % CHECK_EVERY == 0


LEVELS = (Free(), PlanFirst(), PlanAndCheck())
