"""`whiffletree harnesses`"""

import sys
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from whiffletree.harness_space.agent import Agent
from whiffletree.harness_space.designs import unbalanced_pairs
from whiffletree.harness_space.harness import Harness
from whiffletree.harness_space.selection import load_space, select_harnesses
from whiffletree.harness_space.space import Space
from whiffletree.tools.display import print_json, print_table
from whiffletree.tools.script import JsonFlag, run_script


class _Flags(Struct, frozen=True):
    set: Annotated[
        str,
        Meta(
            description="The harnesses to list, separated by commas: train, held_out, all, "
            "external, random:N or ids."
        ),
    ] = "train"
    space: Annotated[
        str, Meta(description="A harness space of your own, named as file.py:name.")
    ] = ""
    seed: Annotated[
        int,
        Meta(
            ge=0,
            description="The seed that picks the harnesses of random:N, as it does in `train`.",
        ),
    ] = 0
    json: JsonFlag = False


def _list(flags: _Flags) -> None:
    """Lists a set of harnesses, and says whether it is balanced at strength 2."""
    space = load_space(flags.space)
    rows = [_row(each, space) for each in select_harnesses(flags.set, space, flags.seed)]
    if flags.json:
        return print_json(rows)
    names = list(space.components)
    columns = ["id", *names]
    print_table(columns, ([row.get(column, "") for column in columns] for row in rows))
    summary = f"{len(rows)} harnesses."
    if ids := [row["id"] for row in rows if len(row) > 1]:
        pairs = [f"{names[a]} x {names[b]}" for a, b in unbalanced_pairs(ids, space.shape)]
        summary += f" Unbalanced: {', '.join(pairs)}." if pairs else " Balanced at strength 2."
    print(summary)


def _row(harness: Harness, space: Space) -> dict[str, str]:
    parts = harness.parts if isinstance(harness, Agent) else ()
    levels = zip(space.components, parts, strict=False)
    return {"id": harness.id, **{name: type(part).__name__ for name, part in levels}}


def main(argv: Sequence[str]) -> None:
    run_script(_Flags, _list, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
