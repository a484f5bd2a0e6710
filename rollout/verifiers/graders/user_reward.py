"""Grades by a user's plain function of the reply and the row."""

import asyncio
import concurrent.futures
import copy
import inspect
import threading
from collections.abc import Callable
from typing import Any

import msgspec

from whiffletree.harness_space.sandbox import Sandbox
from whiffletree.harness_space.user_code import load_object
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.task import Verdict
from whiffletree.rollout.verifiers.graders.base import Grader
from whiffletree.rollout.verifiers.grading import CheckerError

type RewardFunction = Callable[[str, dict[str, Any]], Any]


class UserReward(msgspec.Struct, frozen=True):
    function: RewardFunction
    row: dict[str, Any]

    async def __call__(self, sandbox: Sandbox, last_message: str) -> Verdict:
        called: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def call() -> None:
            try:
                called.set_result(self.function(last_message, copy.deepcopy(self.row)))
            except BaseException as error:
                # asyncio would exit on the others, or never deliver them.
                plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
                called.set_exception(error if plain else RuntimeError(repr(error)))

        # A thread of its own: one that hangs holds up no other episode, nor the exit.
        called.set_running_or_notify_cancel()
        threading.Thread(target=call, daemon=True).start()
        result = await asyncio.wrap_future(called)
        result = await result if inspect.isawaitable(result) else result
        if isinstance(result, Verdict):
            return result
        if not hasattr(result, "__float__"):
            raise CheckerError(f"the grader returned {type(result).__name__}, not a number")
        return Verdict(float(result))


def load_grader(spec: str) -> Grader:
    if not callable(function := load_object(spec)):
        raise InputError(f"{spec}: not a function")
    try:
        inspect.signature(function).bind("reply", {})
    except TypeError:
        raise InputError(f"{spec}: must take two arguments, the reply and the row") from None
    return Grader(lambda example: (UserReward(function, example.row), ""), needs=())
