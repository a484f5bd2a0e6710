"""The errors that every folder tells apart, and helpers for wording them."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The user gave something unusable. The message is one line: the place, then the cause."""


class InfrastructureError(RuntimeError):
    """A sandbox or server broke through no act of the policy, so the episode has no reward."""


class Stopped(BaseException):
    """Raised after SIGTERM, once the run reaches a point at which it can stop safely."""


def find_close(name: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(choices), n=1)), None)


def suggest(name: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    known = list(choices)
    if close := find_close(name, known):
        return f"; did you mean {close!r}?"
    return f"; choose from {', '.join(known)}" if 0 < len(known) <= 20 else ""


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
