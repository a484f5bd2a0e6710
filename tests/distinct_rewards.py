"""Tasks whose rewards cannot tie within a group, whatever is sampled."""

import itertools

from whiffletree.rollout.task import Task, Verdict


def tasks():
    turns = itertools.count()

    async def next_in_turn(sandbox, last_message):
        return Verdict(next(turns) % 97 / 97)

    return [Task(str(number), f"Task {number}.", next_in_turn) for number in range(64)]


FLAG = f"--tasks={__file__}:tasks"
