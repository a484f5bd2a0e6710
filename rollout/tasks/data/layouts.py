"""Tells from a data set's columns how its rows become tasks."""

import difflib
import functools
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from whiffletree.proxy.chat import Message
from whiffletree.proxy.errors import InputError, find_close, suggest
from whiffletree.rollout import cells
from whiffletree.rollout.task import Task, Verifier
from whiffletree.rollout.tasks.data.options import DataOptions, read_tolerance
from whiffletree.rollout.tasks.entries import (
    FilesOnDisk,
    find_file,
    refuse_bad_paths,
    refuse_oversize,
)
from whiffletree.rollout.tasks.identity import Digests, question_key
from whiffletree.rollout.verifiers.graders import GRADERS
from whiffletree.rollout.verifiers.graders.answers import AUTO
from whiffletree.rollout.verifiers.graders.base import Example
from whiffletree.rollout.verifiers.graders.final_answer import (
    ASK_FOR_BOX,
    ASK_FOR_TAG,
    names_a_form,
)
from whiffletree.rollout.verifiers.graders.user_reward import load_grader

type Row = dict[str, Any]

COLUMNS = {
    "question": ("question", "problem", "prompt", "messages"),
    "answer": (
        *("answer", "answers", "reward_model", "ground_truth", "final_answer", "expected_answer"),
        *("golden_answers", "answerkey", "solution"),
    ),
    "choices": ("choices", "options"),
    "context": ("context", "contexts", "passage"),
    "tests": ("test_list", "tests", "test", "test_cases", "input_output"),
    "id": ("uid", "id", "task_id", "unique_id", "_id"),
    "source_files": ("source_files",),
    "split": ("split",),
    "tolerance": ("tolerance",),
}
"""For each part of a task, the columns that may hold it. The first that is there is taken."""
_NAMED_BY_OPTIONS = ("question", "answer", "choices", "context", "tests", "id")
_NO_SLIPS = {"content", "contest", *(name for names in COLUMNS.values() for name in names)}
_FIELD = re.compile(r"\{([^\W\d][\w. -]*)\}")


def column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


