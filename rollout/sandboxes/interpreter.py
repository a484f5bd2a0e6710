"""The worker process of the embedded sandbox: files and a request in, files and a reply out.

A worker keeps nothing between requests, so any worker serves any sandbox, and killing one
loses only the command that it was running.
"""

import functools
import posixpath
import resource
import shlex
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import bashkit
import msgspec

from whiffletree.harness_space.sandbox import Limits, Outcome
from whiffletree.rollout.sandboxes import boundary

LENGTH_BYTES = 8
"""Each message follows its length. A worker's first message is empty and says that it is ready."""

_CLOCK = 1_704_067_200  # 2024-01-01, where bashkit's Python has its clock stopped.
_PRELUDE = f'RANDOM=0; date() {{ command date -d @{_CLOCK} "$@"; }}'
_SYSTEM_FOLDERS = frozenset({"/bin", "/dev", "/proc", "/usr/bin"})
_GRACE_SECONDS = 1.0


class Inode(msgspec.Struct, frozen=True, array_like=True, weakref=True):
    kind: Literal["file", "directory", "symlink"]
    mode: int
    modified: int
    data: bytes


type Disk = dict[str, Inode]
"""By absolute path, each folder before what it holds."""


class Run(msgspec.Struct, frozen=True, tag=True):
    command: str
    seconds: float


class Read(msgspec.Struct, frozen=True, tag=True):
    path: str


class Write(msgspec.Struct, frozen=True, tag=True):
    files: dict[str, Inode]


class Request(msgspec.Struct, frozen=True):
    operation: Run | Read | Write
    disk: Disk
    workspace: str
    limits: Limits


class Response(msgspec.Struct, frozen=True):
    outcome: Outcome
    data: bytes = b""
    disk: dict[str, Inode | None] | None = None
    """None if no file changed. An entry is None if the request already had it."""


def new_file(data: bytes) -> Inode:
    return Inode("file", 0o644, _CLOCK, data)


def undone(exit_code: int, cause: str) -> Response:
    return Response(Outcome(exit_code, stderr=f"[{cause}; no file was changed]\n"))


def serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    message = b""
    while True:
        replies.write(len(message).to_bytes(LENGTH_BYTES) + message)
        replies.flush()
        if not (length := int.from_bytes(requests.read(LENGTH_BYTES))):
            return
        request = msgspec.msgpack.decode(requests.read(length), type=Request)
        message = msgspec.msgpack.encode(_answer(request))


def _answer(request: Request) -> Response:
    started = time.time()
    operation, limits = request.operation, request.limits
    shell = bashkit.Bash(
        username="agent",
        hostname="sandbox",
        cwd=request.workspace,
        python=True,
        timeout_seconds=operation.seconds if isinstance(operation, Run) else None,
    )
    files = shell.fs()
    _restore(files, request.disk)
    with suppress(RuntimeError):  # A command may have put a file in the workspace's place.
        files.mkdir(request.workspace, recursive=True)
    _set_times(shell, request.disk)
    outcome = Outcome(0)
    try:
        match operation:
            case Read(path):
                return Response(outcome, data=_read(files, path))
            case Write(contents):
                for path, entry in contents.items():
                    files.mkdir(posixpath.dirname(path), recursive=True)
                    files.write_file(path, entry.data)
            case Run(command, seconds):
                outcome = _run(shell, command, seconds, limits)
        system = _system_paths()
        disk = {path: entry for path, entry in _walk(files, "/", started) if path not in system}
    except RuntimeError as error:
        return Response(Outcome(1, stderr=str(error).removeprefix("io error: ")))
    if sum(len(entry.data) for entry in disk.values()) > limits.disk_bytes:
        return undone(1, "No space left on device")
    known = request.disk | (operation.files if isinstance(operation, Write) else {})
    return Response(outcome, disk={p: None if known.get(p) == e else e for p, e in disk.items()})


def _read(files: bashkit.FileSystem, path: str) -> bytes:
    if files.stat(path)["file_type"] == "directory":
        raise RuntimeError("is a directory")
    return files.read_file(path)


def _run(shell: bashkit.Bash, command: str, seconds: float, limits: Limits) -> Outcome:
    shell.execute_sync(_PRELUDE)
    # bashkit looks at its clock only between steps; the alarm ends a step that never returns.
    signal.setitimer(signal.ITIMER_REAL, seconds + _GRACE_SECONDS)
    started = time.monotonic()
    try:
        with _memory_limit(limits.memory_bytes):
            result = shell.execute_sync(command)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    # bashkit keeps only the first MiB of a stream, whose last line is then not the real one.
    stdout = (result.stdout + boundary.CUT * result.stdout_truncated).encode()
    stderr = (result.stderr + boundary.CUT * result.stderr_truncated).encode()
    kept = limits.output_bytes
    if time.monotonic() - started >= seconds:
        # bashkit's own message holds the measured time, which would differ from run to run.
        note = boundary.timeout_note(seconds)
        return boundary.outcome(boundary.TIMED_OUT, stdout, b"", kept, note)
    return boundary.outcome(result.exit_code, stdout, stderr, kept)


@contextmanager
def _memory_limit(extra_bytes: int) -> Iterator[None]:
    if sys.platform != "linux":
        yield
        return
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = used + extra_bytes
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (allowed, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


@functools.cache
def _system_paths() -> frozenset[str]:
    """What every shell starts with and no command can change."""
    pristine = _walk(bashkit.Bash().fs(), "/", started=0)
    return frozenset(path for path, _ in pristine if not path.startswith(("/home", "/tmp")))


def _restore(files: bashkit.FileSystem, disk: Disk) -> None:
    for path, entry in disk.items():
        with suppress(RuntimeError):  # One bad entry must not hide the rest from a verifier.
            if entry.kind == "symlink":
                files.symlink(entry.data.decode(), path)
                continue
            if entry.kind == "directory":
                files.mkdir(path, recursive=True)
            else:
                files.write_file(path, entry.data)
            files.chmod(path, entry.mode)


def _set_times(shell: bashkit.Bash, disk: Disk) -> None:
    paths_by_time = defaultdict(list)
    for path, entry in disk.items():
        if entry.kind != "symlink":
            paths_by_time[entry.modified].append(path)
    for modified, paths in paths_by_time.items():
        shell.execute_sync(f"touch -c -d @{modified} {shlex.join(paths)}")


def _walk(files: bashkit.FileSystem, folder: str, started: float) -> Iterator[tuple[str, Inode]]:
    for child in sorted(files.read_dir(folder), key=lambda child: child["name"]):
        path, status = posixpath.join(folder, child["name"]), child["metadata"]
        if path in _SYSTEM_FOLDERS:
            continue
        # Times read from the real clock would make `ls -l` differ from run to run.
        is_real_time = started - 1 <= status["modified"] <= time.time()
        modified = _CLOCK if is_real_time else int(status["modified"])
        match status["file_type"]:
            case "directory":
                yield path, Inode("directory", status["mode"], modified, b"")
                yield from _walk(files, path, started)
            case "symlink":
                yield path, Inode("symlink", 0, modified, files.read_link(path).encode())
            case "file":
                yield path, Inode("file", status["mode"], modified, files.read_file(path))
