"""Asks worker processes whether two expressions are equal.

`math-verify`'s own timeout works only in a main thread, and counts time spent waiting for a core.
"""

import asyncio
import atexit
import concurrent.futures
import importlib.util
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from whiffletree.proxy.errors import InfrastructureError
from whiffletree.rollout.sandboxes.waiting import off_the_clock

CPU_SECONDS = 5.0

_threads = concurrent.futures.ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0))), "maths")
_mine = threading.local()


async def are_equal(right: str, given: str, tolerance: float = 0.0) -> bool:
    """Gives False if equality cannot be decided within the limit on CPU time."""
    with off_the_clock():
        question = json.dumps([right, given, tolerance, CPU_SECONDS])
        return await asyncio.wrap_future(_threads.submit(_ask, question))


def _ask(question: str) -> bool:
    worker: subprocess.Popen[str] | None = getattr(_mine, "worker", None)
    if worker is None or worker.poll() is not None:
        worker = _mine.worker = _start()
    assert worker.stdin and worker.stdout
    print(question, file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise InfrastructureError(f"the maths grader's worker ended with {worker.wait()}")
    return answer == "equal\n"


def _start() -> "subprocess.Popen[str]":
    if not importlib.util.find_spec("math_verify"):
        raise InfrastructureError("grading maths needs the package math-verify; install it")
    worker = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("maths_worker.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONHASHSEED": "0"},
        text=True,
        start_new_session=True,  # Ctrl-C is for the trainer, which may still need a grade.
    )
    atexit.register(worker.communicate)
    return worker
