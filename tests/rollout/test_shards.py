import logging
import shutil
import sys
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import pytest
import zarr
from full_disk import on_a_small_disk

from whiffletree.proxy.call import Call
from whiffletree.proxy.chat import Message, Tool
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.sampler import Span
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.filesystem import names_in, whole_folder
from whiffletree.rollout.shards import read_shard, write_shard
from whiffletree.rollout.store.run_folder import RunFolder


def dialogues(count, turns, preamble):
    """Of random ids, so that only what repeats can be saved."""
    rng = np.random.default_rng(0)

    def draw(size):
        return rng.integers(1, 50_000, size).tolist()

    opening, tools = draw(preamble), (Tool("bash", str(draw(200)), {"type": "object"}),)
    episodes = []
    for _ in range(count):
        calls, prompt, sent = [], opening, Message("system", str(opening))
        for turn in range(turns):
            reply, seen = draw(20), draw(40)
            logprobs = (-rng.random(20, np.float32)).tolist()
            said = {"messages": (sent, Message("assistant", str(reply)))}
            said |= {"follows": turn - 1} if turn else {"tools": tools}
            calls.append(Call(prompt, reply, logprobs, (Span(0, 20),), **said))
            prompt, sent = prompt + reply + seen, Message("tool", str(seen))
        episodes.append(Episode("t", "h", tuple(calls), 1.0))
    return tuple(episodes)


def files(folder):
    return sorted(each for each in folder.rglob("*") if each.is_file())


def test_a_shared_preamble_is_stored_once_and_read_back(tmp_path):
    write_shard(tmp_path / "s", episodes := dialogues(8, 8, 4000))
    assert read_shard(tmp_path / "s").episodes == episodes
    ids = [(c.prompt_ids, c.sampled_ids, c.logprobs) for e in episodes for c in e.calls]
    size = sum(each.stat().st_size for each in files(tmp_path))
    assert size * 20 < len(msgspec.json.Encoder().encode_lines(ids))


def test_without_prompts_reading_is_linear_in_turns(tmp_path):
    def peak(turns):
        write_shard(tmp_path / "s", dialogues(1, turns, 10))
        tracemalloc.start()
        try:
            read_shard(tmp_path / "s", prompts=False)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < 5 * peak(50)


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_damage_to_any_file_is_noticed_or_changes_nothing(tmp_path, damage):
    write_shard(shard := tmp_path / "s", episodes := dialogues(2, 2, 50))
    rng = np.random.default_rng(0)
    for path in files(shard):
        data = bytearray(whole := path.read_bytes())
        at = rng.integers(len(data))
        data[at] ^= 1
        path.write_bytes(data if damage == "flip" else data[:at])
        if damage == "delete":
            path.unlink()
        try:
            assert read_shard(shard).episodes == episodes
            assert (damage == "flip" and path.name == "zarr.json") or "row_version" in path.parts
        except InputError as error:
            assert str(error).startswith(f"{shard}: ") and "\n" not in str(error)
        path.write_bytes(whole)


def test_a_shard_of_the_first_version_is_still_read(tmp_path):
    episodes = (Episode("t", "h", (Call([1], [2], [-1.0], (Span(0, 1),)),), 1.0),)
    write_shard(tmp_path / "s", episodes)
    shutil.rmtree(tmp_path / "s/texts")
    zarr.open_group(tmp_path / "s").attrs.put({"format_version": 1, "complete": True})
    assert read_shard(tmp_path / "s").episodes == episodes


@pytest.mark.slow
def test_a_full_disk_is_named_with_its_place_and_spoils_nothing(tmp_path):
    done = on_a_small_disk(tmp_path, "1m", sys.executable, __file__, tmp_path)
    assert done.stderr == ""
    *errors, left = done.stdout.splitlines()
    places = "shards/step-000002.zarr", "metrics.jsonl", "metrics.jsonl", "export"
    assert [each.partition(": cannot write: ")[0] for each in errors] == [
        str(tmp_path / place) for place in places
    ]
    assert all("No space left on device" in each for each in errors)
    assert left == "['step-000001'] [{'step': 1}] ['old']"


def fill_the_disk(folder):
    import safetensors.numpy

    def export(name):
        with whole_folder(run.export) as partial:
            safetensors.numpy.save_file({"a": np.ones(9)}, partial / name)

    with (run := RunFolder(folder)).claimed("train", {}, ()):
        write_shard(run.shard("step-000001"), episodes := dialogues(2, 2, 50))
        run.metrics.append({"step": 1})
        export("old")
        (folder / "filler").write_bytes(bytes(shutil.disk_usage(folder).free - 8192))
        for write in (
            lambda: write_shard(run.shard("step-000002"), episodes),
            lambda: run.metrics.append({"long": "x" * 20_000}),
            lambda: run.metrics.keep(lambda line: True),
            lambda: export("new"),
        ):
            try:
                write()
            except OSError as error:
                print(error)
        assert read_shard(run.shard("step-000001")).episodes == episodes
        print(run.shard_names(), run.metrics.read(), names_in(run.export))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    fill_the_disk(Path(sys.argv[1]))
