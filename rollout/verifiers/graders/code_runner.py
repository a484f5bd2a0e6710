"""A script for the sandbox, which exits with 0 if a solution passes its tests.

The solution runs in another process, and only plain values come back from it. So it gains nothing
by exiting early, by patching the tests' tools, or by returning something that equals everything.
"""

from __future__ import annotations

import ast
import builtins
import ctypes
import importlib
import itertools
import json
import os
import resource
import subprocess
import sys
import types
import unittest
from collections.abc import Callable
from typing import Any

_CPU_SECONDS = 10
_PR_SET_DUMPABLE = 4
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, bytes)}


def _encode(value: Any, refer: Callable[[Any], int]) -> Any:
    if not isinstance(value, (type, _Remote)) and hasattr(value, "tolist"):  # It is a NumPy value.
        value = value.tolist()
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, dict):
        return ["dict", [_encode(item, refer) for item in value.items()]]
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [_encode(each, refer) for each in value]]
    return ["object", refer(value)]


def _decode(value: Any, find: Callable[[int], Any]) -> Any:
    if not isinstance(value, list):
        return value
    name, held = value
    if name == "object":
        return find(held)
    items = [_decode(each, find) for each in held]
    return complex(*items) if name == "complex" else {**_CONTAINERS, "dict": dict}[name](items)


class _Remote:
    """An object in the solution's process. It equals nothing but itself."""

    def __init__(self, solution: _Solution, number: int) -> None:
        vars(self).update(_solution=solution, _number=number)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        self._solution.calls += 1
        return self._solution.ask("call", self, list(arguments), named)

    def __getattr__(self, name: str) -> Any:
        return self._solution.ask("getattr", self, [name], {})

    def __setattr__(self, name: str, value: Any) -> None:
        self._solution.ask("setattr", self, [name, value], {})

    def __iter__(self) -> Any:
        return iter(self._solution.ask("list", self, [], {}))

    def __len__(self) -> Any:
        return self._solution.ask("len", self, [], {})

    def __bool__(self) -> bool:
        return self._solution.ask("bool", self, [], {}) is True


class _Solution:
    def __init__(self, code: str) -> None:
        self.calls = 0
        self._child = _start([__file__])
        self.module = _Remote(self, 0)
        self.names = self.ask("load", self.module, [code], {})

    def ask(self, verb: str, target: _Remote, arguments: list[Any], named: dict[str, Any]) -> Any:
        assert self._child.stdin and self._child.stdout
        request = _encode([verb, target, arguments, named], lambda each: vars(each)["_number"])
        print(json.dumps(request), file=self._child.stdin, flush=True)
        if not (line := self._child.stdout.readline()):
            raise SystemExit("the solution exited, or ran out of time")
        error, result, after = _decode(json.loads(line), lambda number: _Remote(self, number))
        for before, changed in zip(arguments, after):  # noqa: B905 (the image's Python may be old)
            if isinstance(before, list) and before != changed:  # It may work in place.
                before[:] = changed
        if error:
            kind = getattr(builtins, error, None)
            known = isinstance(kind, type) and issubclass(kind, Exception)
            raise kind(result) if kind and known else RuntimeError(result)
        return result


def _serve() -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    objects: list[Any] = [sys.modules.setdefault("solution", types.ModuleType("solution"))]

    def refer(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    def load(module: Any, code: str) -> list[str]:
        exec(code, vars(module))
        return list(vars(module))

    verbs: dict[str, Any] = {"load": load, "call": lambda f, /, *a, **k: f(*a, **k)}
    for line in requests:
        verb, target, arguments, named = _decode(json.loads(line), objects.__getitem__)
        try:
            reply = ["", (verbs.get(verb) or getattr(builtins, verb))(target, *arguments, **named)]
        except Exception as error:
            kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            reply = [kind.__name__, str(error)[:300]]
        print(json.dumps(_encode([*reply, arguments], refer)), file=replies, flush=True)


def _start(arguments: list[str]) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-I", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="utf-8",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS)),
    )


def _run_cases(code: str, cases: list[list[str]]) -> None:
    for number, (given, wanted) in enumerate(cases, 1):
        with open(path := os.path.join(os.path.dirname(__file__), "main.py"), "w") as file:
            file.write(code)
        child = _start([path])
        printed = child.communicate(given)[0]
        pairs = itertools.zip_longest(printed.strip().split("\n"), wanted.strip().split("\n"))
        if child.returncode or any(
            a is None or b is None or a.split() != b.split() for a, b in pairs
        ):
            raise SystemExit(f"failed case {number} of {len(cases)}")


def _run_tests(code: str, tests: str, stub: str, entry_point: str) -> None:
    solution = _Solution(f"{stub}\n{code}")
    sys.modules["solution"] = module = types.ModuleType("solution")
    vars(module)["__getattr__"] = lambda name: getattr(solution.module, name)
    scope: dict[str, Any] = {"__name__": "tests"}
    exec(stub, scope)
    scope.pop(entry_point, None)
    used = {node.id for node in ast.walk(ast.parse(tests)) if isinstance(node, ast.Name)}
    for name in (used | {entry_point}) - set(scope) - {""}:
        if name != entry_point and hasattr(builtins, name):
            continue
        if name in ("math", "re", "sys", "collections", "itertools", "string", "cmath", "heapq"):
            scope[name] = importlib.import_module(name)
        elif name in solution.names:
            scope[name] = getattr(solution.module, name)
    before = dict(scope)
    exec(tests, scope)
    for name, value in list(scope.items()):
        if before.get(name) is value or isinstance(value, _Remote):
            continue
        if name == "check" and entry_point:
            value(eval(entry_point, scope))
        elif name.startswith("test") and isinstance(value, types.FunctionType):
            value()
        elif isinstance(value, type) and issubclass(value, unittest.TestCase):
            unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()
    if not solution.calls:
        raise SystemExit("the tests never called the solution")


def _judge(path: str) -> None:
    with open(path, encoding="utf-8") as file:
        job = json.load(file)
    os.remove(path)  # The solution must read the answers neither there nor in our memory.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    _run_cases(job["code"], job["cases"])
    if job["tests"]:
        _run_tests(job["code"], job["tests"], job["stub"], job["entry_point"])


if __name__ == "__main__":
    getattr(sys, "set_int_max_str_digits", int)(0)
    _judge(sys.argv[1]) if sys.argv[1:] else _serve()
