"""Graders that compare a reply's final answer with the right one."""

import re
from typing import Literal

import msgspec

from whiffletree.harness_space.sandbox import Sandbox
from whiffletree.rollout.task import Verdict
from whiffletree.rollout.verifiers.graders import notation
from whiffletree.rollout.verifiers.graders.final_answer import LONGEST_ANSWER, final_answer
from whiffletree.rollout.verifiers.graders.maths import are_equal
from whiffletree.rollout.verifiers.graders.short_text import (
    is_qualified,
    same_in_officeqa,
    same_text,
)

type Rule = Literal["auto", "math", "text", "officeqa"]

_NO_ANSWER = Verdict(0.0, f"no final answer of one line and {LONGEST_ANSWER} characters")


class ExpectedAnswer(msgspec.Struct, frozen=True):
    answer: str
    tolerance: float = 0.0
    """A share of the right number."""
    also: tuple[str, ...] = ()
    """Other answers that are accepted."""
    rule: Rule = "auto"
    """`auto` is `math`, except that a bare list of numbers must keep its order."""

    async def __call__(self, sandbox: Sandbox, last_message: str) -> Verdict:
        if (given := final_answer(last_message)) is None:
            return _NO_ANSWER
        for right in (self.answer, *self.also):
            if await self._agrees(right, given):
                return Verdict(1.0, f"answered {given!r}")
        return Verdict(0.0, f"answered {given!r}")

    async def _agrees(self, right: str, given: str) -> bool:
        if self.rule == "officeqa":
            return same_in_officeqa(right, given, self.tolerance)
        right, given = notation.tidy(right), notation.tidy(given)
        if right == given:
            return True
        ours, theirs = notation.without_unit(right), notation.without_unit(given)
        if self.rule != "text" and (
            notation.is_maths(right)
            or (notation.is_number(ours) and notation.is_maths(given))
            or (self.rule == "math" and notation.is_list_of_numbers(ours))
        ):
            theirs = re.sub(r"(?<=[\d})])( [a-z]{3,})+$", "", theirs)  # as in 3/4 cups
            return not is_qualified(right, given) and await are_equal(ours, theirs, self.tolerance)
        right = ours if notation.is_number(given) else right
        return same_text(notation.as_words(right), notation.as_words(given), self.tolerance)


class ExpectedChoice(msgspec.Struct, frozen=True):
    """The reply may give a choice's label, its text, or both."""

    labels: tuple[str, ...]
    texts: tuple[str, ...]
    right: tuple[int, ...]

    async def __call__(self, sandbox: Sandbox, last_message: str) -> Verdict:
        if (given := final_answer(last_message)) is None:
            return _NO_ANSWER
        said = _folded(given)
        pairs = list(zip(map(_folded, self.labels), map(_folded, self.texts), strict=True))
        chosen = [
            at
            for at, (label, text) in enumerate(pairs)
            if re.fullmatch(
                rf"(option |choice )?\(?{re.escape(label)}(\)?|[.):, -]+{re.escape(text)})", said
            )
        ] or [at for at, (_, text) in enumerate(pairs) if text == said]
        return Verdict(float(any(at in self.right for at in chosen)), f"answered {given!r}")


def _folded(text: str) -> str:
    return notation.as_words(notation.tidy(text)).casefold()
