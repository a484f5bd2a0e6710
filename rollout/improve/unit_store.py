"""All that is done to a unit without a model: create, add a candidate, decide, roll back."""

import contextlib
import dataclasses
import json
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec

from whiffletree.harness_space.units.material import Material
from whiffletree.harness_space.units.reading import files_in
from whiffletree.harness_space.units.unit import (
    FORMAT_VERSION,
    LEDGER,
    MANIFEST,
    NOTES,
    REGRESSION,
    TASKS,
    Unit,
)
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.filesystem import whole_folder, write_whole
from whiffletree.rollout.improve.digests import (
    digest,
    digests_at,
    is_builtin,
    loaded_digest,
    source_digest,
)
from whiffletree.rollout.improve.gate import GateConfig, Pair, compare, passes
from whiffletree.rollout.improve.ledger import Binding, Candidate, Ledger, Trial, Version
from whiffletree.rollout.shards import read_shard
from whiffletree.rollout.store.lease import locked
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.rollout.task import TaskSet
from whiffletree.rollout.tasks import load_tasks
from whiffletree.rollout.tasks.entries import read_task_file
from whiffletree.rollout.verifiers.judge import JudgeConfig

log = logging.getLogger(__name__)

_BEGUN = ".begun"


def is_new(path: Path) -> bool:
    return not path.exists() or (
        path.is_dir() and all(each.name == ".DS_Store" for each in path.iterdir())
    )


def is_half_made(path: Path) -> bool:
    """Whether `create_unit` was cut short in this folder, and so may start again."""
    return (path / _BEGUN).is_file() and path / MANIFEST not in list(files_in(path))


def create_unit(path: Path, material: Material, tasks: str) -> None:
    """A JSON Lines file of tasks is copied in. A source that cannot travel is not recorded."""
    letters = unicodedata.normalize("NFKD", path.resolve().name).encode("ascii", "ignore").decode()
    name = "-".join(re.findall(r"[a-z0-9]+", letters.lower()[:64])) or "unit"
    source = tasks if is_builtin(tasks) else ""
    path.mkdir(parents=True, exist_ok=True)
    (path / _BEGUN).touch()
    with whole_folder(path / "versions/1") as partial:
        material.write(partial)
    (path / NOTES).touch()
    if tasks.lower().endswith((".jsonl", ".ndjson")):
        (path / (source := TASKS)).write_bytes(read_task_file(Path(tasks).expanduser()).encode())
    manifest = (
        f'format_version = {FORMAT_VERSION}\nname = "{name}"\ndescription = ""\n'
        f"tasks = {json.dumps(source)}\n"
    )
    write_whole(path / _BEGUN, manifest.encode())
    # This comes last, since the manifest is what makes the folder a unit.
    (path / _BEGUN).replace(path / MANIFEST)


