"""Stands in for `python3` in a checking command, so that a check that did not run is no pass.

It runs in the sandbox, under its Python (3.9 or newer, standard library only). The agent's programs
run as ever. A check may import the agent's modules, but they replace no installed module, and
cannot end or skip the check with success.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import runpy
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, NoReturn

_CANNOT_RUN = 127
_RUNNERS = ("pytest", "unittest")
_INSTALLED = tuple(sys.path[1:])


class _Guard:
    def __init__(self, workspace: str, folder: str) -> None:
        self.workspace, self.folder = workspace, folder
        self._own_names = set(os.listdir(folder)) if os.path.isdir(folder) else set()
        self._import_path = [os.getcwd(), workspace]
        self._pid, self._exit = os.getpid(), os._exit
        self.fault = ""

    def is_the_agents(self, path: str) -> bool:
        """Tests may be copied into the workspace, or be there from the start."""
        path, name = os.path.abspath(path), os.path.basename(path)
        is_test = name in self._own_names or re.fullmatch(r"(conftest|test.*|.*_test)\.py", name)
        inside = path.startswith(self.workspace + "/") and not path.startswith(self.folder + "/")
        return inside and name[:1] != "<" and "/site-packages/" not in path and not is_test

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Finds the agent's modules, but only after every installed location has been tried."""
        asker = sys._getframe(1)
        while asker.f_back and asker.f_code.co_filename.startswith("<frozen importlib"):
            asker = asker.f_back
        # Libraries try modules that may be absent, such as `msvcrt`, which an agent could supply.
        names = (each.partition(".")[0] for each in asker.f_code.co_names)
        is_tried = asker.f_code.co_filename.startswith((*_INSTALLED, "<frozen")) and name in names
        return None if path or is_tried else PathFinder.find_spec(name, self._import_path)

    def blame(self, frames: Iterable[types.FrameType], deed: str) -> None:
        for frame in frames:
            if self.is_the_agents(frame.f_code.co_filename):
                self.fault = self.fault or f"{os.path.basename(frame.f_code.co_filename)} {deed}"

    def watch_exits(self) -> None:
        def exit_now(code: int) -> NoReturn:
            if os.getpid() == self._pid:
                self.blame(_callers(), "ended the check")
                if not _callers():  # It was registered with `atexit`.
                    self.fault = "the check's exit code was replaced"
                code = self.exit_code(code)
            self._exit(code)

        os._exit = exit_now  # type: ignore[assignment]

    def watch_skips(self, kind: Any) -> None:
        original = kind.__init__

        def create(*arguments: object, **keywords: object) -> None:
            self.blame(_callers(), "skipped the check")
            original(*arguments, **keywords)

        kind.__init__ = create

    def exit_code(self, code: Any) -> Any:
        if self.fault:
            print(f"no pass: {self.fault}", file=sys.stderr, flush=True)
        return (code or 1) if self.fault else code


def _callers() -> list[types.FrameType]:
    frames, frame = [], sys._getframe(1).f_back
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _raisers(error: BaseException) -> list[types.FrameType]:
    frames, step = [], error.__traceback__
    while step:
        frames.append(step.tb_frame)
        step = step.tb_next
    return frames


def _watch_unittest(guard: _Guard) -> None:
    import unittest

    guard.watch_skips(unittest.SkipTest)
    original = unittest.TextTestRunner.run

    def run(runner: Any, tests: Any) -> Any:
        result = original(runner, tests)
        if result.wasSuccessful() and result.testsRun <= len(result.skipped):
            guard.fault = guard.fault or "no test ran"
        return result

    unittest.TextTestRunner.run = run  # type: ignore[method-assign, assignment]


def _watch_pytest(guard: _Guard) -> None:
    pytest: Any = importlib.import_module("pytest")
    for outcome in pytest.skip, pytest.xfail, pytest.exit:
        guard.watch_skips(outcome.Exception)
    original, passed = pytest.main, []

    class Counter:
        def pytest_runtest_logreport(self, report: Any) -> None:
            passed.append(report.when == "call" and report.passed)

    def main(args: Any = None, plugins: Any = None) -> Any:
        code = original(args, [*(plugins or ()), Counter()])
        asked = {"--version", "--co", "--collect-only"}.intersection(args or sys.argv)
        if not (code or asked or any(passed)):
            guard.fault = guard.fault or "no test ran"
        return code

    pytest.main = pytest.console_main = main


