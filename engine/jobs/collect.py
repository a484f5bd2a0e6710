"""Batches of episodes from a fixed model, stored for `train --shards` or another trainer."""

from whiffletree.engine.config import CollectConfig
from whiffletree.engine.runtime.batch_sources import sampled
from whiffletree.engine.runtime.session import (
    Progress,
    fitted_to,
    harnesses_of,
    tasks_of,
    workbench,
)
from whiffletree.rollout.eval.batch_metrics import batch_metrics


def collect(settings: CollectConfig, progress: Progress) -> None:
    """The same command resumes, and more `steps` add to what is there."""
    harnesses = harnesses_of("harnesses", settings.harnesses, settings)
    settings = fitted_to(harnesses, settings)
    tasks = tasks_of(settings, harnesses)
    with workbench("collect", settings, tasks, harnesses, progress, ("steps",)) as bench:
        bench.folder.accept()
        bench.folder.metrics.keep(lambda line: True)  # a killed run may have left half a line
        steps = range(len(bench.folder.metrics.read()) + 1, settings.steps + 1)
        with sampled(bench, settings, harnesses, steps) as feed:
            for step in steps:
                shard, metrics = feed(step, None)
                metrics = {"step": step} | batch_metrics(shard) | metrics
                bench.folder.metrics.append(metrics)
                progress.stepped("collect", settings.steps, metrics)
