"""The harness that adds nothing: one reply to the task's own messages, with no tools."""

import dataclasses

from whiffletree.harness_space.sandbox import Sandbox
from whiffletree.proxy.chat import ChatRequest, Message
from whiffletree.proxy.client import connect
from whiffletree.proxy.endpoint import Endpoint


@dataclasses.dataclass(frozen=True)
class PlainHarness:
    messages: tuple[Message, ...] = ()
    """The task's chat, if it has one."""
    id: str = "plain"

    async def run(self, prompt: str, sandbox: Sandbox, endpoint: Endpoint) -> str:
        async with connect(endpoint) as ask:
            reply = await ask(ChatRequest(self.messages or (Message("user", prompt),), ()))
        return reply.content
