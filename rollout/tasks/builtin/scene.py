"""The draft of one generated task: its files, its expected end and its solution."""

import json
import random
from collections.abc import Callable, Iterable

from whiffletree.harness_space.actions import Action, File, Python, Shell
from whiffletree.rollout.verifiers.files import Absent, Expectation, Lines, Unchanged

# No word contains another, so a search finds the same lines by word as by substring, and every
# locale sorts them alike. None is a command, or a word that the prompts use for themselves.
_WORDS = """
apple bank barn bath beach bean bed bell berry bike bird boat bone book bread brick bridge brush
bus cake camp card castle cave chair cheese city clay clock cloud coat coffee coin corn cow crab
cream cup desk dog door dream drum duck dust egg farm fence fire fish flag flower fog forest fork
fox frog fruit game garden gate gift glass goat gold grape grass hall hill home honey horse hotel
house iron island jam juice king kite lake lamp leaf lemon lion mail map meal milk moon mouse
music nest night nut ocean oil onion orange owl paint paper park pear pen piano pig pipe plant
pond pool queen rabbit rain rice river road rock roof room rope rose salt sand school sea sheep
ship shoe shop silk sky snake snow song soup star stone storm sugar sun tent tiger tower town toy
tree truck valley wall water wave whale wheel wind wolf wood wool yard
"""
WORDS = tuple(_WORDS.split())


class Scene:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.files: dict[str, bytes] = {}
        self.expected: dict[str, Expectation] = {}
        self.solution: list[Action] = []
        self.result = ""
        """The file of lines that the work so far has made, on which later steps can build."""
        self._unused = rng.sample(WORDS, len(WORDS))

    def word(self) -> str:
        """A word that this task has not used yet."""
        return self._unused.pop()

    def words(self, least: int, most: int | None = None) -> list[str]:
        return [self.word() for _ in range(self.rng.randint(least, most or least))]

    def name(self, extension: str = "txt") -> str:
        return f"{self.word()}.{extension}"

    def names(self, count: int, extension: str = "txt") -> list[str]:
        return [self.name(extension) for _ in range(count)]

    def numbers(self, count: int) -> list[int]:
        """Distinct, so that a ranking has no ties."""
        return self.rng.sample(range(2, 150), count)

    def shuffled[T](self, items: Iterable[T]) -> list[T]:
        copy = list(items)
        self.rng.shuffle(copy)
        return copy

    def say(self, *phrasings: str) -> str:
        return self.rng.choice(phrasings)

    def give(self, lines: Iterable[object], path: str | None = None) -> str:
        """Adds a starting file, which must stay as it is unless something else is expected."""
        path = path or self.name()
        self.files[path] = "".join(f"{line}\n" for line in lines).encode()
        self.expected[path] = Unchanged(self.files[path])
        return path

    def give_json(self, value: object, path: str | None = None) -> str:
        return self.give([json.dumps(value)], path or self.name("json"))

    def give_table(
        self, header: Iterable[str], rows: Iterable[Iterable[object]], path: str | None = None
    ) -> str:
        lines = [",".join(map(str, row)) for row in (header, *rows)]
        return self.give(lines, path or self.name("csv"))

    def expect(self, lines: Iterable[object], path: str | None = None) -> str:
        self.result = path or self.name()
        self.expected[self.result] = Lines(tuple(map(str, lines)))
        return self.result

    def expect_that(self, expectation: Expectation, path: str | None = None) -> str:
        path = path or self.name()
        self.expected[path] = expectation
        return path

    def expect_copy(self, source: str, target: str) -> None:
        self.expected[target] = Lines(self.lines(source))

    def expect_move(self, source: str, target: str) -> None:
        self.expect_copy(source, target)
        self.expected[source] = Absent()

    def lines(self, path: str) -> tuple[str, ...]:
        """What `path` holds at this point of the work."""
        expectation = self.expected[path]
        if isinstance(expectation, Lines):
            return expectation.lines
        return tuple(self.files[path].decode().splitlines())

    def shell(self, *commands: str) -> None:
        self.solution += map(Shell, commands)

    def python(self, *lines: str) -> None:
        """Solutions keep to the subset of Python that the embedded sandbox has."""
        imports = ["import json"] if any("json." in line for line in lines) else []
        self.solution.append(Python("\n".join([*imports, "from pathlib import Path", *lines])))

    def look(self, path: str) -> None:
        self.solution.append(File("read", path))

    def write(self, path: str, lines: Iterable[object]) -> None:
        self.solution.append(File("write", path, "".join(f"{line}\n" for line in lines)))

    def edit(self, path: str, old: str, new: str) -> None:
        self.solution.append(File("edit", path, new, old))


type Recipe = Callable[[Scene], str]
"""Fills in a scene and returns the prompt."""

type Family = tuple[Recipe, Recipe, Recipe]
"""Tiers 1 to 3. The third leaves at least four lines, each led by a word, in `Scene.result`."""
