"""Where candidates come from: a search, or a model. Neither is shown a task of the gate."""

import functools
import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from whiffletree.harness_space.space import Space
from whiffletree.harness_space.units.material import HOME, Material
from whiffletree.harness_space.units.unit import NOTES
from whiffletree.proxy.errors import InfrastructureError, InputError
from whiffletree.rollout.improve.diagnosis import Diagnosis
from whiffletree.rollout.improve.ledger import Candidate
from whiffletree.rollout.improve.trials import TrialRunner
from whiffletree.rollout.verifiers.documents import to_text
from whiffletree.rollout.verifiers.judge import Derailed, JudgeConfig, ask_for_json

log = logging.getLogger(__name__)

_BRIEF = f"""\
You improve the harness of an AI agent: its prompt, tools and checks, not its model. Read the \
findings and episodes, work out why the agent falls short of `target`, and propose up to `wanted` \
different candidates. Each is judged on other tasks of the same kind, so answers to these tasks \
are of no use. Do not repeat one in `earlier`.

Reply as {{"candidates": [{{"diagnosis": "the cause, and why this mends it", "cites": ["keys of \
`episodes` that show it"], "base": "optional: another id", "files": {{"PATH": "its new text, or \
null to delete it"}}}}]}}. An id has a digit for each of `components`, counted from 0. Paths:
- instructions.md, examples/NAME.md: added to the agent's prompt.
- skills/NAME/SKILL.md (with a name and a description as YAML front matter), files/NAME: placed \
under {HOME}, for the agent to read.
- tools/NAME.sh: a tool. Its first comment describes it, and it takes arguments.
- validators/NAME.sh: run when the agent stops. If it fails, the agent gets its output and goes on.
- setup/NAME.sh: run before the agent starts.
Scripts run in the agent's sandbox, from its workspace. `notes` describes the environment."""


class Proposal(msgspec.Struct, frozen=True):
    material: Material
    diagnosis: str
    cites: Sequence[str]


class _Edit(msgspec.Struct):
    diagnosis: Annotated[str, Meta(min_length=1, max_length=4000)]
    cites: Annotated[list[str], Meta(min_length=1)]
    base: str | None = None
    files: dict[str, str | None] = {}


class _Edits(msgspec.Struct):
    candidates: list[_Edit]


def search(runner: TrialRunner, found: Diagnosis) -> list[Proposal]:
    """Proposes each single change: another level of a component, or one piece of material less.

    What the findings blame comes first, then the material, and the components take turns.
    """
    incumbent, space, rng = runner.store.incumbent(), runner.setup.space, random.Random(runner.seed)
    moves = {"material": list(_without_each_piece(incumbent))}
    if incumbent.base.isdecimal():
        moves |= {name: list(_other_levels(incumbent, space, name)) for name in space.components}
    blamed = {suspect: each for each in reversed(found.findings) for suspect in each.suspects}
    suspects = [suspect for each in found.findings for suspect in each.suspects]
    tried, queues = runner.tried(), []
    for name in dict.fromkeys([*suspects, "material", *rng.sample(list(moves), len(moves))]):
        why, cites = (blamed[name].text, blamed[name].cites) if name in blamed else ("", [])
        queue = [
            Proposal(material, f"{change} ({why})" if why else change, cites)
            for material, change in moves.get(name, ())
            if material.digest not in tried
        ]
        queues.append(rng.sample(queue, len(queue)))
    return [each for turn in itertools.zip_longest(*queues) for each in turn if each]


async def ask_model(
    runner: TrialRunner, found: Diagnosis, judging: JudgeConfig, wanted: int
) -> list[Proposal]:
    store, space, target = runner.store, runner.setup.space, runner.rules.target
    incumbent = store.incumbent()
    room = judging.judge_characters
    shown: dict[str, Any] = {}
    for cite, account in found.episodes.items():
        if (room := room - len(msgspec.json.encode(account))) < 0 and shown:
            break
        shown[cite] = account
    question: dict[str, Any] = {
        "target": "more reward" if target == "reward" else f"fewer {target} at equal reward",
        "wanted": wanted,
        "purpose": store.unit.manifest.description,
        "notes": store.unit.text(NOTES),
        "base": incumbent.base,
        "components": {
            name: [type(level).__name__ for level in levels]
            for name, levels in space.components.items()
        },
        "files": {name: to_text(data)[:4000] for name, data in incumbent.files.items()},
        "findings": found.findings,
        "episodes": shown,
        "earlier": [(e.diagnosis, e.decision, _told(e)) for e in store.ledger.candidates[-20:]],
    }
    control = question | {"wanted": 0, "findings": [], "episodes": {}}
    read = functools.partial(_read_reply, incumbent, found, space)
    try:
        proposals = await ask_for_json(judging, _BRIEF, question, read, control)
    except Derailed as error:
        raise InfrastructureError(f"proposer {judging.judge_model}: {error}") from None
    tried = runner.tried()
    return list(
        {p.material.digest: p for p in proposals if p.material.digest not in tried}.values()
    )


def _told(candidate: Candidate) -> str:
    """The reason for a decision, without any error from the gate, which could quote a task."""
    at_gate = candidate.evidence and candidate.evidence.trial
    return candidate.reason.partition("; ")[0] if at_gate else candidate.reason


def _read_reply(incumbent: Material, found: Diagnosis, space: Space, text: str) -> list[Proposal]:
    """Drops each invalid candidate, and raises if all are invalid."""
    proposals, faults = [], []
    for edit in msgspec.json.decode(text, type=_Edits).candidates:
        files = {name: data for name, data in incumbent.files.items() if name not in edit.files}
        files |= {name: new.encode() for name, new in edit.files.items() if new is not None}
        try:
            if unknown := [cite for cite in edit.cites if cite not in found.episodes]:
                raise InputError(f"it cites {unknown[0]!r}, which is no episode")
            material = Material.of(edit.base or incumbent.base, files)
            if material.base != incumbent.base:
                space.harness(material.base)
            proposals.append(Proposal(material, edit.diagnosis, edit.cites))
        except InputError as fault:
            faults.append(fault)
            log.warning("A proposal is dropped: %s", fault)
    if faults and not proposals:
        raise faults[0]
    return proposals


def _without_each_piece(material: Material) -> Iterator[tuple[Material, str]]:
    def piece(name: str) -> str:
        return "/".join(name.split("/")[:2])

    for dropped in dict.fromkeys(map(piece, material.files)):
        rest = {name: data for name, data in material.files.items() if piece(name) != dropped}
        yield Material(material.base, rest), f"drop {dropped}"


def _other_levels(material: Material, space: Space, name: str) -> Iterator[tuple[Material, str]]:
    base, at = material.base, list(space.components).index(name)
    for digit, level in enumerate(space.components[name]):
        other = f"{base[:at]}{digit}{base[at + 1 :]}"
        yield Material(other, material.files), f"{name} to {type(level).__name__}, as {other}"
