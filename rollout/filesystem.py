"""Files and folders, local or in a bucket, that are whole or absent, and carry a version."""

import atexit
import contextlib
import hashlib
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from upath import UPath

from whiffletree.proxy.cache import cache_folder
from whiffletree.proxy.errors import InputError, describe

type Place = Path | UPath
"""A `Path` on this machine, or a `UPath` in a bucket."""

COMMITTED = "commit_success.txt"
"""Orbax's mark of a whole checkpoint."""
EXPORT_STAMP = "whiffletree.json"
"""Holds an export's format version and its step."""

# A bucket cannot rename a folder. Readers ignore a folder that lacks its mark, so these files are
# written last and removed first.
MODEL_MARKS = ("config.json", "adapter_config.json")
_MARKS = (COMMITTED, "zarr.json", *MODEL_MARKS)
_LIBRARY_AND_EXTRA = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}
_CLIENTS = ("aiobotocore", "aiohttp", "botocore", "gcsfs", "google", "requests")


class StorageError(OSError):
    """A disk or a bucket failed. The message is one line: the place, then the cause."""


def check_version(place: object, found: object, known: int) -> None:
    if found != known:
        remedy = "; upgrade whiffletree" if isinstance(found, int) and found > known else ""
        raise InputError(
            f"{place}: format version {found!r} is not one that this whiffletree reads ({known})"
            + remedy
        )


def place_of(location: str | Place) -> Place:
    if isinstance(location, UPath) and not isinstance(location, Path):
        return location
    scheme, is_url, rest = str(location).partition("://")
    if not is_url:
        path = Path(location)
        if path.parts[:1] in (("gs:",), ("s3:",)):
            raise InputError(f"{location}: a bucket's address starts with {path.parts[0]}//")
        return path.expanduser().resolve()
    if scheme not in _LIBRARY_AND_EXTRA or not rest.partition("/")[0]:
        raise InputError(f"{location}: give a folder, gs://BUCKET/FOLDER or s3://BUCKET/FOLDER")
    if set(rest) & set("?#*[]") or {".", ".."} & set(rest.split("/")):
        raise InputError(f"{location}: a bucket's folder cannot have ? # * [ ] or a part . or ..")
    library, extra = _LIBRARY_AND_EXTRA[scheme]
    if not importlib.util.find_spec(library):
        raise InputError(f"{location}: needs an extra; in the clone, pip install '.[{extra}]'")
    tidy = "/".join(filter(None, rest.split("/")))
    return UPath(f"{scheme}://{tidy}", use_listings_cache=False)  # other processes write here too


