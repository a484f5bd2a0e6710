"""Flags from settings structs: each field is an absl flag, and `--config` adds a file of them.

The arguments are split here, since absl's own splitting takes no hyphens in a name, no quotes
or trailing comments in a file, and names no file or line in its errors.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import msgspec.inspect as inspect
from absl import flags

from whiffletree.proxy.errors import InputError, suggest
from whiffletree.proxy.text import read_text
from whiffletree.rollout.filters import roles_for
from whiffletree.rollout.store.flag_file import read_line

_PRESETS = resources.files("whiffletree.configs")
_CONFIG_HELP = "Reads flags from a preset or a file; flags given after it override them."


_PARSERS: dict[type, tuple[flags.ArgumentParser[Any], str]] = {
    inspect.BoolType: (flags.BooleanParser(), "true or false"),
    inspect.IntType: (flags.IntegerParser(), "a whole number"),
    inspect.FloatType: (flags.FloatParser(), "a number"),
}


class _Argument(NamedTuple):
    text: str
    place: str = ""
    """The file and line that it came from, ready to start a message."""


def presets() -> list[str]:
    names = (each.name for each in _PRESETS.iterdir())
    return sorted(name.removesuffix(".flags") for name in names if name.endswith(".flags"))


def flag_names(kind: type[msgspec.Struct]) -> set[str]:
    return set(_define(kind))


def usage(kind: type[msgspec.Struct]) -> str:
    lines = [f"  --config\n      {_CONFIG_HELP} Presets: {', '.join(presets())}."]
    defined = _define(kind)
    for name in defined:
        flag = defined[name]
        default = str(flag.default).lower() if flag.boolean else flag.default
        lines.append(f"  --{name}={default}\n      {flag.help}")
    return "\n".join(lines)


def parse[T: msgspec.Struct](kind: type[T], argv: Sequence[str], others: Collection[str] = ()) -> T:
    """`others` are flags that a file may hold for another verb's sake; there they are skipped."""
    defined = _define(kind)
    for argument in _expanded(_joined(argv, defined), ()):
        name, equals, value = argument.text.removeprefix("--").partition("=")
        name = name.strip().replace("-", "_")
        if not equals and name.startswith("no") and name[2:] in defined:
            name, equals, value = name[2:], "=", "false"
        if argument.place and name == "train_summaries" and value in ("True", "False"):
            name, value = "train_roles", roles_for(value == "True")  # from a run's config.flags
        if argument.place and name in others:
            continue
        if name not in defined:
            hint = suggest(f"--{name}", [f"--{each}" for each in (*defined, "config")])
            raise InputError(f"{argument.place}there is no flag --{name}{hint}")
        if not equals and not defined[name].boolean:
            raise InputError(f"{argument.place}--{name} needs a value, as --{name}=VALUE")
        try:
            defined[name].parse(value.strip() if equals else "true")
        except flags.IllegalFlagValueError as error:
            raise InputError(f"{argument.place}{argument.text}: {error.__context__}") from error
    return _build(kind, defined)


