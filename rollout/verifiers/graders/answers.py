"""Graders that compare a reply's final answer with the right one."""

import re
from typing import Any, Literal

import msgspec

from whiffletree.harness_space.sandbox import Sandbox
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.cells import as_text, label_choices
from whiffletree.rollout.task import Verdict, Verifier
from whiffletree.rollout.verifiers.graders import notation
from whiffletree.rollout.verifiers.graders.base import Example, Grader
from whiffletree.rollout.verifiers.graders.final_answer import (
    LONGEST_ANSWER,
    final_answer,
    marked_answer,
)
from whiffletree.rollout.verifiers.graders.maths import are_equal
from whiffletree.rollout.verifiers.graders.short_text import (
    is_qualified,
    same_in_officeqa,
    same_text,
)

type Rule = Literal["auto", "math", "text", "officeqa"]

_ANSWER_KEYS = ("ground_truth", "target", "value", "text", "aliases")
_TRUTH = {"yes": True, "true": True, "no": False, "false": False}
_NO_ANSWER = Verdict(0.0, f"no final answer of one line and {LONGEST_ANSWER} characters")


class ExpectedAnswer(msgspec.Struct, frozen=True):
    answer: str
    tolerance: float = 0.0
    """The error allowed in a number, as a share of the right one."""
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
        if _folded(right) in _TRUTH and _folded(given) in _TRUTH:
            return _TRUTH[_folded(right)] == _TRUTH[_folded(given)]
        if notation.bases(given) - (notation.bases(right) or {"10"}):  # math-verify drops them.
            return False
        given = re.sub(r"^\((\d+)\)$", r"\1", given)  # This is no accountant's negative.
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


def _read_answers(value: Any) -> list[str]:
    """The accepted answers, each taken out of its worked solution if it has one."""
    if isinstance(value, dict):
        value = [value[key] for key in _ANSWER_KEYS if key in value]
    if isinstance(value, list):
        return list(dict.fromkeys(answer for each in value for answer in _read_answers(each)))
    text = as_text(value)
    marked = marked_answer(text)
    answer = " ".join((text if marked is None else marked).split())
    if len(answer) > LONGEST_ANSWER:
        raise InputError(
            f"the answer is longer than {LONGEST_ANSWER} characters and marks no final one; "
            "name another column with answer=COLUMN, or use a rubric or a grader of your own"
        )
    return [answer] if answer else []


def _read_choices(choices: Any, answer: Any) -> ExpectedChoice:
    """The answer is a label, a choice's text, or an index from 0."""
    (labels, texts), right = label_choices(choices), []
    for each in answer if isinstance(answer, list) else [answer]:
        said, indices = as_text(each), tuple(map(str, range(len(texts))))
        ways = [labels, texts, tuple(label.lower() for label in labels), indices]
        if not isinstance(each, str) and isinstance(choices, list) and isinstance(choices[0], str):
            ways.insert(0, indices)
        if not (way := next((w for w in ways if said in w or said.strip("()") in w), None)):
            raise InputError(f"the answer {said[:60]!r} is no choice's label, text or index from 0")
        right.append(way.index(said if said in way else said.strip("()")))
    if not right:
        raise InputError("answer is empty")
    return ExpectedChoice(labels, texts, tuple(right))


def by_rule(rule: Rule) -> Grader:
    def make_verifier(example: Example) -> tuple[Verifier, str]:
        if not (answers := _read_answers(example.cell("answer"))):
            raise InputError("answer is empty")
        verifier = ExpectedAnswer(answers[0], example.tolerance(), tuple(answers[1:]), rule)
        return verifier, example.ask_for_answer

    return Grader(make_verifier)


def _choice_verifier(example: Example) -> tuple[Verifier, str]:
    choices, answer = example.cell("choices"), example.cell("answer")
    if isinstance(choices or "", str):  # This row has no list to choose from.
        return AUTO.make_verifier(example)
    answer = answer.get("ground_truth") if isinstance(answer, dict) else answer
    closing = f"The answer is the label of one choice. {example.ask_for_answer}"
    return _read_choices(choices, answer), closing


AUTO = by_rule("auto")
"""The grader of a data set that names none, and whose columns suggest none."""
CHOICE = Grader(_choice_verifier, needs=("choices", "answer"))
