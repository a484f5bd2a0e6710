"""Keeps an image's shell, Python and basic programs, to put them back before grading.

They are always put back: the engine tells a changed file by its size and time, which root can set.
"""

import copy
import fnmatch
import functools
import io
import posixpath
import tarfile
import threading
from collections.abc import Sequence
from pathlib import PurePosixPath

from whiffletree.rollout.sandboxes.docker_container import Handle

_NAMES = """sh bash dash ash busybox env python python[23] python[23].[0-9] python3.[0-9][0-9]
pytest [[] test cat cmp diff grep sed awk head tail sort wc cut tr tee find ls stat echo printf
timeout true false mkdir sleep md5sum sha256sum"""
_LIBRARIES = "ld-* libc.* libm.* libdl.* libpthread.* libtinfo.* libselinux.* libpcre* libpython*"
_HOOKS = "/etc/ld.so.preload", "*/sitecustomize.*", "*/usercustomize.*"
_HOOK_FOLDERS = "sitecustomize", "usercustomize"
_MOST_LINKS = 40

LISTING = f"""
names='{" ".join(_NAMES.split())}' libraries='{_LIBRARIES}'
show() {{ for each in $2; do for f in "$1"/$each; do [ ! -e "$f" ] || echo "$f"; done; done; }}
echo "$PATH:/bin:/usr/bin"; cd /dev; IFS=:; set -- $PATH /bin /usr/bin; unset IFS
for folder; do show "$folder" "$names"; done
for folder in /lib /lib64 /lib/*-linux-* /usr/lib /usr/lib64 /usr/local/lib; do
    show "$folder" "$libraries"
done
for folder in /usr/lib/python3* /usr/local/lib/python3*; do show "$folder" sitecustomize.py; done
show /etc ld.so.preload"""
"""Prints the PATH, and then each file to keep. It needs nothing but the shell."""


class Programs:
    """The programs of a container in which no agent has run yet. Its methods block."""

    def __init__(self) -> None:
        self._reading = threading.Lock()
        self._packed = b""
        self._members: dict[str, tarfile.TarInfo | None] = {}
        self._shadows: set[str] = set()
        self._libraries: set[str] = set()

    @property
    def size(self) -> int:
        return len(self._packed)

    def read(self, handle: Handle, listing: str) -> None:
        with self._reading:
            if self._packed:
                return
            path, *files = listing.splitlines()
            self._members, packed = {}, io.BytesIO()
            with tarfile.open(fileobj=packed, mode="w") as archive:
                folders = [self._keep(each, handle, archive) for each in path.split(":")]
                for each in files:
                    self._keep(each, handle, archive)
            names = {posixpath.basename(each) for each in files}
            self._shadows = {posixpath.join(folder, name) for folder in folders for name in names}
            self._libraries = {name for name in names if ".so" in name}
            self._packed = packed.getvalue()

    def put_back(self, handle: Handle, workspace: str) -> None:
        """The engine cannot delete, so what was planted becomes a link to nothing."""
        handle.extract("/", self._packed)
        planted = [each for each in handle.added() if self._is_planted(each, workspace)]
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for path in planted:
                member = tarfile.TarInfo(path[1:])
                member.type, member.linkname = tarfile.SYMTYPE, "/proc/none"
                archive.addfile(member)
        if planted:
            handle.extract("/", packed.getvalue())

    def _is_planted(self, path: str, workspace: str) -> bool:
        """Whether this new file would be run or loaded ahead of one of the image's."""
        if self._members.get(path):
            return False
        name = posixpath.basename(path)
        if path in self._shadows or (name in self._libraries and path.startswith(("/lib", "/usr"))):
            return True
        is_hook = name in _HOOK_FOLDERS or any(fnmatch.fnmatch(path, each) for each in _HOOKS)
        return is_hook and (workspace == "/" or not PurePosixPath(path).is_relative_to(workspace))

    def _keep(self, path: str, handle: Handle, archive: tarfile.TarFile) -> str:
        """Archives the path with each folder and link on its way. Returns where it really leads."""
        reached, ahead, links = "/", _parts(path), 0
        while ahead and links < _MOST_LINKS:
            step, ahead = posixpath.normpath(posixpath.join(reached, ahead[0])), ahead[1:]
            if step not in self._members and step != "/":
                self._members[step] = _copy(step, handle, archive)
            if (member := self._members.get(step)) and member.issym():
                ahead, links = [*_parts(member.linkname), *ahead], links + 1
                reached = "/" if member.linkname.startswith("/") else reached
            else:
                reached = step
        return reached


def _parts(path: str) -> Sequence[str]:
    return [each for each in path.split("/") if each]


def _copy(path: str, handle: Handle, into: tarfile.TarFile) -> tarfile.TarInfo | None:
    with handle.archive(path) as archive:
        if not (archive and (found := archive.next())):
            return None
        member = copy.copy(found)
        member.name, member.pax_headers = path[1:], {}
        into.addfile(member, archive.extractfile(found) if found.isreg() else None)
        return member


@functools.lru_cache(8)
def programs_of(image: str, path: str | None) -> Programs:
    """Shared by the sandboxes that have this image, and this PATH from their task."""
    return Programs()
