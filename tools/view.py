"""`whiffletree view`"""

import asyncio
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from whiffletree.proxy.errors import InputError
from whiffletree.tools.script import run_script


class _Flags(Struct, frozen=True):
    run_dir: Annotated[
        str, Meta(description="The folder of the run to show, which may still be running.")
    ] = ""
    port: Annotated[
        int,
        Meta(
            ge=0, le=65535, description="The port on which the viewer listens; 0 picks a free one."
        ),
    ] = 8600
    space: Annotated[
        str, Meta(description="The harness space of a run that has its own, named as file.py:name.")
    ] = ""


def _view(flags: _Flags) -> None:
    """Shows a run in a browser, on this machine only. It writes nothing."""
    from whiffletree.harness_space.units.unit import MANIFEST
    from whiffletree.tools.viewer.server import application, listening

    if not flags.run_dir:
        raise InputError("--run_dir: name the folder of a run")
    if ((unit := Path(flags.run_dir).expanduser()) / MANIFEST).is_file():
        runs = ", ".join(str(each.parent) for each in sorted(unit.glob("evidence/*/run.json")))
        raise InputError(f"{unit}: is a unit; view a run in its evidence/ ({runs or 'none yet'})")
    app = application(flags.run_dir, flags.space)

    async def serve() -> None:
        async with listening(app, flags.port) as url:
            print(f"Viewing at {url}", flush=True)
            await asyncio.Event().wait()

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve())


def main(argv: Sequence[str]) -> None:
    run_script(_Flags, _view, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
