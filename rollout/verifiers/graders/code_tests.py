"""Grades a Python program by its tests, in the sandbox."""

import json
import re
import textwrap
from pathlib import Path

import msgspec

from whiffletree.harness_space.sandbox import FileError, Sandbox
from whiffletree.rollout.task import Verdict
from whiffletree.rollout.verifiers.commands import VERIFIER_FOLDER, read_exit_code, run_checker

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
        found = _BLOCK.findall(reply)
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
