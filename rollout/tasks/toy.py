"""Tasks small enough for a model of a few hundred thousand weights to half learn in seconds."""

from whiffletree.harness_space.actions import Shell
from whiffletree.rollout.task import Task, TaskSet
from whiffletree.rollout.verifiers.files import ExpectedWorkspace, Folder

COLOURS = ("red", "green", "blue", "black")


def colours() -> TaskSet:
    def tasks(*verbs: str) -> list[Task]:
        return [
            Task(
                f"{verb}-{colour}".lower(),
                f"{verb} a folder named {colour}.",
                ExpectedWorkspace({colour: Folder()}),
                reference=(Shell(f"mkdir {colour}"),),
            )
            for verb in verbs
            for colour in COLOURS
        ]

    return TaskSet(tasks("Make", "Create", "Add"), tasks("Start"))
