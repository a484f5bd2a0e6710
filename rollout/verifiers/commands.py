"""Verifiers that run a command in the sandbox, out of reach of what the agent left there."""

import contextlib
import inspect
import re
import secrets
import shlex
from collections.abc import Mapping
from pathlib import PurePosixPath

from msgspec.structs import replace

from whiffletree.harness_space.sandbox import FileError, Outcome, Sandbox
from whiffletree.rollout.sandboxes.embedded import Embedded
from whiffletree.rollout.task import Verdict
from whiffletree.rollout.verifiers import launcher
from whiffletree.rollout.verifiers.grading import CHECKER_SECONDS, CheckerError

VERIFIER_FOLDER = ".verifier"

_SHOWN_CHARACTERS = 2000
_CANNOT_RUN = (126, 127)
_PROGRAM_MISSING = re.compile(r"(?<!\S)(?!/|\.verifier)\S+: (No such file|Permission denied)")
_READS_MODES = re.compile(r"\bl?stat\b|st_mode|-perm\b|\bls +-\w*l|access\(|(test|\[) +(! +)?-r")
_LAST_PYTHON = re.compile(r"(?:^|[;\n]|&&)\s*(?=python3? [^|&;<>\n]*\s*\Z)")
_PYTEST_FILES = ("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml")
_SHARED_FILES = ("pyproject.toml", "setup.cfg", "tox.ini")
_PYTEST_SECTION = r"^\s*\[.*pytest|ini_options|pytest\W*(\.|=\s*\{)|\\[uUx]"

# Programs on the PATH, unlike functions, also reach nested scripts and `timeout python3`.
# PYTHONPATH is held back until Python has started, or it would import a `sitecustomize.py`.
_TOOLS = "/tmp/.checker"
_INSTALL_LAUNCHER = f"""
mkdir {_TOOLS} || exit
python=$(command -v python3) || exit 0
cd {_TOOLS} && cat > launcher.py << 'END' &&
{inspect.getsource(launcher)}
END
cat > python3 << END &&
#!/bin/sh
path=\\$PYTHONPATH; unset PYTHONPATH
exec "$python" {_TOOLS}/launcher.py "\\$path" "\\$@"
END
printf '#!/bin/sh\\nexec {_TOOLS}/python3 -m pytest "$@"\\n' > pytest &&
chmod +x python3 pytest && ln -s python3 python && ln -s pytest py.test
"""
# A link to a checker's file would make the agent's output equal what is expected of it.
_REMOVE_LINKS = """find . -type l 2> /dev/null | while IFS= read -r link; do
  case "$(readlink -f "$link")/" in "$CHECKER_FOLDER"/*) rm "$link" ;; esac
done"""
# The agent's script shares the checker's stdout: after its `printf 9`, the checker's `echo 0` would
# read as 90, and a job that it leaves running could print last. So a last `echo` is also saved.
_SAVE_LAST_ECHO = """\
_said=; echo() {{ _said="$*"; builtin echo "$@"; }}
{command}
_status=$? _last=$_
case $_said in [-.0-9]*) [ "$_said" = "$_last" ] && echo "$_said" > {saved} ;; esac
exit $_status"""


async def run_checker(
    sandbox: Sandbox,
    command: str,
    folder: str,
    files: Mapping[str, bytes],
    *,
    starting_files: Mapping[str, bytes] = {},
    imports_workspace: bool = True,
) -> Outcome:
    """Replaces whatever is at `folder` in the workspace by `files`, then runs `command`."""
    placed = {f"{folder}/{path}": data for path, data in files.items()}
    clear = f"rm -rf {shlex.quote(folder)} && mkdir {shlex.quote(folder)}"
    command = f'export CHECKER_FOLDER="$PWD"/{shlex.quote(folder)}\n{_REMOVE_LINKS}\n{command}'
    if isinstance(sandbox, Embedded):  # It enforces no modes, and its Python imports no files.
        await _prepare(sandbox, clear)
        await sandbox.write_all(placed)
        # It keeps only the first MiB of a command's output.
        tailed = f"(\n{command}\n) | tail -c {2**19}; exit ${{PIPESTATUS[0]}}"
        return await sandbox.run(tailed, seconds=CHECKER_SECONDS)
    # JSON files are data, and may quote the agent.
    texts = (data.decode(errors="replace") for p, data in placed.items() if not p.endswith(".json"))
    code = "\n".join([command, *texts])
    # A file that the checker cannot read could pass as correct, so make all readable.
    unlock = "" if _READS_MODES.search(code) else "chmod -R u+rX . 2> /dev/null; "
    await _prepare(sandbox, f"{unlock}{clear} && rm -rf {_TOOLS} || exit{_INSTALL_LAUNCHER}")
    if "pytest" in code or "py.test" in code:
        own = {PurePosixPath(path).name for path in files}
        names = [name for name in _PYTEST_FILES + _SHARED_FILES if name in own or name not in code]
        placed = await _reset_pytest(sandbox, names, starting_files) | placed
    for path, data in placed.items():
        await sandbox.write(path, data)
    variables = f'PATH={_TOOLS}:"$PATH" PYTHONNOUSERSITE=1 CHECKER_WORKSPACE="$PWD"'
    variables += " CHECKER_IMPORTS_WORKSPACE=1" * imports_workspace
    return await sandbox.run(f"export {variables}\n{command}", seconds=CHECKER_SECONDS)