@contextlib.contextmanager
def reporting(place: object, action: str) -> Iterator[None]:
    """Names the place in a failure of the disk or the bucket, whichever library met it."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        if not is_storage_failure(error):
            raise
        cause = getattr(error, "strerror", None) or describe(error)
        raise StorageError(f"{place}: cannot {action}: {cause}") from error


def is_storage_failure(error: Exception) -> bool:
    from_client = type(error).__module__.partition(".")[0] in _CLIENTS
    from_rust = "(os error " in str(error)  # safetensors and tokenizers
    return isinstance(error, OSError) or from_client or from_rust


def names_in(folder: Place) -> list[str]:
    """The sorted names in a folder, or none if there is no such folder."""
    with reporting(folder, "list"):
        try:
            return sorted(each.name for each in folder.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []


def is_vacant(folder: Place) -> bool:
    """Whether the folder is absent, or holds only hidden files and `lost+found`."""
    names = names_in(folder)
    return not folder.is_file() and all(n.startswith(".") or n == "lost+found" for n in names)


def read_if_there(path: Place) -> bytes | None:
    with reporting(path, "read"):
        try:
            return path.read_bytes() if isinstance(path, Path) else path.fs.cat_file(path.path)
        except (FileNotFoundError, NotADirectoryError):
            return None


def write_whole(path: Place, data: bytes) -> None:
    with reporting(path, "write"):
        if not isinstance(path, Path):
            path.fs.pipe_file(path.path, data)
            return
        partial = path.with_name(f".{path.name}.partial")
        try:
            partial.write_bytes(data)
            _flush(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def remove_folder(folder: Place) -> None:
    """If this is cut short, no reader takes what is left for a whole folder."""
    with reporting(folder, "remove"):
        if not folder.exists():
            return
        for name in names_in(folder):
            if name in _MARKS:
                (folder / name).unlink()
        if isinstance(folder, Path):
            shutil.rmtree(folder)
        else:
            with contextlib.suppress(FileNotFoundError):  # The folder held nothing but its mark.
                folder.fs.rm(folder.path, recursive=True)


@contextlib.contextmanager
def whole_folder(path: Place) -> Iterator[Path]:
    """A local folder to fill, which takes the place of `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial") if isinstance(path, Path) else staging(path)
    with _scratch(partial, path):
        if isinstance(path, Path):
            _settle(path)
        yield partial
        if isinstance(path, Path):
            _swap_in(partial, path)
        else:
            upload(partial, path)


@contextlib.contextmanager
def files_into(
    path: Place, outdated: Callable[[str], object] = lambda name: False
) -> Iterator[Path]:
    """As `whole_folder`, for a folder that users keep things in, or that is a mount point.

    It stays in place, and loses only the files that are written again or `outdated`.
    """
    if isinstance(path, Path):
        with reporting(path, "write"):
            _settle(path)
        if not path.exists():
            with whole_folder(path) as folder:
                yield folder
            return
    partial = path / ".whiffletree-partial" if isinstance(path, Path) else staging(path)
    with _scratch(partial, path):
        yield partial
        for each in partial.rglob("*"):
            _flush(each)
        for name in sorted(names_in(path), key=lambda name: name not in _MARKS):
            if name in _MARKS or (outdated(name) and not (partial / name).exists()):
                (path / name).unlink()
        _hand_over(partial, path)


@contextlib.contextmanager
def _scratch(partial: Path, path: Place) -> Iterator[None]:
    with reporting(path, "write"):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            yield
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _hand_over(local: Path, folder: Place) -> None:
    """Moves or uploads each file, the marks last."""
    files = [each for each in local.rglob("*") if each.is_file()]
    for each in sorted(files, key=lambda each: each.parent == local and each.name in _MARKS):
        target = folder / each.relative_to(local).as_posix()
        if isinstance(target, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
            each.replace(target)
        else:
            target.fs.put_file(str(each), target.path)


def _swap_in(partial: Path, path: Path) -> None:
    for each in partial.rglob("*"):
        _flush(each)
    try:
        if path.exists():
            path.rename(_replaced(path))
        partial.rename(path)
    finally:
        _settle(path)


def _settle(path: Path) -> None:
    """Drops the older folder, or puts it back if the newer one never took its place."""
    if _replaced(path).exists() and not path.exists():
        _replaced(path).rename(path)
    shutil.rmtree(_replaced(path), ignore_errors=True)


def _replaced(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


def flush_folder(folder: Place) -> None:
    """Makes what is in a local folder outlast a loss of power."""
    with reporting(folder, "write"):
        for each in folder.rglob("*") if isinstance(folder, Path) else ():
            _flush(each)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def staging(place: UPath) -> Path:
    """Where a bucket's folder is prepared. The path is fixed, so killed runs do not pile up."""
    return _staging_folder() / hashlib.sha256(str(place).encode()).hexdigest()[:20]


def _staging_folder() -> Path:
    return cache_folder() / "staging"


def upload(local: Path, folder: UPath) -> None:
    """Replaces a folder in a bucket."""
    remove_folder(folder)
    with reporting(folder, "write"):
        _hand_over(local, folder)


@contextlib.contextmanager
def local_copy(folder: Place) -> Iterator[Path]:
    """The folder itself if it is local, or else a download that lasts for the block."""
    if isinstance(folder, Path):
        yield folder
        return
    _staging_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="copy-", dir=_staging_folder()) as copy:
        with reporting(folder, "read"):
            keys = [key for key in folder.fs.find(folder.path) if not key.endswith("/")]
            for key in keys:
                target = Path(copy, key.removeprefix(folder.path).lstrip("/")).resolve()
                if target.is_relative_to(Path(copy).resolve()):  # a key may hold `..`
                    target.parent.mkdir(parents=True, exist_ok=True)
                    folder.fs.get_file(key, str(target))
        if not keys:
            raise InputError(f"{folder}: there is no such folder")
        yield Path(copy)


def fetched(folder: Place) -> Path:
    """A `local_copy` that lasts as long as the process."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(local_copy(folder))
