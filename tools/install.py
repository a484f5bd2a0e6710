"""`whiffletree install`"""

import sys
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from whiffletree.harness_space.clis.installing import install, installed_at, is_installed
from whiffletree.harness_space.clis.launcher import Cli
from whiffletree.harness_space.selection import select_harnesses
from whiffletree.proxy.errors import InputError
from whiffletree.tools.display import notice
from whiffletree.tools.script import run_script


class _Flags(Struct, frozen=True):
    harnesses: Annotated[
        str,
        Meta(description="The CLIs to install, as names or paths of presets, separated by commas."),
    ] = "external"


def _install(flags: _Flags) -> None:
    """Installs outside agent CLIs, each with its own runtime, for sandboxes to mount."""
    presets = [each.preset for each in select_harnesses(flags.harnesses) if isinstance(each, Cli)]
    if not presets:
        raise InputError(f"--harnesses={flags.harnesses}: names no outside CLI")
    for preset in presets:
        if not is_installed(preset):
            notice(f"Installing {preset.id} {preset.version}")
            install(preset)
        print(f"{preset.id} is in {installed_at(preset)}")


def main(argv: Sequence[str]) -> None:
    run_script(_Flags, _install, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