async def _prepare(sandbox: Sandbox, command: str) -> str:
    outcome = await sandbox.run(command, seconds=CHECKER_SECONDS)
    if outcome.exit_code:
        raise CheckerError(f"could not make room for the checker: {find_cause(outcome)}")
    return outcome.stdout


async def _reset_pytest(
    sandbox: Sandbox, names: list[str], starting_files: Mapping[str, bytes]
) -> dict[str, bytes]:
    """Removes the files of these names that steer pytest. Returns the task's own, to put back."""
    steers = f"-exec grep -qE {shlex.quote(_PYTEST_SECTION)} {{}} ';'"
    tests = (f"-name {name} {steers * (name in _SHARED_FILES)}" for name in names)
    action = f"'(' {' -o '.join(tests)} ')' -prune -print -exec rm -rf {{}} +"
    above = shlex.join(map(str, PurePosixPath(sandbox.workspace).parents))
    command = f"find {above} -maxdepth 1 {action}; find . {action}"
    removed = (await _prepare(sandbox, command)).split("\n") if names else []
    always = set(names).intersection(_PYTEST_FILES)
    return {
        path: starting_files[path]
        for path in starting_files
        if PurePosixPath(path).name in always or f"./{path}" in removed
    }


async def run_verify(
    sandbox: Sandbox,
    command: str,
    files: Mapping[str, bytes],
    starting_files: Mapping[str, bytes],
    prints_score: bool,
) -> Verdict:
    """Grades by the number that `command` prints last, or else by its exit code."""
    saved = f"/tmp/.score-{secrets.token_hex(8)}"
    if prints_score and _LAST_PYTHON.search(command) and not isinstance(sandbox, Embedded):
        command = _LAST_PYTHON.sub(rf"\g<0>CHECKER_SCORE={saved} ", command, count=1)
    # These commands print a line in pieces, so their last `echo` is not the whole score.
    elif prints_score and not re.search(r"\bprintf\b|\becho +-\w*n", command):
        command = _SAVE_LAST_ECHO.format(command=command, saved=saved)
    outcome = await run_checker(
        sandbox, command, VERIFIER_FOLDER, files, starting_files=starting_files
    )
    if not prints_score:
        return read_exit_code(outcome)
    scoring = outcome
    with contextlib.suppress(FileError):
        echoed = (await sandbox.read(saved, _SHOWN_CHARACTERS)).decode(errors="replace")
        scoring = replace(outcome, stdout=echoed)
    score = read_score(scoring)
    return Verdict(score, _with_output(f"the checker printed {score:g}", outcome))


def read_score(outcome: Outcome) -> float:
    """The number on the last line that a checker printed."""
    if outcome.exit_code:
        raise _break(f"the checker exited with {outcome.exit_code}: {find_cause(outcome)}", outcome)
    last_line = outcome.stdout.strip().rpartition("\n")[2]
    try:
        return float(last_line)
    except ValueError:
        raise _break(f"the checker printed {last_line[:80]!r}, not a number", outcome) from None


def read_exit_code(outcome: Outcome) -> Verdict:
    """A program that the agent did not write, or make executable, is its own failure."""
    if not outcome.exit_code:
        return Verdict(1.0)
    cause = find_cause(outcome)
    if outcome.exit_code in _CANNOT_RUN and not _PROGRAM_MISSING.search(cause):
        raise _break(f"the verify command could not run: {cause}", outcome)
    return Verdict(0.0, _with_output(cause, outcome))


def _break(cause: str, outcome: Outcome) -> CheckerError:
    return CheckerError(_with_output(cause, outcome))


def _with_output(cause: str, outcome: Outcome) -> str:
    streams = (stream.strip()[-_SHOWN_CHARACTERS:] for stream in (outcome.stdout, outcome.stderr))
    output = "\n".join(filter(None, streams))
    return cause if output in cause else f"{cause}\n{output}"


def find_cause(outcome: Outcome) -> str:
    """Prefers the first Python error: in a pipeline, later ones only follow from it."""
    text = outcome.stderr.strip() or outcome.stdout.strip() or "no output"
    error = re.search(r"^(?:E +)?([\w.]+Error\b.*|(?<=E   )assert .*)", text, re.MULTILINE)
    return (error[1] if error else text.splitlines()[-1])[:300]
