"""Grades a Python program by its tests, in the sandbox."""

import ast
import builtins
import json
import re
import textwrap
from pathlib import Path
from typing import Any

import msgspec

from whiffletree.harness_space.sandbox import FileError, Sandbox
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.cells import as_text, unpacked
from whiffletree.rollout.task import Verdict
from whiffletree.rollout.verifiers.commands import VERIFIER_FOLDER, read_exit_code, run_checker
from whiffletree.rollout.verifiers.graders.base import Example, Grader
from whiffletree.rollout.verifiers.graders.final_answer import without_reasoning

ASK_FOR_CODE = "End with the whole Python code in one ```python block."

_BLOCK = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n`]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)


class CodeTests(msgspec.Struct, frozen=True):
    tests: str = ""
    """Python that raises if the code is wrong."""
    cases: tuple[tuple[str, str], ...] = ()
    """Standard input, and the output that it must give."""
    stub: str = ""
    """The code in the prompt, whose helpers the tests and the solution may use."""
    entry_point: str = ""

    async def __call__(self, sandbox: Sandbox, last_message: str) -> Verdict:
        if not (code := await self._find_code(sandbox, last_message)):
            return Verdict(0.0, "no block of Python code")
        files = {
            "job.json": json.dumps(msgspec.structs.asdict(self) | {"code": code}).encode(),
            "run.py": Path(__file__).with_name("code_runner.py").read_bytes(),
        }
        command = f"python3 -I {VERIFIER_FOLDER}/run.py {VERIFIER_FOLDER}/job.json"
        outcome = await run_checker(
            sandbox, command, VERIFIER_FOLDER, files, imports_workspace=False
        )
        return read_exit_code(outcome)

    async def _find_code(self, sandbox: Sandbox, reply: str) -> str:
        """The last block that defines something, since an example of its use may follow."""
        found = _BLOCK.findall(without_reasoning(reply))
        blocks = [code for kind, code in found if kind.lower().startswith("py")]
        blocks = blocks or [code for kind, code in found if not kind]
        defining = [code for code in blocks if re.search(r"(?m)^\s*(def|class) ", code)]
        if self.tests and defining:
            return textwrap.dedent(defining[-1])
        if blocks:  # After a stub, it may be the function's body.
            return blocks[-1] if self.stub else textwrap.dedent(blocks[-1])
        try:
            return (await sandbox.read("solution.py")).decode(errors="replace")
        except FileError:
            return ""


def _read_tests(value: Any) -> tuple[str, tuple[tuple[str, str], ...]]:
    """Python code, or pairs of a program's input and output."""
    value = unpacked(value)
    if isinstance(value, dict):
        if value.get("fn_name"):
            raise InputError("tests with an fn_name are not read; write them as assertions")
        given, wanted = (value.get(f"{key}s", value.get(key)) for key in ("input", "output"))
        if isinstance(given, list) and isinstance(wanted, list) and len(given) == len(wanted):
            value = [{"input": a, "output": b} for a, b in zip(given, wanted, strict=True)]
    value = [value] if isinstance(value, str) else value
    if value and isinstance(value, list):
        if all(isinstance(each, str) for each in value) and "".join(value).strip():
            return "\n".join(value), ()
        pairs = [(e.get("input"), e.get("output")) for e in value if isinstance(e, dict)]
        cases = tuple((a, b) for a, b in pairs if isinstance(a, str) and isinstance(b, str))
        if len(cases) == len(value):
            return "", cases
    raise InputError("the tests must be Python code, or texts of input and output")


def _make_verifier(example: Example) -> tuple[CodeTests, str]:
    row, question, value = example.row, example.question, example.cell("tests")
    tests, cases = _read_tests(value)
    if cases:
        return CodeTests(cases=cases), f"Read standard input and print the result. {ASK_FOR_CODE}"
    entry_point = as_text(row.get("entry_point"))
    setup = [*(row.get("test_imports") or ()), as_text(row.get("test_setup_code"))]
    first = tests.strip().partition("\n")[0]
    stub = question if entry_point and _is_python(question) else ""
    if not _is_python(tests := "\n".join(filter(None, [*setup, tests]))):
        raise InputError("the tests are not valid Python")
    if not _can_fail(parsed := ast.parse(tests)):
        raise InputError("the tests would pass wrong code; put `assert` before each check")
    hint = ""
    if entry_point and entry_point not in question:
        hint = f"Name the function {entry_point}. "
    # Only the tests tell the model what to name its function.
    elif not entry_point and isinstance(unpacked(value), list):
        hint = f"It must pass tests such as:\n{first}\n\n"
    return CodeTests(tests, (), stub, entry_point or _tested_builtin(parsed)), hint + ASK_FOR_CODE


def _can_fail(tests: ast.Module) -> bool:
    statements = (each.value for each in tests.body if isinstance(each, ast.Expr))
    checks = re.search(r"(?i)assert|raise|fail|exit", ast.unparse(tests))
    return bool(checks) and not any(isinstance(each, ast.Compare) for each in statements)


def _tested_builtin(tests: ast.Module) -> str:
    """The function under test, if it has a built-in's name, as in `assert sum(10, 15) == 6`.

    The solution may replace no other built-in, or its own `abs` could pass any test.
    """
    if any(isinstance(n, ast.Name) and not hasattr(builtins, n.id) for n in ast.walk(tests)):
        return ""
    names: dict[bool, set[str]] = {False: set(), True: set()}
    for call in (each for each in ast.walk(tests) if isinstance(each, ast.Call)):
        wraps = sum(isinstance(each, ast.Call) for each in ast.walk(call)) > 1
        names[wraps].add(ast.unparse(call.func))
    innermost = names[False] - names[True]
    return innermost.pop() if len(innermost) == 1 else ""


def _is_python(text: str) -> bool:
    try:
        return bool(ast.parse(text).body)
    except (SyntaxError, ValueError):
        return False


CODE = Grader(_make_verifier, needs=("tests",), needs_processes=True)
