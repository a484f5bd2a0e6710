"""The context component: the full history, a summary, or a short window with a side file."""

import contextlib
from collections.abc import Sequence

from whiffletree.harness_space.actions import Action
from whiffletree.harness_space.part import Conversation, Part, outline
from whiffletree.harness_space.sandbox import FileError
from whiffletree.proxy.chat import ChatRequest, Message

SIDE_FILE = ".notes.md"


class FullHistory(Part):
    pass


class Summarised(Part):
    """At `limit` turns it asks the model for a summary, and keeps the last `keep` turns."""

    instructions = "Old turns get summarised."
    keep, limit = 5, 8

    async def after_turn(self, conversation: Conversation) -> None:
        if len(conversation.turns) < self.limit:
            return
        question = "Sum up your work so far in a few lines. Call no tool."
        if conversation.summary:
            question += f" Include your earlier summary: {conversation.summary}"
        messages = (*conversation.messages(), Message("user", question))
        reply = await conversation.ask(ChatRequest(messages, conversation.tools, role="summary"))
        conversation.summary = reply.content or conversation.summary
        del conversation.turns[: -self.keep]
        conversation.recap = await self._recap(conversation)

    async def _recap(self, conversation: Conversation) -> str:
        return f"Summary of your work so far: {conversation.summary}"

    def model_asides(self, actions: Sequence[Action], done: int) -> list[Message]:
        due = done >= self.limit and (done - self.limit) % (self.limit - self.keep) == 0
        return [Message("assistant", f"So far: {outline(actions[:done])}.")] if due else []


class Windowed(Summarised):
    instructions = f"Old turns get moved to {SIDE_FILE}."
    keep, limit = 3, 5

    async def _recap(self, conversation: Conversation) -> str:
        with contextlib.suppress(FileError):  # an agent that blocks the path loses its notes
            await conversation.sandbox.write(SIDE_FILE, f"{conversation.summary}\n".encode())
        return f"Your earlier work is summed up in {SIDE_FILE}."


LEVELS = (FullHistory(), Summarised(), Windowed())
