"""Records a JAX profile of the steps that `--profile_steps` names."""

import contextlib
import re
from collections.abc import Iterator

import jax

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.filesystem import Place, whole_folder


def profiled_steps(spec: str) -> set[int]:
    numbers = list(filter(None, map(str.strip, spec.split(","))))
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", each) for each in numbers):
        raise InputError(f"--profile_steps={spec}: write steps, counted from 1, as 3,10")
    return set(map(int, numbers))


@contextlib.contextmanager
def profiling(folder: Place) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # a record of every Python call would distort the step
    with whole_folder(folder) as local, jax.profiler.trace(local, profiler_options=options):
        yield
