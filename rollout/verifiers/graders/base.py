"""What a grader is: a way to make the verifier of one row of a data set."""

from collections.abc import Callable
from typing import Any, NamedTuple

from whiffletree.rollout.task import Verifier


class Example(NamedTuple):
    """One row of a data set, as a grader sees it."""

    row: dict[str, Any]
    question: str
    cell: Callable[[str], Any]
    """Gives the row's `answer`, `choices` or `tests`, whatever their columns are called."""
    tolerance: Callable[[], float]
    """Gives the relative error that the row, or else the data set, allows in a number."""
    ask_for_answer: str
    """The sentence that asks for an answer in a form that `final_answer` finds."""


class Grader(NamedTuple):
    make_verifier: Callable[[Example], tuple[Verifier, str]]
    """Gives the verifier and a sentence to end the prompt, or raises `InputError` on a bad row."""
    needs: tuple[str, ...] = ("answer",)
    """The cells that it reads, the right answer last. A data set must have a column for each."""
    needs_processes: bool = False
    """Whether the verifier runs real programs, which the embedded sandbox cannot."""
