"""Whole training runs with slow tools: overlapped, beside synchronous."""

import asyncio
import contextlib
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.jobs.train import train
from whiffletree.harness_space.sandbox import Sandbox
from whiffletree.proxy.chat import ChatRequest, Message
from whiffletree.proxy.client import connect
from whiffletree.proxy.endpoint import Endpoint
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.rollout.eval.scores import Evaluation
from whiffletree.rollout.task import Task, Verdict
from whiffletree.tools.benchmarks.result import Result
from whiffletree.tools.flags import parse

_STEPS, _WARM_UP, _BOUND = 12, 2, 1
_TURNS, _MEDIAN_SECONDS, _SPREAD = 3, 0.5, 0.7


class _SlowTools:
    """After each reply it waits for a log-normal time, as for a build or a test."""

    id = "slow-tools"

    async def run(self, prompt: str, sandbox: Sandbox, endpoint: Endpoint) -> str:
        messages = [Message("user", prompt)]
        async with connect(endpoint) as ask:
            for _ in range(_TURNS):
                reply = await ask(ChatRequest(tuple(messages)))
                luck = random.Random(reply.content).lognormvariate(0, _SPREAD)
                await asyncio.sleep(_MEDIAN_SECONDS * luck)
                messages += [reply, Message("user", "Go on.")]
        return reply.content


HARNESS = _SlowTools()


def tasks() -> list[Task]:
    async def is_odd(sandbox: Sandbox, last_message: str) -> Verdict:
        return Verdict(len(last_message) % 2)

    return [Task(str(number), f"Task {number}.", is_odd) for number in range(64)]


class _Steps(list[dict[str, Any]]):
    def counting(self, what: str, total: int) -> AbstractContextManager[Callable[[], None]]:
        return contextlib.nullcontext(lambda: None)

    def stepped(self, stage: str, total: int, metrics: dict[str, Any]) -> None:
        self.append(metrics)

    def evaluated(self, result: Evaluation) -> None:
        pass


def _seconds_a_step(bound: int) -> tuple[float, int]:
    """The mean seconds of a step, and the number of groups that steps had to wait for."""
    flags = ["--config=smoke", "--mesh=data=1", "--warm_start_steps=0", "--eval_episodes=0"]
    flags += [f"--tasks={__name__}:tasks", f"--harnesses={__name__}:HARNESS"]
    flags += ["--max_reply_tokens=16", "--checkpoint_every=999"]
    flags += [f"--steps={_STEPS + _BOUND}", f"--max_staleness={bound}"]
    with tempfile.TemporaryDirectory() as folder:
        train(parse(TrainConfig, [*flags, f"--run_dir={folder}"]), steps := _Steps())
    if max(each["staleness_max"] for each in steps) > bound:
        raise InfrastructureError(f"overlap: a token was more than {bound} steps old")
    timed = steps[_WARM_UP:_STEPS]  # the first steps compile, and the last admit nothing
    seconds = statistics.fmean(each["step_seconds"] for each in timed)
    return seconds, sum(each["stale_groups"] for each in timed)


def overlap() -> Iterator[Result]:
    (synchronous, _), (overlapped, awaited) = _seconds_a_step(0), _seconds_a_step(_BOUND)
    setting = (
        f"tiny model, 4 x 8 episodes, {_TURNS} tool waits of median {_MEDIAN_SECONDS} s; "
        f"--max_staleness={_BOUND} against 0; {awaited} groups waited for at the bound"
    )
    yield Result("overlap", overlapped, synchronous, synchronous / overlapped, "s a step", setting)
