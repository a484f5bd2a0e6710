"""Turns a spec such as `builtin:tier=1-3,families=copy+sort` into tasks, on demand."""

import random
import re

import msgspec

from whiffletree.proxy.errors import InputError, suggest
from whiffletree.rollout.task import OnDemand, Task, TaskSet
from whiffletree.rollout.tasks.builtin import data_work, file_work, text_work
from whiffletree.rollout.tasks.builtin.follow_ups import with_follow_ups
from whiffletree.rollout.tasks.builtin.scene import WORDS, Scene
from whiffletree.rollout.tasks.entries import Split, hash_to_unit
from whiffletree.rollout.verifiers.files import ExpectedWorkspace

FAMILIES = file_work.FAMILIES | text_work.FAMILIES | data_work.FAMILIES
_HELD_OUT_SHARE = 0.2
_TASKS_PER_KIND: dict[Split, int] = {"train": 4096, "held_out": 256}


class Selection(msgspec.Struct, frozen=True):
    families: tuple[str, ...] = tuple(FAMILIES)
    tiers: tuple[int, ...] = (1, 2, 3, 4)
    seed: int = 0

    @property
    def kinds(self) -> int:
        return len(self.families) * len(self.tiers)


class GeneratedTasks(OnDemand):
    """Families take turns and tiers rotate under them, so that any prefix is balanced."""

    def __init__(self, selection: Selection, split: Split) -> None:
        self._selection = selection
        self._split = split

    def __len__(self) -> int:
        return self._selection.kinds * _TASKS_PER_KIND[self._split]

    def make(self, index: int) -> Task:
        families, tiers = self._selection.families, self._selection.tiers
        turn, family = divmod(index, len(families))
        tier = tiers[(turn + family) % len(tiers)]
        number = turn // len(tiers)
        return _make_task(families[family], tier, self._selection.seed, self._split, number)


def generate(selection: Selection) -> TaskSet:
    return TaskSet(GeneratedTasks(selection, "train"), GeneratedTasks(selection, "held_out"))


def sample(selection: Selection) -> list[Task]:
    """One training and one held-out task of every family and tier."""
    tasks = generate(selection)
    return [*tasks.train[: selection.kinds], *tasks.held_out[: selection.kinds]]


def parse_selection(spec: str) -> Selection:
    selection, seen = Selection(), set()
    for option in filter(str.strip, spec.partition(":")[2].split(",")):
        key, equals, value = (part.strip() for part in option.partition("="))
        if not equals:
            raise InputError(f"{spec}: {key!r} is not option=value; join several values with +")
        if key in seen:
            raise InputError(f"{spec}: {key} is given twice; join several values with +")
        seen.add(key)
        if key == "tier":
            selection = msgspec.structs.replace(selection, tiers=_parse_tiers(value, spec))
        elif key == "families":
            selection = msgspec.structs.replace(selection, families=_parse_families(value, spec))
        elif key == "seed":
            if not re.fullmatch(r"[0-9]{1,20}", value):
                raise InputError(f"{spec}: the seed must be a whole number, not {value!r}")
            selection = msgspec.structs.replace(selection, seed=int(value))
        else:
            hint = suggest(key, ["tier", "families", "seed"])
            raise InputError(f"{spec}: unknown option {key!r}{hint}")
    return selection


def _parse_tiers(value: str, spec: str) -> tuple[int, ...]:
    tiers: set[int] = set()
    for part in value.split("+"):
        if not re.fullmatch(r"[1-4](-[1-4])?", part) or part[0] > part[-1]:
            raise InputError(f"{spec}: tiers go from 1 to 4, as in 2, 1-3 or 1+4, not {value!r}")
        tiers.update(range(int(part[0]), int(part[-1]) + 1))
    return tuple(sorted(tiers))


def _parse_families(value: str, spec: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in value.split("+")))
    for name in names:
        if name not in FAMILIES:
            raise InputError(f"{spec}: unknown family {name!r}{suggest(name, FAMILIES)}")
    return names


def _make_task(family: str, tier: int, seed: int, split: Split, number: int) -> Task:
    name = f"{family}-tier{tier}-seed{seed}-{split}-{number}"
    rng, recipes = random.Random(name), FAMILIES[family]
    while True:
        scene = Scene(rng)
        scene.give(scene.words(1, 2))  # A bystander, so that `rm *` or `cat *` is no solution.
        prompt = recipes[tier - 1](scene) if tier < 4 else with_follow_ups(scene, recipes[-1])
        if _split_of(prompt) == split:
            verifier = ExpectedWorkspace(scene.expected)
            return Task(name, prompt, verifier, scene.files, tuple(scene.solution))


def _split_of(prompt: str) -> Split:
    """Splits by the file names in a prompt, so that a rephrased task lands in the same split."""
    names = sorted(set(re.findall(r"[a-z]+", prompt)).intersection(WORDS))
    return "held_out" if hash_to_unit(" ".join(names)) < _HELD_OUT_SHARE else "train"
