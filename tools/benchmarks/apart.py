"""Work in a process of its own, whose memory is freed and whose crash harms nothing else."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, NamedTuple

from whiffletree.proxy.errors import InfrastructureError, InputError, describe


class Failure(NamedTuple):
    cause: str


def attempt[T](work: Callable[..., T], *arguments: Any) -> T | Failure:
    try:
        return work(*arguments)
    except (InfrastructureError, InputError) as error:
        return Failure(" ".join(str(error).split()))
    except Exception as error:  # a card out of memory, or a compiler that refuses a kernel
        traceback.print_exc()
        return Failure(describe(error))


def apart[T](work: Callable[..., T], *arguments: Any) -> T | Failure:
    """Runs `work` in a new process, whose standard output goes to standard error."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as pool:
        try:
            return pool.submit(attempt, work, *arguments).result()
        except BrokenExecutor:
            return Failure("its process died")