@dataclasses.dataclass
class UnitStore:
    unit: Unit
    ledger: Ledger
    named_tasks: str = ""
    """The tasks that the user named in place of the unit's own."""
    _loaded: dict[bool, TaskSet] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, tasks: str = "") -> Self:
        return cls(unit := Unit.open(path), unit.ledger(Ledger), tasks)

    @classmethod
    @contextlib.contextmanager
    def claimed(cls, path: Path, tasks: str = "") -> Iterator[Self]:
        Unit.open(path)  # This refuses links first, since the lock's file could be one.
        with locked(path, path):
            yield cls.read(path, tasks)

    def save(self) -> None:
        text = msgspec.json.format(msgspec.json.encode(self.ledger), indent=1)
        write_whole(self.unit.path / LEDGER, text + b"\n")

    def incumbent(self) -> Material:
        return self.unit.version(self.ledger.version)

    def material(self, candidate: Candidate) -> Material:
        return Material.read(self.unit.candidate_folder(candidate.id))

    def tasks_spec(self) -> str:
        own = self.unit.manifest.tasks
        if not (self.named_tasks or own):
            raise InputError(f"{self.unit.path}: holds no tasks of its own; name them with --tasks")
        return self.named_tasks or (str(self.unit.path / TASKS) if own == TASKS else own)

    def overrides_tasks(self) -> bool:
        own = dataclasses.replace(self, named_tasks="")
        return bool(self.unit.manifest.tasks) and own.sources_digest() != self.sources_digest()

    def sources_digest(self) -> str:
        return digest(source_digest(self.tasks_spec(), self.unit), self.unit.text(REGRESSION))

    def tasks(self, judging: JudgeConfig) -> TaskSet:
        """Loads the tasks once. Only whether there is a judge changes which tasks there are."""
        if (judged := bool(judging.judge_url)) not in self._loaded:
            self._loaded[judged] = load_tasks(self.tasks_spec(), judging)
        return self._loaded[judged]

    def tasks_digest(self, judging: JudgeConfig) -> str:
        """The digest of the tasks' files, changed if those files come to give other tasks."""
        files, first = self.sources_digest(), self.ledger.contents
        content = loaded_digest(self.tasks_spec(), self.tasks(judging))
        if files not in first:
            first[files] = content if self._holds_by_ids(files, judging) else ""
        return files if first[files] == content else digest(files, content)

    def _holds_by_ids(self, files: str, judging: JudgeConfig) -> bool:
        """Whether evidence that was stored without a digest of content is about these tasks."""
        if not self.ledger.seen or (self.ledger.contents and not self._trials_on(files)):
            return True
        log.warning(
            "%s: its evidence has no digest of the tasks' content, so it goes by their ids, "
            "prompts and files this once",
            self.unit.path,
        )
        held_out = load_tasks(self.tasks_spec(), judging, split_by_id=True).held_out
        trials = self._trials_on(files)
        return all(each.marks in ("", digests_at(each.held_out, held_out)[0]) for each in trials)

    def _trials_on(self, files: str) -> list[Trial]:
        return [each for each in self.ledger.trials if each.binding.tasks == files]

    def _judging(self, binding: Binding) -> JudgeConfig:
        """The judge of the evidence's run, which lets its tasks load. No request is sent to it."""
        flags = self.run(run_name(binding.model, binding.settings)).settings("improve")
        return JudgeConfig(judge_url=flags["judge_url"], judge_model=flags["judge_model"])

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.unit.path / "evidence" / name)

    def episodes(self, run: str, shard: str) -> Sequence[Episode]:
        return read_shard(self.run(run).shard(shard)).episodes

    def trial_pairs(self, number: int) -> list[Pair]:
        binding = self.ledger.trials[number - 1].binding
        episodes = self.episodes(run_name(binding.model, binding.settings), trial_shard(number))
        return list(zip(episodes[::2], episodes[1::2], strict=True))

    def add(
        self, material: Material, proposer: str, diagnosis: str, cites: Sequence[str]
    ) -> Candidate:
        """Adds a candidate as a full copy, apart from the working harness. Call `save` after."""
        number = max((each.id for each in self.ledger.candidates), default=0) + 1
        while (folder := self.unit.candidate_folder(number)).exists():
            number += 1
        with whole_folder(folder) as partial:
            material.write(partial)
        self.ledger.candidates.append(added := Candidate(number, proposer, diagnosis, list(cites)))
        return added

    def candidate(self, number: int) -> Candidate:
        """The open candidate with this number."""
        found = next((each for each in self.ledger.candidates if each.id == number), None)
        if not found:
            known = ", ".join(str(e.id) for e in self.ledger.candidates if e.decision == "open")
            raise InputError(f"--candidate={number}: no such candidate (open: {known or 'none'})")
        if found.decision != "open":
            raise InputError(f"--candidate={number}: is {found.decision} already; make a new one")
        return found

    def changes(
        self, binding: Binding, trial: Trial | None, material: Material, **model: str
    ) -> list[str]:
        """What has changed since `binding`. The model and settings count if they are given."""
        now = {"candidate": material.digest, "incumbent": self.incumbent().digest, **model}
        if self.named_tasks or self.unit.manifest.tasks:
            now["tasks"] = self.tasks_digest(judging := self._judging(binding))
            # For tasks made on demand, that digest covers only a sample, so check the trial's own.
            held_out = self.tasks(judging).held_out
            if trial and trial.contents not in ("", digests_at(trial.held_out, held_out)[1]):
                now["tasks"] = ""
        return [name for name, value in now.items() if getattr(binding, name) != value]

    def promote(self, candidate: Candidate, rules: GateConfig, **model: str) -> None:
        """Judges the trial again from its episodes, then writes the version before recording it."""
        place, material = f"candidate {candidate.id}", self.material(candidate)
        number = candidate.evidence and candidate.evidence.trial
        if not number or not 1 <= number <= len(self.ledger.trials):
            cause = (candidate.evidence and candidate.evidence.objection) or "run --step=try first"
            raise InputError(f"{place}: has not been through the gate; {cause}")
        trial = self.ledger.trials[number - 1]
        self.tasks_spec()  # or a change in the tasks would go unseen
        if flags := trial.rules.flags_unlike(rules):
            raise InputError(
                f"{place}: was tried under other rules; give {flags} to accept them, or run "
                "--step=try again"
            )
        if changes := self.changes(trial.binding, trial, material, **model):
            raise InputError(
                f"{place}: its evidence is void, as the {' and the '.join(changes)} changed; "
                "run --step=try again"
            )
        if not passes(compare(self.trial_pairs(number), trial.rules), number):
            raise InputError(f"{place}: did not pass the gate")
        version = max((each.number for each in self.ledger.promotions), default=1) + 1
        # A killed run may have written this same version already. Any other folder is kept.
        while (folder := self.unit.version_folder(version)).exists():
            if Material.read(folder) == material:
                break
            version += 1
        with whole_folder(folder) as partial:
            material.write(partial)
        record = Version(version, material.digest, self.ledger.version, candidate.id)
        self.ledger.promotions.append(record)
        self.ledger.version = version
        candidate.decision, candidate.reason = "promoted", f"became version {version}"
        self.save()

    def roll_back(self, version: int = 0) -> None:
        """Goes back to any earlier working version; by default, to the present one's parent."""
        parents = {each.number: each.parent for each in self.ledger.promotions}
        if not (version := version or parents.get(self.ledger.version, 0)):
            raise InputError(f"{self.unit.path}: version 1 has none before it")
        if version not in (known := [1, *parents]):
            raise InputError(f"--version={version}: choose from {', '.join(map(str, known))}")
        self.unit.version(version)  # it must still load
        self.ledger.version = version
        self.save()

    def report(self, candidate: Candidate) -> dict[str, Any]:
        evidence, row = candidate.evidence, msgspec.structs.asdict(candidate)
        del row["evidence"]
        row |= {"folder": str(self.unit.candidate_folder(candidate.id))}
        if not evidence:
            return row | {"stage": None, "gain": None, "low": -1.0, "high": 1.0}
        found, void = evidence.comparison, list[str]()
        if candidate.decision == "open":
            trial = dict(enumerate(self.ledger.trials, 1)).get(evidence.trial or 0)
            void = ["candidate"]
            # The candidate or the tasks may be halfway through an edit.
            with contextlib.suppress(InputError):
                material, void = self.material(candidate), ["tasks"]
                void = self.changes(evidence.binding, trial, material)
        return row | {
            "reason": candidate.reason or evidence.objection,
            "stage": evidence.stage,
            "gain": found.gain.mean,
            "low": found.gain.low,
            "high": found.gain.high,
            "reward_gain": found.reward_gain,
            "tasks": found.tasks,
            "failed_pairs": found.failed_pairs,
            "trial": evidence.trial,
            "p": found.p,
            "passed": bool(evidence.trial and not evidence.objection and not void),
            "void": void,
            "run_dir": str(self.run(evidence.run).path),
            "shards": evidence.shards,
            "binding": evidence.binding,
            "rules": evidence.rules,
        }

    def status(self) -> dict[str, Any]:
        ledger, incumbent = self.ledger, self.incumbent()
        promoted = {each.number: each.digest for each in ledger.promotions}
        return {
            "name": self.unit.manifest.name,
            "version": ledger.version,
            "folder": str(self.unit.version_folder(ledger.version)),
            "base": incumbent.base,
            "files": list(incumbent.files),
            "edited": promoted.get(ledger.version, incumbent.digest) != incumbent.digest,
            "promotions": ledger.promotions,
            "trials": len(ledger.trials),
            "candidates": [self.report(each) for each in ledger.candidates],
        }


def run_name(model: str, settings: str) -> str:
    """A run folder holds one model under one set of settings."""
    return digest(model, settings)[:10]


def trial_shard(number: int) -> str:
    return f"gate-{number:03}"
