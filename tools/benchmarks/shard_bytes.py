"""The `cli` workload on disk: a shard, beside a JSON line for each call."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace
from numcodecs import Zstd

from whiffletree.engine.model.hub import locate
from whiffletree.proxy.call import Call
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.proxy.rendering.renderer import Renderer
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.shards import read_shard, write_shard
from whiffletree.tools.benchmarks.conversations import MODEL, SHAPES, Shape, played, scripts
from whiffletree.tools.benchmarks.result import Result


class _CallLine(msgspec.Struct):
    """It repeats the prompt's ids, but not the messages or tools of its episode's earlier calls."""

    number: int
    episode: Episode | None
    """The episode without its calls. Only the line of its first call has it."""
    call: Call


def _as_lines(episodes: Sequence[Episode]) -> bytes:
    return msgspec.json.Encoder().encode_lines(
        _CallLine(number, None if at else replace(episode, calls=()), _with_few_digits(call))
        for number, episode in enumerate(episodes)
        for at, call in enumerate(episode.calls)
    )


def _with_few_digits(call: Call) -> Call:
    return replace(call, logprobs=[float(str(each)) for each in np.array(call.logprobs, "f4")])


def _from_lines(data: bytes) -> Iterator[Episode]:
    lines = msgspec.json.Decoder(_CallLine).decode_lines(data)
    for _, (first, *rest) in itertools.groupby(lines, lambda line: line.number):
        assert first.episode
        calls = (line.call for line in (first, *rest))
        exact = (replace(c, logprobs=np.array(c.logprobs, np.float32).tolist()) for c in calls)
        yield replace(first.episode, calls=tuple(exact))


def shard_bytes(model: str = MODEL, shape: Shape = SHAPES["cli"]) -> Iterator[Result]:
    renderer = Renderer.load(locate(model))
    episodes = played(renderer, scripts(renderer, shape))
    with tempfile.TemporaryDirectory() as folder:
        write_shard(path := Path(folder, "shard"), episodes)
        shard, lines = read_shard(path), _as_lines(episodes)
        files = [each.stat().st_size for each in path.rglob("*") if each.is_file()]
    if not list(shard.episodes) == list(_from_lines(lines)) == episodes:
        raise InfrastructureError("shard_bytes: what was read differs from what was written")
    ours, baseline = sum(files) / 1000, len(lines) / 1000
    setting = (
        f"{len(shard.tree.token)} tokens as a tree, with messages and tools, in {len(files)} "
        "files, against a JSON line for each call; compressed whole by zstd -9, those take "
        f"{len(Zstd(9).encode(lines)) // 1000} kB"
    )
    yield Result("shard_bytes", ours, baseline, baseline / ours, "kB", setting)
