"""How the host's work grows at ten times the size, and its share of the pass that it feeds."""

import gc
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from whiffletree.engine.config import ObjectiveConfig
from whiffletree.engine.model.hub import locate
from whiffletree.engine.parallel import placement
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.trainer.advantages import episode_of_row, group_advantages, trained_rows
from whiffletree.engine.trainer.packing import TreeBatch, pack_tree
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.proxy.rendering.renderer import Renderer
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.shards import Shard, read_shard, write_shard
from whiffletree.rollout.tree import build_tree, calls_of
from whiffletree.tools.benchmarks.conversations import MODEL, SHAPES, Shape, played, scripts
from whiffletree.tools.benchmarks.result import Result

_FACTOR = 10
_MOST_RUNS, _ENOUGH_SECONDS = 9, 0.5
_PROTOTYPE_SECONDS = {"whitebox": 1.05, "cli": 2.53, "rewriting": 2.69}
"""A prototype's forward and backward pass at Qwen3-1.7B's shape, as timed once on an H200."""
_ALLOWED_SHARE = 0.05
_INPUTS = {
    "proxy": "bytes of the requests",
    "build_tree": "ids of the calls",
    "write_shard": "ids of the calls",
    "read_shard": "rows of the tree",  # its tokens grow as fast, or less where they are shared
    "pack_tree": "rows of the tree",
}


class Cost(NamedTuple):
    input: float
    time: float
    """The CPU seconds of all threads."""
    memory: float
    """The peak of what Python and NumPy allocate."""


def _seconds(work: Callable[[], object]) -> float:
    runs: list[float] = []
    while len(runs) < _MOST_RUNS and sum(runs) < _ENOUGH_SECONDS:
        began = time.process_time()
        work()
        runs.append(time.process_time() - began)
    return statistics.median(runs)


def _traced[T](work: Callable[[], T]) -> tuple[T, int]:
    gc.collect()
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _packs(shard: Shard, length: int) -> list[TreeBatch]:
    rows = trained_rows(shard, ObjectiveConfig())
    advantage = group_advantages(shard, rows, ObjectiveConfig())[episode_of_row(shard)]
    return pack_tree(shard.tree, rows, advantage, length, packs=1)


def costs(renderer: Renderer, shape: Shape, folder: Path) -> dict[str, Cost]:
    """The cost of each stage, which is fed with what the stage before it made."""
    found: dict[str, Cost] = {}

    def stage[T](name: str, size: int, work: Callable[[], T]) -> T:
        made, memory = _traced(work)
        found[name] = Cost(size, _seconds(work), memory)
        return made

    def proxied() -> list[Episode]:
        renderer.forget()
        return played(renderer, group)

    group = scripts(renderer, shape)
    episodes = stage("proxy", sum(len(turn.body) for script in group for turn in script), proxied)
    calls = calls_of(episodes)
    lengths = [len(call.prompt_ids) + len(call.sampled_ids) for call in calls]
    rows = len(stage("build_tree", sum(lengths), lambda: build_tree(calls)).rows.node)
    stage("write_shard", sum(lengths), lambda: write_shard(folder, episodes))
    shard = stage("read_shard", rows, lambda: read_shard(folder, prompts=False))
    packs = stage("pack_tree", rows, lambda: _packs(shard, 2 * max(lengths)))
    packed = [shard.tree.token[shard.tree.rows.node[each.row[each.row_used]]] for each in packs]
    sampled = (each for call in calls for each in call.sampled_ids)
    if sorted(each for ids in packed for each in ids.tolist()) != sorted(sampled):
        raise InfrastructureError("scaling: the packs do not hold the tokens that were sampled")
    return found


def enlarged(shape: Shape) -> dict[str, Shape]:
    sizes = {name: getattr(shape, name) * _FACTOR for name in ("preamble", "observed", "sampled")}
    return {
        "tokens": shape._replace(**sizes),
        "turns": shape._replace(turns=shape.turns * _FACTOR),
        "episodes": shape._replace(episodes=shape.episodes * _FACTOR),
    }


def _growth(renderer: Renderer, folder: Path) -> Iterator[Result]:
    usual = costs(renderer, SHAPES["cli"], folder)
    large = {
        axis: costs(renderer, shape, folder) for axis, shape in enlarged(SHAPES["cli"]).items()
    }
    for name, base in usual.items():
        for what in "time", "memory":
            grown = {
                axis: (getattr(own[name], what) / getattr(base, what), own[name].input / base.input)
                for axis, own in large.items()
            }
            ours, size = max(grown.values(), key=lambda pair: pair[0] / pair[1])
            start = (
                f"{base.time * 1000:.0f} ms" if what == "time" else f"{base.memory / 1e6:.1f} MB"
            )
            listed = ", ".join(f"{axis} {a:.1f} / {b:.1f}" for axis, (a, b) in grown.items())
            setting = f"from {start}, against {_INPUTS[name]}; the worst of: {listed}"
            yield Result(f"scaling/{name}/{what}", ours, size, size / ours, "growth", setting)


def _feeding_seconds(episodes: Sequence[Episode]) -> float:
    """From episodes to one pack on the device. Attention's block lists are made in the pass."""
    mesh = make_mesh("data=1")

    def feed() -> None:
        shard = Shard(build_tree(calls_of(episodes)), tuple(episodes))
        jax.block_until_ready(placement.placed(_packs(shard, len(shard.tree.token)), mesh))

    return _seconds(feed)


def scaling() -> Iterator[Result]:
    renderer = Renderer.load(locate(MODEL))
    with tempfile.TemporaryDirectory() as folder:
        yield from _growth(renderer, Path(folder, "shard"))
    for name, shape in SHAPES.items():
        ours = 1000 * _feeding_seconds(played(renderer, scripts(renderer, shape)))
        whole = 1000 * _PROTOTYPE_SECONDS[name]
        allowed = _ALLOWED_SHARE * whole
        setting = (
            f"building, weighing, packing and placing take {ours / whole:.1%} of a prototype's "
            f"pass on an H200 ({whole:.0f} ms, not timed here); the limit is {_ALLOWED_SHARE:.0%}"
        )
        yield Result(f"scaling/feeding/{name}", ours, allowed, allowed / ours, "ms", setting)