@contextlib.contextmanager
def _saving_the_score(guard: _Guard, path: str) -> Iterator[None]:
    """Saves the number that the check itself prints last, since the agent's modules print too."""
    write, said = sys.stdout.write, []

    def record(text: str) -> int:
        agents = any(guard.is_the_agents(frame.f_code.co_filename) for frame in _callers())
        if not agents and threading.current_thread() is threading.main_thread():
            said.append(text)
        return write(text)

    sys.stdout.write = record  # type: ignore[method-assign]
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            score = float("".join(said).strip().rpartition("\n")[2])
            with open(path, "w") as file:
                print(score, file=file)


def _parse(arguments: list[str]) -> tuple[list[str], str, list[str]]:
    """Python's own options; -c, -m, or nothing for a script or stdin; and what follows."""
    options, rest = [], list(arguments)
    while rest and (found := re.fullmatch(r"(?s)-(?=.)([bBEIOPqsSu]*)(?:([cmWX])(.*))?", rest[0])):
        rest[:1] = [found[3]] if found[3] else []
        options += [f"-{found[1]}"] if found[1] else []
        if found[2] in ("c", "m"):
            return options, f"-{found[2]}", rest
        if found[2] and rest:
            options += [f"-{found[2]}", rest.pop(0)]
    return options, "", rest or ["-"]


def _is_a_check(guard: _Guard, mode: str, target: str) -> bool:
    if mode == "-m":
        package = target.partition(".")[0]
        found = PathFinder.find_spec(package, [*_INSTALLED, os.getcwd()])
        places = [found.origin or "", *(found.submodule_search_locations or ())] if found else []
        return package in _RUNNERS or not all(guard.is_the_agents(each) for each in places if each)
    is_script = os.path.isfile(target) and not guard.is_the_agents(target)
    return mode == "-c" or target == "-" or is_script


def _run(guard: _Guard, mode: str, argv: list[str], python_path: str) -> None:
    target, is_script = argv[0], not mode and argv[0] != "-"
    if mode:
        source = os.fsencode(target)
    else:
        with open(target if is_script else 0, "rb", closefd=is_script) as file:
            source = file.read()
    if b"pytest" in source:
        try:
            _watch_pytest(guard)
        except ImportError:
            if mode == "-m":
                print("pytest is not installed in the sandbox", file=sys.stderr)
                sys.exit(_CANNOT_RUN)
    if "unittest" in sys.modules or b"unittest" in source:
        _watch_unittest(guard)
    guard.watch_exits()
    if not sys.flags.isolated:
        first = [os.path.dirname(os.path.realpath(target))] if is_script else []
        sys.path[:1] = first + [os.path.abspath(p) for p in python_path.split(":") if python_path]
        if os.environ.get("CHECKER_IMPORTS_WORKSPACE"):
            sys.meta_path.append(guard)
    sys.argv = ["-c", *argv[1:]] if mode == "-c" else argv
    main = types.ModuleType("__main__")
    try:
        if mode == "-m":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            if is_script:
                main.__file__ = os.path.abspath(target)
            sys.modules["launcher"], sys.modules["__main__"] = sys.modules["__main__"], main
            exec(
                compile(source, vars(main).get("__file__", "<string>"), "exec", 0, True), vars(main)
            )
    except SystemExit as error:
        # `-c 'import cli; cli.main()'` checks nothing itself, and the program may exit as it likes.
        if mode != "-c" or re.search(rb"assert|exit|raise|print", source):
            guard.blame(_raisers(error), "ended the check")
        raise SystemExit(guard.exit_code(error.code)) from None
    sys.exit(guard.exit_code(0))


def _main() -> None:
    python_path, *arguments = sys.argv[1:]
    guard = _Guard(os.environ["CHECKER_WORKSPACE"], os.environ["CHECKER_FOLDER"])
    options, mode, argv = _parse(arguments)
    is_check = bool(argv) and _is_a_check(guard, mode, argv[0])
    if is_check and options:
        again = [*options, __file__, python_path, *filter(None, [mode]), *argv]
        os.execv(sys.executable, [sys.executable, *again])
    if python_path:
        os.environ["PYTHONPATH"] = python_path
    saved = os.environ.pop("CHECKER_SCORE", "")
    if not is_check:
        os.execv(sys.executable, [sys.executable, *arguments])
    with _saving_the_score(guard, saved) if saved else contextlib.nullcontext():
        _run(guard, mode, argv, python_path)


if __name__ == "__main__":
    _main()
