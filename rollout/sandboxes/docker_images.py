"""The image for a task's container: found, pulled or built once."""

import asyncio
import concurrent.futures
import functools
import hashlib
import os
import re
import threading
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import docker
import docker.errors

from whiffletree.harness_space.sandbox import Limits
from whiffletree.rollout.sandboxes.container import Container
from whiffletree.rollout.sandboxes.docker_engine import (
    ENGINE_ERRORS,
    Engine,
    explain,
    failure,
    in_thread,
    off_loop,
)

_BUILT = "whiffletree-task"
_STARTING_SECONDS = 600
"""An image that was used this recently is never removed, since a container may be starting."""


type Image = dict[str, Any]

_under_way: dict[tuple[Engine, str], concurrent.futures.Future[Image]] = {}
_guard = threading.Lock()


async def find_image(engine: Engine, container: Container, limits: Limits) -> Image:
    """Describes the image, after building or pulling it once for all concurrent callers."""
    source, offline = container.image, limits.docker_network == "never"

    def provide() -> Image:
        try:
            with engine.client() as api:
                try:
                    if isinstance(source, Path):  # Tagging it again records when it was last used.
                        api.tag(name, _BUILT, name.partition(":")[2])
                    return _describe(api, name)
                except docker.errors.NotFound:
                    if isinstance(source, Path):
                        _build(api, source, name, container.build_seconds, offline)
                        _remove_least_used(api, limits.built_images)
                    else:
                        _follow(api.pull(name, stream=True, decode=True), container.build_seconds)
                return _describe(api, name)
        finally:
            with _guard:
                del _under_way[engine, name]

    try:
        name = await off_loop(lambda: _tag(source)) if isinstance(source, Path) else source
        with _guard:
            if (engine, name) not in _under_way:
                _under_way[engine, name] = in_thread(provide)
            shared = _under_way[engine, name]
        return await asyncio.wrap_future(shared)
    except ENGINE_ERRORS as error:
        verb = "build" if isinstance(source, Path) else "pull the image"
        raise failure(f"cannot {verb} {source}: {explain(error)}") from error


def _describe(api: Any, name: str) -> Image:
    return dict(api.inspect_image(name))


def _build(api: docker.APIClient, folder: Path, tag: str, seconds: float, offline: bool) -> None:
    progress = api.build(
        str(folder),
        tag=tag,
        rm=True,
        forcerm=True,
        decode=True,
        timeout=int(seconds) + 1,
        network_mode="none" if offline else None,
    )
    _follow(progress, seconds)


def _remove_least_used(api: docker.APIClient, kept: int) -> None:
    tags = [tag for each in api.images(_BUILT) for tag in each["RepoTags"] or ()]
    ours = {tag for tag in tags if re.fullmatch(f"{_BUILT}:[0-9a-f]{{32}}", tag)}
    used = {}
    for tag in ours if len(ours) > kept else ():
        with suppress(docker.errors.NotFound):  # Another run may be removing it.
            last = _describe(api, tag)["Metadata"]["LastTagTime"]
            used[tag] = datetime.fromisoformat(last).timestamp()
    for tag in sorted(used, key=used.__getitem__)[:-kept]:
        if used[tag] < time.time() - _STARTING_SECONDS:
            with suppress(docker.errors.APIError):  # The engine keeps one that has a container.
                api.remove_image(tag)


def _follow(progress: Any, seconds: float) -> None:
    deadline, last = time.monotonic() + seconds, ""
    for event in progress:
        if "error" in event:
            raise docker.errors.DockerException(f"{event['error'][-200:]} {last}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"it took more than {seconds:g} seconds")
        if (line := event.get("stream", "")).startswith("Step "):
            last = f"({line.strip()})"


def _tag(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        status, content = path.lstat(), ""
        if path.is_symlink():
            content = os.readlink(path)
        elif path.is_file():
            content = _digest(path, status.st_size, status.st_ctime_ns)
        digest.update(ascii((path.relative_to(folder).parts, status.st_mode, content)).encode())
    return f"{_BUILT}:{digest.hexdigest()[:32]}"


@functools.lru_cache(2**16)
def _digest(path: Path, size: int, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
