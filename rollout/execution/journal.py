"""Keeps each episode as it finishes, so that a stopped evaluation loses none."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.execution.runner import Job
from whiffletree.rollout.filesystem import (
    names_in,
    read_if_there,
    remove_folder,
    reporting,
    write_whole,
)
from whiffletree.rollout.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class Journal:
    def __init__(
        self, folder: RunFolder, subject: object, run_episode: Callable[[Job], Awaitable[Episode]]
    ) -> None:
        """Only episodes that were stored for the same `subject` are reused."""
        self._folder, self._run_episode = folder.path / "unfinished.episodes", run_episode
        self._prefix = hashlib.sha256(msgspec.json.encode(subject)).hexdigest()[:16]
        pattern = re.compile(rf"{self._prefix}-\d+\.json")
        self._done = set(filter(pattern.fullmatch, names_in(self._folder)))
        with reporting(self._folder, "write"):
            if isinstance(self._folder, Path):
                self._folder.mkdir(exist_ok=True)
        if self._done:
            log.info("Going on, with %d episodes finished", len(self._done))

    async def run(self, number: int, job: Job) -> Episode:
        path = self._folder / f"{self._prefix}-{number}.json"
        if path.name in self._done and (data := await asyncio.to_thread(read_if_there, path)):
            try:
                return msgspec.json.decode(data, type=Episode)
            except msgspec.DecodeError as error:
                raise InputError(f"{path}: {error}; delete it to sample it again") from None
        episode = await self._run_episode(job)
        if not episode.failure:  # A failed one is tried again.
            await asyncio.shield(asyncio.to_thread(write_whole, path, msgspec.json.encode(episode)))
        return episode

    def clear(self) -> None:
        remove_folder(self._folder)
