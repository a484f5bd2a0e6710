"""What may follow the name of a data set, as in `train.jsonl:held_out=test.jsonl,answer=label`."""

import re
from collections.abc import Mapping
from typing import Literal

import msgspec

from whiffletree.proxy.errors import InputError, suggest


class DataOptions(msgspec.Struct, frozen=True, kw_only=True):
    held_out: str = ""
    subset: str = ""
    split: str = ""
    revision: str = ""
    question: str = ""
    answer: str = ""
    choices: str = ""
    context: str = ""
    tests: str = ""
    id: str = ""
    ignore: str = ""
    template: str = ""
    system: str = ""
    grader: str = ""
    tolerance: float = 0.0
    files: str = ""
    decimal: Literal["point", "comma"] | None = None
    bad_rows: Literal["skip"] | None = None

    def given(self) -> list[str]:
        return [name for name in self.__struct_fields__ if getattr(self, name)]


def parse_options(text: str, place: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for item in filter(None, re.split(r",\s*(?=\w+=)", text)):
        key, _, value = item.partition("=")
        if key in fields:
            raise InputError(f"{place}: the option {key} is given twice")
        fields[key] = value
    return fields


def to_options(fields: Mapping[str, object], place: str) -> DataOptions:
    for key in fields:
        if key not in DataOptions.__struct_fields__:
            raise InputError(
                f"{place}: no option {key!r}{suggest(key, DataOptions.__struct_fields__)}"
            )
    tolerance = read_tolerance(str(fields.get("tolerance", 0)), f"{place}: ")
    try:
        return msgspec.convert({**fields, "tolerance": tolerance}, DataOptions)
    except msgspec.ValidationError as error:
        hints = {"`$.decimal`": "decimal is point or comma", "`$.bad_rows`": "bad_rows takes skip"}
        raise InputError(f"{place}: {hints.get(str(error).split()[-1], error)}") from None


def read_tolerance(text: str, place: str = "") -> float:
    try:
        share = float(text.removesuffix("%").replace(",", ".")) / (100 if "%" in text else 1)
    except ValueError:
        share = -1
    if not 0 <= share < 1:
        raise InputError(f"{place}tolerance {text!r} is not a share below 1, such as 0.01 or 1%")
    return share
