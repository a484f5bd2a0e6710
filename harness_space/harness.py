"""What the rest of the system needs from a harness."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from whiffletree.harness_space.actions import Action
from whiffletree.harness_space.sandbox import Sandbox
from whiffletree.proxy.chat import Message
from whiffletree.proxy.endpoint import Endpoint


@runtime_checkable
class Harness(Protocol):
    @property
    def id(self) -> str: ...

    async def run(self, prompt: str, sandbox: Sandbox, endpoint: Endpoint) -> str:
        """Works on the task with the model at `endpoint`, and returns the last message."""
        ...


@runtime_checkable
class Demonstrating(Harness, Protocol):
    def demonstration(self, actions: Sequence[Action], answer: str) -> list[Message]:
        """The replies with which a model would take `actions` and then give `answer`.

        They come in the order in which `run` asks for them.
        """
        ...
