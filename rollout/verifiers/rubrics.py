"""A verifier that shows an agent's work to a judge, and weighs the marks that it gives."""

import asyncio
import json
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from whiffletree.harness_space.sandbox import FileError, Sandbox
from whiffletree.proxy.chat import Message
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.sandboxes.waiting import off_the_clock
from whiffletree.rollout.task import Verdict
from whiffletree.rollout.verifiers.documents import to_text
from whiffletree.rollout.verifiers.grading import CheckerError
from whiffletree.rollout.verifiers.judge import Derailed, JudgeConfig, ask_for_json

_MOST_FILES = 40
_FILE_BYTES = 2**23
_NOT_WORK = {"__pycache__", "node_modules"}
_INSTRUCTIONS = """\
You grade the work of an AI agent against a rubric. Go by what its files and actions show, not by \
what it claims. Work that is missing earns 0. Long texts are cut, with a note where they are.

# The task that it was given
{task}

# The rubric
{criteria}

# Your reply
One mark for each criterion, in order, in this form:
{{"marks": [{{"criterion": 1, "reason": "one sentence", "score": 0}}]}}
{scale}"""
_PASS_OR_FAIL = "A score is 1 if every part of the criterion is met, and otherwise 0."
_GRADED = "A score runs from 0, not met at all, to 1, met in full."


class Criterion(msgspec.Struct, frozen=True):
    text: str
    weight: float = 1.0


class _Mark(msgspec.Struct):
    criterion: int
    score: Annotated[float, Meta(ge=0, le=1)]
    reason: str = ""


class _Marks(msgspec.Struct):
    marks: list[_Mark]


class Rubric(msgspec.Struct, frozen=True):
    judging: JudgeConfig
    task: str
    criteria: Sequence[Criterion]
    starting_files: Mapping[str, bytes] = {}
    """The task's own files. Those that the agent left unchanged are not shown to the judge."""
    pass_or_fail: bool = False
    deliverables: str | None = None
    """If this folder is given, the judge sees only the files in it."""

    def __post_init__(self) -> None:
        weights = [criterion.weight for criterion in self.criteria]
        if not self.criteria or not all(criterion.text.strip() for criterion in self.criteria):
            raise InputError("the rubric, or one of its criteria, is empty")
        if min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise InputError("the rubric's weights must be 0 or more, and not all 0")

    async def __call__(
        self, sandbox: Sandbox, last_message: str, transcript: Sequence[Message] = ()
    ) -> Verdict:
        room = self.judging.judge_characters
        work: dict[str, Any] = {}
        if self.deliverables is None:
            work["last_message"] = _cut(last_message, room // 4)
            work["actions"] = _cut(_list_actions(transcript), room // 4)
        room -= sum(map(len, work.values()))
        work["files"] = await _read_files(sandbox, self.deliverables, self.starting_files, room)
        if self.deliverables and not work["files"]:
            return Verdict(0.0, f"no files in {self.deliverables}")
        nothing = {key: type(value)() for key, value in work.items()}
        try:
            with off_the_clock():
                marks = await ask_for_json(
                    self.judging, self._instructions(), work, self._read_marks, nothing
                )
        except Derailed as error:
            raise CheckerError(f"the judge works, but not on this episode: {error}") from None
        scores = [float(mark.score == 1) if self.pass_or_fail else mark.score for mark in marks]
        weights = [criterion.weight for criterion in self.criteria]
        lines = [f"model-labelled by {self.judging.judge_model}"] + [
            f"{mark.criterion}. {score:g} (weight {weight:g}): {mark.reason[:300]}"
            for mark, score, weight in zip(marks, scores, weights, strict=True)
        ]
        earned = sum(score * weight for score, weight in zip(scores, weights, strict=True))
        return Verdict(earned / sum(weights), "\n".join(lines))

    def _instructions(self) -> str:
        criteria = (f"## Criterion {n}\n{each.text}" for n, each in enumerate(self.criteria, 1))
        scale = _PASS_OR_FAIL if self.pass_or_fail else _GRADED
        return _INSTRUCTIONS.format(task=self.task, criteria="\n\n".join(criteria), scale=scale)

    def _read_marks(self, text: str) -> list[_Mark]:
        marks = msgspec.json.decode(text, type=_Marks, strict=False).marks
        marks.sort(key=lambda mark: mark.criterion)
        if [mark.criterion for mark in marks] != list(range(1, len(self.criteria) + 1)):
            raise ValueError("expected one mark for each criterion")
        return marks


def _list_actions(transcript: Sequence[Message]) -> str:
    lines = []
    for message in transcript:
        if message.role == "tool":
            lines.append(f"result: {_cut(message.content, 300)!r}")
        for call in message.tool_calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            lines.append(f"call: {_cut(f'{call.name!r} {arguments}', 600)}")
    return "\n".join(lines)


async def _read_files(
    sandbox: Sandbox, folder: str | None, starting: Mapping[str, bytes], room: int
) -> dict[str, str]:
    """New and changed files, the nearest first, in about `room` characters."""
    listing = await sandbox.run(f"find {shlex.quote(folder or '.')} -type f")
    found = [PurePosixPath(line) for line in listing.stdout.split("\n") if line]
    paths = [
        str(path)
        for path in sorted(found, key=lambda path: (len(path.parts), path))
        if not any(part.startswith(".") or part in _NOT_WORK for part in path.parts[:-1])
    ]
    known = set(starting)
    texts: dict[str, str] = {}
    for path in sorted(paths, key=known.__contains__):
        if len(texts) == _MOST_FILES:
            texts["..."] = "[there are more files]"
            break
        try:
            data = await _read_start(sandbox, path)
        except FileError:
            data = b"[cannot be read]"
        if path not in known or data != starting[path]:
            name = _cut(path, max(40, room // (2 * _MOST_FILES)))
            with off_the_clock():  # Reading a PDF has its own limit, which load does not affect.
                texts[name] = _cut(await asyncio.to_thread(to_text, data), room)
    room -= sum(map(len, texts))
    # Shortest first, so that what they leave of their share goes to the longer ones.
    for done, name in enumerate(sorted(texts, key=lambda name: len(texts[name]))):
        texts[name] = _cut(texts[name], room // (len(texts) - done))
        room -= len(texts[name])
    return texts


async def _read_start(sandbox: Sandbox, path: str) -> bytes:
    data = await sandbox.read(path, _FILE_BYTES + 1)
    return data if len(data) <= _FILE_BYTES else data[: 2**15] + b"[the rest is cut]"


def _cut(text: str, most: int) -> str:
    if len(text) > most:
        note = "[... cut ...]"
        kept = max(0, most - len(note)) // 2
        text = text[:kept] + note + text[len(text) - kept :]
    return text.encode(errors="replace").decode()
