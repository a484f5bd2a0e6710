"""Where tasks come from."""

from whiffletree.rollout.tasks.sources import load_tasks

__all__ = ["load_tasks"]
