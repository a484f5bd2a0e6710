"""A shard: the episodes of one batch, as a tree in a Zarr group of flat arrays.

Zarr is imported where it is used: listing a run's episodes takes less time than importing it.
"""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numcodecs import Zstd
from numpy.typing import NDArray

from whiffletree.proxy.call import Call
from whiffletree.proxy.chat import Message, Tool
from whiffletree.proxy.errors import InputError, describe
from whiffletree.rollout.artifacts import Artifact
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.filesystem import (
    Place,
    check_version,
    is_storage_failure,
    names_in,
    place_of,
    read_if_there,
    remove_folder,
    reporting,
)
from whiffletree.rollout.tree import Rows, TokenTree, build_tree, calls_of, routed_nodes

FORMAT_VERSION = 2
_NODE_ARRAYS = ("token", "parent", "subtree_end")
_CHUNK_BYTES = 2**23
_TOKEN_CHUNK_BYTES = 2**18  # A chunk is about one pack, since each host reads only its own packs.
_CRC32C_BYTES = 4


class Shard(msgspec.Struct, frozen=True):
    tree: TokenTree
    episodes: tuple[Episode, ...]
    location: str = ""
    """Where it was read from, if it was."""


class _Texts(msgspec.Struct):
    """Holds each distinct message and tool once. A call refers to its own by index."""

    messages: list[Message]
    call_messages: list[list[int]]
    tools: list[Tool]
    call_tools: list[list[int]]


class _ZarrGroup(msgspec.Struct):
    attributes: dict[str, Any] = {}