class _Parser(flags.ArgumentParser[Any]):
    """Converts and checks one value by its field's annotation."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation

    def parse(self, argument: Any) -> Any:
        if (choices := _choices(self._annotation)) and argument not in choices:
            raise ValueError(f"not a choice{suggest(argument, choices)}")
        parser, wanted = _PARSERS.get(type(_described(self._annotation)[0]), (None, ""))
        try:
            value = parser.parse(argument) if parser else argument
        except ValueError:
            raise ValueError(f"expected {wanted}") from None
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("expected a finite number")
        try:
            return msgspec.convert(value, self._annotation)
        except msgspec.ValidationError as error:
            raise ValueError(re.sub(r"Expected `\w+`", "must be", str(error))) from None


def _described(annotation: Any) -> tuple[inspect.Type, str]:
    info = inspect.type_info(annotation)
    if isinstance(info, inspect.Metadata):
        return info.type, (info.extra_json_schema or {}).get("description", "")
    return info, ""


def _choices(annotation: Any) -> list[str]:
    info, _ = _described(annotation)
    return list(map(str, info.values)) if isinstance(info, inspect.LiteralType) else []


def _define(kind: type[msgspec.Struct], into: flags.FlagValues | None = None) -> flags.FlagValues:
    into = flags.FlagValues() if into is None else into
    for field in msgspec.structs.fields(kind):
        if isinstance(field.default, msgspec.Struct):
            _define(field.type, into)
            continue
        text = _described(field.type)[1]
        if choices := _choices(field.type):
            text += f" One of {', '.join(choices)}."
        boolean = isinstance(field.default, bool)
        into[field.name] = flags.Flag(
            _Parser(field.type), None, field.name, field.default, text, boolean=boolean
        )
    return into


def _build[T: msgspec.Struct](kind: type[T], defined: flags.FlagValues) -> T:
    return kind(
        **{
            field.name: _build(field.type, defined)
            if isinstance(field.default, msgspec.Struct)
            else defined[field.name].value
            for field in msgspec.structs.fields(kind)
        }
    )


def _joined(argv: Sequence[str], defined: flags.FlagValues) -> list[_Argument]:
    """`--name value` becomes `--name=value`."""
    joined: list[str] = []
    for text in argv:
        last = joined[-1] if joined else "="
        is_switch = last[2:] in defined and defined[last[2:]].boolean
        if text.startswith("--"):
            joined.append(text)
        elif "=" not in last and not is_switch:
            joined[-1] += f"={text}"
        else:
            raise InputError(f"unexpected argument {text!r}; flags are written as --name=value")
    return [_Argument(text) for text in joined]


def _expanded(arguments: Sequence[_Argument], within: tuple[Path, ...]) -> Iterator[_Argument]:
    for argument in arguments:
        if not (found := re.fullmatch(r"--(?:config|flagfile)\s*=\s*(.*)", argument.text)):
            yield argument
            continue
        name, folder = found[1], within[-1].parent if within else Path()
        path = folder / Path(name).expanduser()
        if name in presets():
            path = Path(str(_PRESETS / f"{name}.flags"))
        if not path.is_file():
            hint = suggest(name, presets())
            raise InputError(f"{argument.place}--config={name}: no such preset or file{hint}")
        if path.resolve() in within:
            raise InputError(f"{argument.place}--config={name}: the file includes itself")
        yield from _expanded(list(_read(path)), (*within, path.resolve()))


def _read(path: Path) -> Iterator[_Argument]:
    lines = read_text(path).split("\n")
    if not any(map(str.strip, lines)):
        raise InputError(f"{path}: the file is empty")
    recorded = _recorded_beside(path)
    for number, line in enumerate(lines, 1):
        place = f"{path}:{number}: "
        try:
            # Some runs' files hold their values with no quoting at all.
            flag = recorded.get(line) or read_line(line)
        except ValueError as error:
            raise InputError(f"{place}{error}") from error
        if not flag:
            continue
        name, value = flag
        is_own_folder = name == "--run_dir" and value and flag in recorded.values()
        if is_own_folder and not _names(str(value), path.parent):  # it was copied or moved
            value = str(path.parent)
        yield _Argument(name if value is None else f"{name}={value}", place)


def _recorded_beside(path: Path) -> dict[str, tuple[str, str]]:
    """If the file is in a run's folder, maps each of that run's unquoted lines to its flag."""
    if not (path.parent / "run.json").is_file():
        return {}
    from whiffletree.rollout.store.run_folder import RunFolder

    settings = RunFolder(path.parent).settings()
    return {f"--{name}={value}": (f"--{name}", str(value)) for name, value in settings.items()}


def _names(location: str, folder: Path) -> bool:
    return Path(location).expanduser().resolve() == folder.resolve()
