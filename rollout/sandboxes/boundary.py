"""Text on its way into and out of a sandbox, treated alike by every kind."""

import math
import posixpath

from whiffletree.harness_space.sandbox import FileError, Outcome

TIMED_OUT = 124
KILLED = 137
CUT = "[... cut ...]"
"""Marks cut output. It has no line break, so that half a line never passes for a whole one."""
_LONGEST_PATH = 4096
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",  # PyTorch and `nproc` read it too.
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "TOKIO_WORKER_THREADS",
    "GOMAXPROCS",
    "LOKY_MAX_CPU_COUNT",
    "PYTHON_CPU_COUNT",
    "PYTEST_XDIST_AUTO_NUM_WORKERS",
)


def thread_counts(cpus: float) -> dict[str, str]:
    """Libraries start a thread for each of the host's cores, which can pass the process limit."""
    return dict.fromkeys(_THREAD_VARIABLES, str(math.ceil(cpus)))


def _is_passable(text: str) -> bool:
    try:
        return b"\0" not in text.encode()
    except UnicodeEncodeError:
        return False


def refusal(command: str) -> Outcome | None:
    """The outcome of a command that no shell could be given."""
    if _is_passable(command):
        return None
    return Outcome(2, stderr="the command holds a NUL byte or invalid Unicode\n")


def absolute_path(workspace: str, path: str) -> str:
    if not _is_passable(path):
        raise FileError(f"{path!a}: the path holds a NUL byte or invalid Unicode")
    if len(path) > _LONGEST_PATH:
        raise FileError(f"{path[:40]}...: File name too long")
    return posixpath.join(workspace, path)


def timeout_note(seconds: float) -> str:
    return f"timed out after {seconds:g} seconds"


def keep_ends(stream: bytearray, chunk: bytes, kept: int) -> None:
    """Adds `chunk`, and drops from the middle whatever passes `kept` bytes."""
    stream += chunk
    del stream[kept // 2 : kept // 2 + max(0, len(stream) - kept)]


def _ends(stream: bytes, kept: int) -> str:
    if len(stream) > kept:
        stream = stream[: kept // 2] + CUT.encode() + stream[kept // 2 - kept :]
    return stream.decode(errors="replace")


def outcome(exit_code: int, stdout: bytes, stderr: bytes, kept: int, note: str = "") -> Outcome:
    """Keeps `kept` bytes of each stream's two ends. Adds a line to stderr for each limit hit."""
    notes = [
        f"{name} was cut at {kept} bytes"
        for name, stream in (("stdout", stdout), ("stderr", stderr))
        if len(stream) > kept
    ]
    if note:
        notes.append(note)
    errors = _ends(stderr, kept)
    if notes and errors and not errors.endswith("\n"):
        errors += "\n"
    errors += "".join(f"[{line}]\n" for line in notes)
    return Outcome(exit_code, _ends(stdout, kept), errors)
