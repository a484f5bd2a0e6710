"""SFT on reference solutions, played through the harnesses."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.runtime.session import Workbench
from whiffletree.harness_space.harness import Demonstrating, Harness
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.sampler import derive_seed
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.execution.assignment import demonstration_jobs
from whiffletree.rollout.execution.demonstrations import demonstrate
from whiffletree.rollout.task import Task, TaskSet

_SPARE_DRAWS = 8


@dataclasses.dataclass(frozen=True)
class Teacher:
    settings: TrainConfig
    tasks: Sequence[Task]
    harnesses: Sequence[Harness]

    @classmethod
    def of(cls, settings: TrainConfig, tasks: TaskSet, harnesses: Sequence[Harness]) -> Self:
        """With the tasks and harnesses that SFT can use. Tasks made on demand are trusted."""
        solved, able = tasks.train, [each for each in harnesses if isinstance(each, Demonstrating)]
        if isinstance(solved, list | tuple):
            solved = [task for task in solved if task.reference is not None]
        if settings.warm_start_steps or (settings.algorithm == "sft" and not settings.shards):
            remedy = "pass --warm_start_steps=0 --algorithm=grpo"
            if not solved:
                raise InputError(f"{settings.tasks}: no task has a reference for SFT; {remedy}")
            if not able:
                raise InputError(
                    f"{settings.harnesses}: no harness has a `demonstration`; {remedy}"
                )
        return cls(settings, solved, able)

    def lesson(self, bench: Workbench, number: int) -> list[Episode]:
        """The demonstrations of an SFT step, counted from the first of the warm start."""
        count, seed = self.settings.demonstrations_per_step, self.settings.seed
        episodes: list[Episode] = []
        # One unlucky draw must not end the run.
        for each in seed, *(derive_seed(seed, "spare", n + 1) for n in range(_SPARE_DRAWS)):
            if all(episode.failure for episode in episodes):
                bench.background.check_stop()
                jobs = demonstration_jobs(self.tasks, self.harnesses, count, each, number)
                episodes += demonstrate(bench.runner, jobs)
        return episodes