def write_shard(path: Place, episodes: Sequence[Episode]) -> None:
    import zarr
    from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

    for_numbers = BloscCodec(cname="zstd", clevel=5, shuffle="shuffle"), Crc32cCodec()
    for_text = ZstdCodec(level=9), Crc32cCodec()  # Blosc's blocks would hide distant repeats
    calls = calls_of(episodes)
    tree = build_tree(calls)
    texts = _Texts(*_tabled([c.messages for c in calls]), *_tabled([c.tools for c in calls]))
    outlines = [
        msgspec.structs.replace(episode, calls=tuple(map(_outline, episode.calls)), files=())
        for episode in episodes
    ]
    arrays: dict[str, NDArray[Any]] = {
        **{name: getattr(tree, name) for name in _NODE_ARRAYS},
        **{f"row_{name}": array for name, array in msgspec.structs.asdict(tree.rows).items()},
        "call_offsets": np.cumsum([0, *(len(call.sampled_ids) for call in calls)]),
        "episodes": np.frombuffer(msgspec.json.encode(outlines), np.uint8),
        "texts": np.frombuffer(msgspec.json.encode(texts), np.uint8),
    }
    if any(files := [episode.files for episode in episodes]):
        arrays["files"] = np.frombuffer(msgspec.msgpack.encode(files), np.uint8)
    if tree.routes is not None:
        arrays["routes"] = tree.routes.ravel()
        arrays["call_routes"] = np.array([len(c.routes) // tree.routes[0].nbytes for c in calls])
        arrays["route_conflicts"] = np.array([tree.route_conflicts])
    remove_folder(path)
    with reporting(path, "write"):
        group = zarr.create_group(_store(path), attributes={"format_version": FORMAT_VERSION})
        for name, array in arrays.items():
            chunk_bytes = _TOKEN_CHUNK_BYTES if name == "token" else _CHUNK_BYTES
            group.create_array(
                name,
                data=array,
                chunks=(max(1, min(len(array), chunk_bytes // array.itemsize)),),
                compressors=for_text if array.dtype == np.uint8 else for_numbers,
                config={"write_empty_chunks": True},
            )
        checksums = {name: zlib.crc32(array.data) for name, array in arrays.items()}
        group.update_attributes({"checksums": checksums, "complete": True})


def _tabled[T](lists: Sequence[Sequence[T]]) -> tuple[list[T], list[list[int]]]:
    table: dict[bytes, tuple[int, T]] = {}
    numbers = [
        [table.setdefault(msgspec.json.encode(each), (len(table), each))[0] for each in own]
        for own in lists
    ]
    return [each for _, each in table.values()], numbers


def _outline(call: Call) -> Call:
    """The call without the fields that the tree and the texts hold."""
    return msgspec.structs.replace(
        call, prompt_ids=[], sampled_ids=[], logprobs=[], routes=b"", messages=(), tools=()
    )


def _store(path: Place) -> Any:
    from zarr.storage import FsspecStore, LocalStore

    if isinstance(path, Path):
        return LocalStore(path)
    return FsspecStore.from_url(str(path), dict(path.storage_options))


def _attributes(path: Place) -> dict[str, Any] | None:
    data = read_if_there(path / "zarr.json")
    try:
        # An empty one is being written, by a copy that truncates first.
        return msgspec.json.decode(data, type=_ZarrGroup).attributes if data else None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: the shard is damaged: zarr.json: {error}") from error


def is_complete(path: Place) -> bool:
    """A damaged shard counts as complete, so that it is reported when read and not skipped."""
    try:
        return bool((_attributes(path) or {}).get("complete"))
    except InputError:
        return True


def episodes_json(path: Place) -> bytes:
    """Reads the first chunk without Zarr, which is quicker. The checksum shows if it is all."""
    attributes = _attributes(path) or {}
    if attributes.get("format_version") == FORMAT_VERSION and attributes.get("complete"):
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            chunk = read_if_there(path / "episodes/c/0") or b""
            text = bytes(Zstd().decode(chunk[:-_CRC32C_BYTES]))
            if zlib.crc32(text) == attributes["checksums"]["episodes"]:
                return text
    return _arrays(path, lambda name: name == "episodes")["episodes"].tobytes()


def _arrays(path: Place, wanted: Callable[[str], bool]) -> dict[str, NDArray[Any]]:
    import zarr

    attributes = _attributes(path)
    if attributes is None:
        raise InputError(f"{path}: there is no shard here")
    if attributes.get("format_version") == 1:  # Format 1 has neither checksums nor `texts`.
        attributes["checksums"] = {name: None for name in names_in(path) if "." not in name}
    else:
        check_version(path, attributes.get("format_version"), FORMAT_VERSION)
    if not attributes.get("complete"):
        raise InputError(f"{path}: the shard was never finished")
    arrays, name, store = {}, "zarr.json", _store(path)
    with reporting(path, "read"):
        try:
            for name, checksum in attributes["checksums"].items():
                if not wanted(name):
                    continue
                array = zarr.open_array(store, path=name, mode="r", zarr_format=3)
                arrays[name] = np.asarray(array[:])
                # Zarr reads a missing chunk as zeros, which no chunk's own checksum can notice.
                if checksum not in (None, zlib.crc32(arrays[name].data)):
                    raise ValueError("its checksum differs")
        except Exception as error:  # Each decompressor raises errors of its own.
            if is_storage_failure(error) and not isinstance(error, FileNotFoundError):
                raise
            raise InputError(f"{path}: the shard is damaged: {name}: {describe(error)}") from error
    return arrays


def read_shard(location: str | Place, prompts: bool = True, files: bool | None = None) -> Shard:
    """Without `prompts`, each call's `prompt_ids` and `routes` are left to the tree.

    Reading is then linear in the shard's size; a list for each prompt is quadratic in turns.
    The episodes' `files` are read with the prompts, unless `files` says otherwise.
    """
    with_files = prompts if files is None else files
    arrays = _arrays(place_of(location), lambda name: with_files or name != "files")
    rows = Rows(**{name: arrays[f"row_{name}"] for name in Rows.__struct_fields__})
    token, parent, subtree_end = (arrays[name] for name in _NODE_ARRAYS)
    routes = arrays["routes"].reshape(len(token), -1) if "routes" in arrays else None
    conflicts = int(sum(arrays.get("route_conflicts", ())))
    tree = TokenTree(token, parent, subtree_end, rows, routes, conflicts)
    routed = iter(arrays.get("call_routes", ()))
    offsets = arrays["call_offsets"]
    spans = map(slice, offsets[:-1], offsets[1:])

    def with_tokens(call: Call, span: slice) -> Call:
        nodes = rows.node[span]
        if prompts:
            prompt = token[tree.path(parent.item(nodes[0]))]
            call = msgspec.structs.replace(call, prompt_ids=prompt.tolist())
        if prompts and routes is not None:
            own = routes[routed_nodes(tree, nodes.item(-1), next(routed))]
            call = msgspec.structs.replace(call, routes=own.tobytes())
        return msgspec.structs.replace(
            call, sampled_ids=token[nodes].tolist(), logprobs=rows.logprob[span].tolist()
        )

    outlines = msgspec.json.decode(arrays["episodes"].data, type=list[Episode])
    calls = calls_of(outlines)
    if "texts" in arrays:
        calls = _with_texts(calls, msgspec.json.decode(arrays["texts"].data, type=_Texts))
    whole = map(with_tokens, calls, spans)
    kept: list[tuple[Artifact, ...]] = [()] * len(outlines)
    if "files" in arrays:
        kept = msgspec.msgpack.decode(arrays["files"].data, type=list[tuple[Artifact, ...]])
    episodes = tuple(
        msgspec.structs.replace(each, calls=tuple(next(whole) for _ in each.calls), files=own)
        for each, own in zip(outlines, kept, strict=True)
    )
    return Shard(tree, episodes, str(place_of(location)))


def read_outline(location: str | Place) -> Shard:
    """What it takes to weigh the rows and plan the packs. Tokens and routes stay in storage until
    the tree's arrays are indexed, and a call has only as many -1 as it sampled ids.

    Parts have no checksum for a missing chunk, so some process should `read_shard` first.
    """
    path = place_of(location)
    arrays = _arrays(path, lambda name: name not in ("token", "routes", "texts", "files"))
    rows = Rows(**{name: arrays[f"row_{name}"] for name in Rows.__struct_fields__})
    size, lengths = len(arrays["parent"]), iter(np.diff(arrays["call_offsets"]).tolist())
    token: Any = _ByNode(path, "token", size)
    routes: Any = _ByNode(path, "routes", size) if "call_routes" in arrays else None

    def counted(call: Call) -> Call:
        return msgspec.structs.replace(call, sampled_ids=[-1] * next(lengths))

    episodes = tuple(
        msgspec.structs.replace(each, calls=tuple(map(counted, each.calls)))
        for each in msgspec.json.decode(arrays["episodes"].data, type=list[Episode])
    )
    return Shard(TokenTree(token, arrays["parent"], arrays["subtree_end"], rows, routes), episodes)


class _ByNode:
    """A stored array of which only the chunks around the nodes that are asked for are read."""

    def __init__(self, path: Place, name: str, nodes: int) -> None:
        import zarr

        with reporting(path, "read"):
            self._array = zarr.open_array(_store(path), path=name, mode="r", zarr_format=3)
        self._path, self._width = path, max(1, self._array.size // max(1, nodes))
        self._shape = () if name == "token" else (self._width,)

    def __getitem__(self, nodes: NDArray[Any]) -> NDArray[Any]:
        step = max(1, self._array.chunks[0] // self._width)
        blocks, places = np.divmod(nodes, step)
        found, span = np.empty((len(nodes), *self._shape), self._array.dtype), step * self._width
        for block in np.unique(blocks).tolist():
            with reporting(self._path, "read"):
                stored = np.asarray(self._array[block * span : (block + 1) * span])
            found[blocks == block] = stored.reshape(-1, *self._shape)[places[blocks == block]]
        return found


def _with_texts(calls: Sequence[Call], texts: _Texts) -> list[Call]:
    return [
        msgspec.structs.replace(
            call,
            messages=tuple(texts.messages[at] for at in messages),
            tools=tuple(texts.tools[at] for at in tools),
        )
        for call, messages, tools in zip(calls, texts.call_messages, texts.call_tools, strict=True)
    ]
