"""Run folders for the viewer, and a viewer on a free port."""

import contextlib
import shutil

from support import call

from whiffletree.harness_space.space import STANDARD
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.execution.event_loop import open_event_loop
from whiffletree.rollout.shards import write_shard
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.tools.viewer.server import application, listening


def new_run(location, tokenizer_folder=None, verb="train", **settings):
    folder = RunFolder(location)
    with folder.claimed(verb, settings, ()):
        if tokenizer_folder:
            folder.model.mkdir()
            shutil.copy(tokenizer_folder / "tokenizer.json", folder.model)
    return folder


def add_step(folder, step, episodes):
    write_shard(folder.shard(f"step-{step:06}"), episodes)
    folder.metrics.append({"step": step, "reward_mean": 1 / step})


def graded_by_tools(count):
    """Episodes that fail just where the harness has opaque tool names."""
    harnesses = STANDARD.ids()[::7]
    chosen = [harnesses[at % len(harnesses)] for at in range(count)]
    return [
        Episode(f"sum-{at % 11}", harness, (call([1, 2], [3, 4]),), float(harness[1] != "2"))
        for at, harness in enumerate(chosen)
    ]


@contextlib.contextmanager
def viewing(folder):
    with (
        open_event_loop() as background,
        background.holding(listening(application(str(folder.path)), 0)) as url,
    ):
        yield url
