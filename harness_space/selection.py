"""From the text of `--harnesses` and `--space` to harnesses."""

import os
import random
from pathlib import Path

from whiffletree.harness_space.clis.launcher import Cli
from whiffletree.harness_space.clis.preset import SHIPPED, read_preset
from whiffletree.harness_space.designs import held_out_design, training_design
from whiffletree.harness_space.harness import Harness
from whiffletree.harness_space.plain import PlainHarness
from whiffletree.harness_space.space import STANDARD, Space
from whiffletree.harness_space.units.applying import UnitHarness, apply_material
from whiffletree.harness_space.units.material import Material
from whiffletree.harness_space.units.unit import Unit
from whiffletree.harness_space.user_code import load_object
from whiffletree.proxy.errors import InputError, suggest

SETS = ("train", "held_out", "all", "external", "plain")


def load_space(spec: str) -> Space:
    if not spec:
        return STANDARD
    space = load_object(spec)
    if not isinstance(space, Space):
        raise InputError(f"{spec}: expected a Space, found {type(space).__name__}")
    return space


def select_harnesses(spec: str, space: Space = STANDARD, seed: int = 0) -> list[Harness]:
    """Reads a comma-separated list of sets, ids, CLIs, units, `random:N` and `file.py:name`."""
    names = filter(None, map(str.strip, spec.split(",")))
    chosen: dict[str, Harness] = {}
    for harness in (each for name in names for each in _select(name, space, seed)):
        if _material_of(chosen.get(harness.id, harness)) != _material_of(harness):
            raise InputError(f"two units are both {harness.id}; change the name in one's unit.toml")
        chosen[harness.id] = harness
    return list(chosen.values())


def harness_of(material: Material, identifier: str, space: Space = STANDARD) -> Harness:
    """Applies the material to the base harness that it names."""
    [base] = _select(material.base, space, 0)
    return apply_material(base, material, identifier)


def _material_of(harness: Harness) -> Material | None:
    return harness.material if isinstance(harness, UnitHarness | Cli) else None


def _is_folder(name: str) -> bool:
    known = name in SETS + SHIPPED or name.isdecimal()
    return not known and os.path.isdir(os.path.expanduser(name))


def _from_unit(folder: str, bases: str, space: Space, seed: int) -> list[Harness]:
    unit = Unit.open(Path(folder).expanduser())
    material = unit.version(number := unit.working_version())
    name = f"{unit.manifest.name}@{number}"
    if not bases:
        return [harness_of(material, name, space)]
    return [
        apply_material(each, material, f"{name}+{each.id}") for each in _select(bases, space, seed)
    ]


def _select(name: str, space: Space, seed: int) -> list[Harness]:
    for folder, bases in (name, ""), name.rpartition("+")[::2]:
        if _is_folder(folder):
            return _from_unit(folder, bases, space, seed)
    if name in SHIPPED or name.lower().endswith(".toml"):
        return [Cli(read_preset(name), name)]
    match name.split(":"):
        case ["train"]:
            ids = training_design(space.shape)
        case ["held_out"]:
            ids = held_out_design(space.shape)
        case ["all"]:
            ids = space.ids()
        case ["plain"]:
            return [PlainHarness()]
        case ["external"]:
            return [Cli(read_preset(each), each) for each in SHIPPED]
        case ["random", count]:
            unseen = sorted(set(space.ids()) - set(held_out_design(space.shape)))
            if not (count.isdecimal() and 1 <= int(count) <= len(unseen)):
                raise InputError(f"{name}: the count must be from 1 to {len(unseen)}")
            ids = random.Random(seed).sample(unseen, int(count))
        case [digits] if digits.isdecimal():
            ids = [digits]
        case [path] if "/" in path:
            raise InputError(f"{name}: there is no such unit folder")
        case [_]:
            raise InputError(f"no harness or set named {name!r}{suggest(name, SETS + SHIPPED)}")
        case _:
            harness = load_object(name)
            if isinstance(harness, type) or not isinstance(harness, Harness):
                raise InputError(f"{name}: expected an object with `id` and `async run`")
            return [harness]
    return [space.harness(each) for each in ids]
