"""A unit's `ledger.json`. It is replaced whole, so one write both promotes and records why."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from whiffletree.rollout.improve.gate import GateConfig, PairedTest

type _Name = Annotated[str, Meta(pattern=r"^[a-z0-9-]+\Z")]
"""A name is restricted because it becomes part of a path, and a ledger may be a stranger's."""
type Decision = Literal["open", "promoted", "rejected"]


class Binding(Struct, frozen=True):
    """Hashes of all that evidence depends on. It is void once any of them differs."""

    candidate: str
    incumbent: str
    tasks: str
    model: str
    settings: str


class Evidence(Struct, frozen=True):
    stage: Literal["screen", "regression", "gate"]
    binding: Binding
    run: _Name
    shards: list[_Name]
    comparison: PairedTest
    objection: str = ""
    """Why the candidate did not get past this stage."""
    trial: int | None = None
    rules: GateConfig = GateConfig()


class Candidate(Struct):
    id: int
    proposer: str
    diagnosis: str
    cites: list[str]
    evidence: Evidence | None = None
    decision: Decision = "open"
    reason: str = ""


class Trial(Struct, frozen=True):
    """It is saved before its first episode, so stopping a trial cannot draw new tasks for it."""

    binding: Binding
    rules: GateConfig
    seed: int
    held_out: list[int]
    """The indices of its tasks in the held-out set."""
    marks: str = ""
    """A hash of the ids, prompts and files of those tasks."""
    contents: str = ""
    """A hash of their whole content, if it was recorded."""


class Version(Struct, frozen=True):
    number: int
    digest: str
    parent: int
    candidate: int


class Attempt(Struct, frozen=True):
    incumbent: str
    run: _Name
    shard: _Name


class Round(Struct):
    candidates: list[int]
    done: bool = False


class Ledger(Struct):
    version: int = 1
    promotions: list[Version] = []
    candidates: list[Candidate] = []
    rounds: list[Round] = []
    trials: list[Trial] = []
    attempts: list[Attempt] = []
    seen: list[str] = []
    """Hashes of the id and the content of each task that was ever run. No trial takes one."""
    contents: dict[str, str] = {}
    """Maps each hash of the tasks' files to a hash of the tasks that they first gave."""
