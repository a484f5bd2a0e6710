"""Rewrites the flags in docs/reference.md from the verbs: `python tests/flag_reference.py`"""

import importlib
import itertools
import re
from pathlib import Path
from unittest import mock

from whiffletree.tools import cli, flags

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
COMMAND = "tools/in-venv python tests/flag_reference.py"
MARK = f"<!-- The rest is written by `{COMMAND}`. -->"


def script_of(verb, argv=()):
    """The arguments that the verb gives `run_script`. Nothing is run."""
    module = importlib.import_module(f"whiffletree.tools.{verb}")
    with mock.patch.object(module, "run_script") as run_script:
        module.main(argv)
    return run_script.call_args.args


def entries_of(verb):
    """The name, default and help of each flag, as `--help` prints them."""
    config = script_of(verb)[0]
    entries = re.findall(r"^  (--\w+)=(.*)\n +(.*)", flags.usage(config), re.MULTILINE)
    assert {name[2:] for name, _, _ in entries} == flags.flag_names(config)
    return entries


def spans(listed, entries):
    """Names those of `entries` that are listed already, with neighbours as one range."""
    for taken, run in itertools.groupby(listed, entries.__contains__):
        first, *rest = (f"`{name}`" for name, _, _ in run)
        if taken:
            yield f"{first} to {rest[-1]}" if rest else first


def page():
    listed, blocks = {}, [MARK]
    for verb in cli.VERBS:
        entries = entries_of(verb)
        shared = [
            f"From `{other}` it takes {', and '.join(found)}."
            for other in listed
            if (found := list(spans(listed[other], entries)))
        ]
        listed[verb] = [e for e in entries if not any(e in each for each in listed.values())]
        own = [f"- `{name}={default}` {text}" for name, default, text in listed[verb]]
        blocks += [f"### `{verb}`", " ".join(shared), "\n".join(own)]
    return PAGE.read_text().partition(MARK)[0] + "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
