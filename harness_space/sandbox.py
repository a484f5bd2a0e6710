"""What a harness, or a verifier, may ask of the place where an episode runs."""

from typing import Annotated, Literal, Protocol

import msgspec
from msgspec import Meta


class Limits(msgspec.Struct, frozen=True):
    command_seconds: Annotated[float, Meta(gt=0, description="Time for one command.")] = 30.0
    memory_bytes: Annotated[int, Meta(ge=1, description="Memory of one sandbox.")] = 2**30
    processes: Annotated[int, Meta(ge=1, description="Processes in one sandbox.")] = 64
    output_bytes: Annotated[int, Meta(ge=1, description="Kept of each output stream.")] = 2**16
    disk_bytes: Annotated[int, Meta(ge=1, description="Files in one sandbox.")] = 2**28
    cpus: Annotated[
        float,
        Meta(ge=0.01, description="Threads that a library starts in a sandbox; Docker's cores."),
    ] = 2.0
    docker_image: Annotated[
        str, Meta(min_length=1, description="The image of tasks that name none.")
    ] = "python:3.12-slim"
    docker_network: Annotated[
        Literal["if_asked", "unless_refused", "never"],
        Meta(description="When a task with its own image has a network. Harbor: unless_refused."),
    ] = "if_asked"
    keep_processes: Annotated[
        bool, Meta(description="In Docker, grade with the agent's processes alive. Unsafe.")
    ] = False
    keep_programs: Annotated[
        bool, Meta(description="In Docker, grade with the shell and Python as the agent left them.")
    ] = False
    container_disk_bytes: Annotated[
        int,
        Meta(ge=1, description="All that may be written in a task's own image, unless it says."),
    ] = 10 * 2**30
    built_images: Annotated[
        int, Meta(ge=1, description="How many images built from tasks' Dockerfiles are kept.")
    ] = 256
    container_seconds: Annotated[
        int, Meta(ge=1, description="Age at which a container expires.")
    ] = 6 * 3600


class Outcome(msgspec.Struct, frozen=True):
    """How a command ended. Hitting a limit is an outcome, explained in `stderr`."""

    exit_code: int
    stdout: str = ""
    stderr: str = ""


class FileError(Exception):
    """A path could not be read or written; the message is fit to show to the model."""


class Sandbox(Protocol):
    """Whatever the policy can cause is an `Outcome` or a `FileError`.

    `InfrastructureError` is kept for a sandbox that broke by itself. Relative paths start at
    `workspace`, and so does every command: only files carry over from one to the next.
    """

    @property
    def workspace(self) -> str: ...

    async def run(self, command: str, *, seconds: float | None = None) -> Outcome:
        """Runs a bash command. No process of it is left after a timeout or a cancellation.

        Only in Docker may a background process outlive a command that ends by itself.
        """
        ...

    async def read(self, path: str, most: int | None = None) -> bytes:
        """The whole file, or its first `most` bytes."""
        ...

    async def write(self, path: str, data: bytes) -> None:
        """Creates or replaces a file, and the folders above it."""
        ...