class ColumnLayout:
    def __init__(
        self, sample: Row, options: DataOptions, path: Path, is_table: bool = False
    ) -> None:
        """`sample` has a value of each column."""
        self._options, self._is_table = options, is_table
        self._folder = Path(os.path.expanduser(options.files)) if options.files else path.parent
        ignored = {column_name(each) for each in options.ignore.split("+")}
        self._found = {column_name(key): key for key in sample if column_name(key) not in ignored}
        self._listed = f"the columns are {', '.join(map(repr, list(sample)[:40]))}"
        try:
            self.columns = self._choose_columns(sample)
            self._lettered = self._lettered_choices(sample)
            self.columns["choices"] = self.columns["choices"] or "+".join(self._lettered.values())
            self._grader_name = name = self._choose_grader()
            self._refuse_gaps(sample)
        except InputError as error:
            raise InputError(f"{path}: {error}; {self._listed}") from None
        self._grader = load_grader(name) if ":" in name else GRADERS.get(name, AUTO)
        # A table's ids must be unique, so only the first two names count there.
        usual = COLUMNS["id"][: 2 if is_table else None]
        found = [self._found[name] for name in usual if name in self._found]
        self._ids = [self.columns["id"]] if options.id else found
        extras = (self.columns[part] for part in ("context", "choices", "source_files"))
        self._has_extras = any([*extras, options.template, "tests" in self._grader.needs])

    def __str__(self) -> str:
        parts = [part for part in ("question", "context", "choices") if self.columns[part]]
        shown = "the template" if self._options.template else ", ".join(map(self._name, parts))
        name, needs = self._grader_name, self._grader.needs
        if not needs:
            return f"showing {shown}, graded by {name}"
        grader = "math, or text where it is words" if name == "auto" else name
        column = self._name(needs[-1])
        return f"showing {shown}, graded against {column} as {grader}"

    def cell(self, row: Row, part: str) -> Any:
        if part == "choices" and self._lettered:
            texts = {
                k: text for k, v in self._lettered.items() if (text := cells.as_text(row.get(v)))
            }
            return {"label": list(texts), "text": list(texts.values())}
        return _at(row, column) if (column := self.columns[part]) else None

    def id(self, row: Row) -> str:
        for column in self._ids:
            if name := cells.as_text(_at(row, column)):
                return name
        return ""

    def key(self, row: Row) -> int:
        """Checks a row as `task` does, but faster, and gives the hash of its question."""
        if self._has_extras:
            task = self.task(row)
            task.prompt.encode()
            return Digests().question(task)
        question = self.cell(row, "question")
        if not (isinstance(question, str) and question.strip()):
            question = " ".join(each.content for each in self._chat(row) if each.role != "system")
        question.encode()
        self._verifier(row, question)
        return question_key(question)

    def task(self, row: Row) -> Task:
        """The task's id is empty if the row has none."""
        chat, files = self._chat(row), self._files(row)
        verifier, closing = self._verifier(row, chat[-1].content)
        asked = [chat[-1].content]
        if not self._options.template and self.columns["context"]:
            asked.insert(0, cells.read_context(self.cell(row, "context")))
        if not self._options.template and self.columns["choices"]:
            asked.append(cells.list_choices(self.cell(row, "choices")))
        if closing == ASK_FOR_BOX and any(names_a_form(each.content) for each in chat):
            closing = ""
        sources = f"Use these files in the working folder: {', '.join(files)}.\n" if files else ""
        chat[-1] = Message("user", "\n\n".join(filter(None, [*asked, sources + closing])))
        if self._options.system:
            chat = [
                Message("system", self._options.system),
                *(m for m in chat if m.role != "system"),
            ]
        return Task(
            self.id(row),
            _as_one_prompt(chat),
            verifier,
            files,
            needs_processes=self._grader.needs_processes,
            messages=tuple(chat) if len(chat) > 1 else (),
        )

    def _name(self, part: str) -> str:
        return repr(self.columns[part])

    def _choose_columns(self, sample: Row) -> dict[str, str]:
        columns = {}
        for part, usual in COLUMNS.items():
            named = getattr(self._options, part) if part in _NAMED_BY_OPTIONS else ""
            columns[part] = next((self._found[name] for name in usual if name in self._found), "")
            if named:
                columns[part] = self._column(named, sample)
        if not self._options.choices and not isinstance(
            sample.get(columns["choices"]), list | dict
        ):
            columns["choices"] = self._found.get("choices", "")  # Other `options` may be settings.
        if not self._options.question:
            # If a data set has both a question and a chat made from it, its authors train on the
            # chat.
            if isinstance(sample.get(chat := self._found.get("prompt", "")), list):
                columns["question"] = chat
            elif not columns["question"] and columns["tests"]:  # MBPP
                columns["question"] = self._found.get("text", "")
        return columns

    def _lettered_choices(self, sample: Row) -> dict[str, str]:
        """The column of each choice by its label, where they are A, B, C or option_a and so on."""
        matches = {
            re.fullmatch(r"(?:option|choice)?_?([a-j])", n): c for n, c in self._found.items()
        }
        found = dict(sorted((m[1].upper(), column) for m, column in matches.items() if m))
        answer = cells.as_text(_at(sample, self.columns["answer"])).strip("()").upper()
        fits = {"A", "B", answer} <= set(found) and not self.columns["choices"]
        return found if fits else {}

    def _column(self, name: str, sample: Row) -> str:
        column = self._found.get(column_name(name), name)
        if column not in sample and _at(sample, column) is None:
            raise InputError(f"there is no column {name!r}{_guess(name, sample)}")
        return column

    def _choose_grader(self) -> str:
        named, columns = self._options.grader, self.columns
        if named and named not in GRADERS and ":" not in named:
            raise InputError(f"no grader {named!r}{suggest(named, [*GRADERS, 'FILE.py:FUNCTION'])}")
        if named:
            return named
        answer = column_name(columns["answer"])
        if columns["tests"] and (self._options.tests or answer in ("", "solution")):
            return "code"
        if columns["choices"]:
            return "choice"
        if {"source_docs", "source_files"} <= set(self._found):
            return "officeqa"
        is_maths = "problem" in self._found or answer in ("reward_model", "solution")
        return "math" if is_maths else "auto"

    def _refuse_gaps(self, sample: Row) -> None:
        needed = [] if self._options.template else ["question"]
        if ":" not in self._grader_name:
            needed += GRADERS.get(self._grader_name, AUTO).needs
        for part in needed:
            if not self.columns[part]:
                raise InputError(
                    f"no column holds the {part}{_guess(part, self._found.values())}; "
                    f"name it with the option {part}=COLUMN, after a colon"
                )
        fields = _FIELD.findall(self._options.template)
        unused = (
            set(self._found) - _NO_SLIPS - set(map(column_name, [*self.columns.values(), *fields]))
        )
        for part in ("answer", "choices", "context", "source_files", "split", "tolerance"):
            alike = [name for name in unused if abs(len(name) - len(part)) < 2]
            slips = difflib.get_close_matches(part, alike, 1, 0.8)
            if (
                slips
                and part not in self._found
                and column_name(self.columns[part]) in ("", "solution")
            ):
                raise InputError(
                    f"did you mean {part!r} for the column {self._found[slips[0]]!r}? Rename it, "
                    f"or add the option ignore={slips[0]}"
                )
        for field in fields:
            if len(field) > 2 and f"{{{{{field}}}}}" not in self._options.template:
                self._column(field, sample)
        if self._options.template and not any(self._value(sample, f) is not None for f in fields):
            raise InputError("the template names no column, as {COLUMN}")

    def _value(self, row: Row, field: str) -> str | None:
        column = self._found.get(column_name(field), field)
        if column not in self._found.values() and _at(row, column) is None:
            return None
        read = cells.list_choices if column == self.columns["choices"] else cells.read_context
        return read(_at(row, column))

    def _chat(self, row: Row) -> list[Message]:
        question = self.cell(row, "question")
        if template := self._options.template:

            def fill(found: re.Match[str]) -> str:
                value = self._value(row, found[2]) if found[2] else found[1]
                return found[0] if value is None else value

            question = re.sub(rf"\{{(\{{[^{{}}]*\}})\}}|{_FIELD.pattern}", fill, template)
        chat = (
            cells.read_chat(question)
            if isinstance(question, list)
            else [Message("user", cells.as_text(question))]
        )
        if not chat or not chat[-1].content.strip():
            raise InputError("question is empty")
        return chat

    def _files(self, row: Row) -> FilesOnDisk | dict[str, bytes]:
        if not (listed := self.cell(row, "source_files")):
            return {}
        listed = listed if isinstance(listed, list) else re.split(r"[;\n]", cells.as_text(listed))
        names = list(dict.fromkeys(filter(None, map(cells.as_text, listed))))
        refuse_bad_paths(names, "source_files")
        try:
            paths = {
                str(PurePosixPath(n)): find_file(self._folder, n, "source_files") for n in names
            }
        except InputError as error:
            raise InputError(f"{error}; the option files=FOLDER says where they are") from None
        refuse_oversize(self._folder, sum(path.stat().st_size for path in paths.values()))
        return FilesOnDisk(paths)

    def _verifier(self, row: Row, question: str) -> tuple[Verifier, str]:
        """The row's verifier, and the sentence that tells the model how to answer."""
        cell, tolerance = functools.partial(self.cell, row), functools.partial(self._tolerance, row)
        ask = ASK_FOR_TAG if self._is_table else ASK_FOR_BOX
        return self._grader.make_verifier(Example(row, question, cell, tolerance, ask))

    def _tolerance(self, row: Row) -> float:
        own = self.columns["tolerance"] and cells.as_text(self.cell(row, "tolerance"))
        return read_tolerance(own) if own else self._options.tolerance


def _at(row: Row, column: str) -> Any:
    """A dot leads into a record, as in `extra_info.answer`."""
    if column in row:
        return row[column]
    value: Any = row
    for key in column.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _guess(name: str, columns: Collection[str]) -> str:
    return f" (is it {close!r}?)" if (close := find_close(name, columns)) else ""


def _as_one_prompt(chat: list[Message]) -> str:
    """Joins a chat into one prompt, for harnesses that have a system prompt of their own."""
    turns = any(each.role == "assistant" for each in chat)
    return "\n\n".join(f"{m.role.title()}: {m.content}" if turns else m.content for m in chat)
