"""Jobs and the user's code on their way to a worker, and episodes on their way back."""

import importlib
import importlib.abc
import importlib.util
import io
import operator
import pickle
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from tokenizers import Tokenizer

from whiffletree.proxy.call import Call
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.tasks.entries import FilesOnDisk

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class ModuleSource(msgspec.Struct, frozen=True):
    text: bytes
    file: str
    folders: list[str] | None
    """The folders of a package, or None for a plain module."""


class UserModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that gives a worker the modules that only the driver has.

    Pickling a module by value would fail on its locks and cached functions, and would send and
    reset its globals with every job.
    """

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}
        self._seen: set[str] = set()

    def gather(self) -> dict[str, ModuleSource]:
        """Called in the driver. Gives the imported modules that belong to no installed package."""
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            if source := _source_of(name):
                self.sources[name] = source
        return self.sources

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (source := self.sources.get(name)):
            return None
        return importlib.util.spec_from_file_location(
            name, source.file, loader=self, submodule_search_locations=source.folders
        )

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        if not module.__package__:  # as `load_object` does, for nodes that share the folder
            sys.path.append(str(Path(source.file).parent))
        exec(compile(source.text, source.file, "exec", dont_inherit=True), vars(module))


def _users_place(name: str) -> str | None:
    """The file or folder of a user's module; None if it is installed or is the main script."""
    module = sys.modules.get(name)
    if type(module) is not ModuleType or name.partition(".")[0] in ("whiffletree", "__main__"):
        return None
    place = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    installed = not place or place.startswith(_STANDARD_LIBRARY) or "-packages/" in place
    return None if installed else place


def _source_of(name: str) -> ModuleSource | None:
    if not (place := _users_place(name)):
        return None
    path, folders = Path(place), list(vars(sys.modules[name]).get("__path__", ())) or None
    if path.is_dir():
        return ModuleSource(b"", place, folders)
    readable = path.suffix == ".py" and path.is_file()
    return ModuleSource(path.read_bytes(), place, folders) if readable else None


def pack(value: object) -> bytes:
    """A pickle that may hold closures, and that carries a task's files along."""
    from ray.cloudpickle import Pickler

    class Packer(Pickler):
        def reducer_override(self, each: object) -> Any:
            if isinstance(each, FilesOnDisk):
                return dict, (list(each.items()),)
            if isinstance(each, Tokenizer):
                return _tokenizer, (each.to_str(), each.encode_special_tokens)
            if isinstance(each, type) and _has_a_namesake(each):
                return _class_named, (each.__module__, each.__qualname__)
            return super().reducer_override(each)  # type: ignore[no-untyped-call]

    buffer = io.BytesIO()
    Packer(buffer).dump(value)  # type: ignore[no-untyped-call]
    return buffer.getvalue()


def _tokenizer(text: str, encode_special_tokens: bool) -> Tokenizer:
    """A tokenizer's pickle loses `encode_special_tokens`, which stops files forging markup."""
    tokenizer = Tokenizer.from_str(text)
    tokenizer.encode_special_tokens = encode_special_tokens
    return tokenizer


def _has_a_namesake(kind: type) -> bool:
    """Whether a second class has this name, as when one file is loaded for tasks and harnesses."""
    found = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None)
    return isinstance(found, type) and found is not kind and bool(_users_place(kind.__module__))


def _class_named(module: str, name: str) -> object:
    return operator.attrgetter(name)(importlib.import_module(module))


def pack_episode(episode: Episode) -> bytes:
    """Leaves out of each prompt the prefix that it shares with an earlier call."""
    calls = []
    for at, call in enumerate(episode.calls):
        earlier, ids = _context(episode.calls, at, call), call.prompt_ids
        shared = min(len(earlier), len(ids))
        if earlier[:shared] != ids[:shared]:
            shared = int(np.not_equal(earlier[:shared], ids[:shared]).argmax())
        calls.append((shared, replace(call, prompt_ids=ids[shared:])))
    return pickle.dumps((replace(episode, calls=()), calls))


def unpack_episode(data: bytes) -> Episode:
    episode, packed = pickle.loads(data)
    calls: list[Call] = []
    for at, (shared, call) in enumerate(packed):
        calls.append(replace(call, prompt_ids=_context(calls, at, call)[:shared] + call.prompt_ids))
    whole: Episode = replace(episode, calls=tuple(calls))
    return whole


def _context(calls: Sequence[Call], at: int, call: Call) -> list[int]:
    if not at:
        return []
    earlier = calls[at - 1 if call.follows is None else call.follows]
    return earlier.prompt_ids + earlier.sampled_ids
