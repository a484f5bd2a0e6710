"""Runs a unit's harnesses on real episodes. Each run is a shard, and is never made twice."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from whiffletree.harness_space.harness import Harness
from whiffletree.harness_space.selection import harness_of
from whiffletree.harness_space.space import Space
from whiffletree.harness_space.units.material import Material
from whiffletree.proxy.errors import InfrastructureError, InputError
from whiffletree.proxy.sampler import derive_seed
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.batch_metrics import commonest_failure, require_scored
from whiffletree.rollout.execution.runner import Job, refuse_unrunnable
from whiffletree.rollout.improve.digests import contents, digest, digests_at, marks
from whiffletree.rollout.improve.gate import (
    GateConfig,
    Pair,
    alpha_of,
    compare,
    p_value,
    passes,
    regressions,
)
from whiffletree.rollout.improve.ledger import Attempt, Binding, Candidate, Evidence, Trial
from whiffletree.rollout.improve.unit_store import UnitStore, run_name, trial_shard
from whiffletree.rollout.sandboxes import SandboxKind
from whiffletree.rollout.shards import is_complete, write_shard
from whiffletree.rollout.task import Task, TaskSet

_FAILED_SHARE = 0.5
_CHECKED_TASKS = 3


class Wait(Protocol):
    def __call__[T](self, work: Coroutine[Any, Any, T]) -> T: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrialSetup:
    """What episodes are run with."""

    sample: Callable[[str, Sequence[Job]], Sequence[Episode]]
    wait: Wait
    """Awaits other work, and stops on a signal as `sample` does."""
    tasks: TaskSet
    cases: Sequence[Task]
    tasks_digest: str
    model_digest: str
    settings_digest: str
    space: Space
    sandbox: SandboxKind


@dataclasses.dataclass(frozen=True)
class TrialRunner:
    """Runs a unit's attempts and trials. Proposers see only training tasks, and trials use none."""

    store: UnitStore
    setup: TrialSetup
    rules: GateConfig
    seen_tasks: int
    seed: int

    @property
    def run(self) -> str:
        return run_name(self.setup.model_digest, self.setup.settings_digest)

    def attempt(self) -> Attempt:
        """Runs the working harness on some training tasks."""
        incumbent, ledger = self.store.incumbent(), self.store.ledger
        shard, _ = self._seen("attempt", incumbent, None, self._seen_tasks(incumbent), 1)
        attempt = Attempt(incumbent.digest, self.run, shard)
        ledger.attempts = [*(each for each in ledger.attempts if each != attempt), attempt]
        self.store.save()
        return attempt

    def screen(self, candidate: Candidate) -> Evidence:
        """Tries a candidate on the attempt's tasks and seeds, which uses up no held-out task."""
        material, incumbent = self.store.material(candidate), self.store.incumbent()
        tasks = self._seen_tasks(incumbent)
        evidence, pairs = self._beside("screen", candidate, material, incumbent, tasks, 1)
        if not evidence.comparison.promising:
            objection = _with_failures("it did no better on the seen tasks", pairs)
            evidence = replace(evidence, objection=objection)
        candidate.evidence = evidence
        return evidence

    def try_out(self, candidate: Candidate) -> Evidence:
        """Runs the regression cases and, if they hold, the gate. The caller then decides."""
        material, incumbent = self.store.material(candidate), self.store.incumbent()
        if material == incumbent:
            folder = self.store.unit.candidate_folder(candidate.id)
            raise InputError(f"{folder}: is the same as the working harness; edit it first")
        evidence = self._regression(candidate, material, incumbent)
        candidate.evidence = evidence or self._gate(candidate, material, incumbent)
        self.store.save()
        return candidate.evidence

    def standing(self, candidate: Candidate) -> Evidence | None:
        """The candidate's evidence from the gate, if nothing has changed since."""
        binding = self._binding(self.store.material(candidate), self.store.incumbent())
        found = candidate.evidence
        return found if found and found.trial and found.trial == self._trial_of(binding) else None

    def tried(self) -> set[str]:
        """The digests of past and present incumbents, and of what was tried against this one."""
        now = self._binding(incumbent := self.store.incumbent(), incumbent)
        bindings = [
            found.binding
            for each in self.store.ledger.candidates
            if (found := each.evidence)
            and found.rules.target == self.rules.target
            and replace(found.binding, candidate=now.candidate, incumbent=now.incumbent) == now
        ]
        tried = {each.candidate for each in bindings if each.incumbent == now.incumbent}
        return {now.incumbent, *tried, *(each.incumbent for each in bindings)}

    def fresh_tasks(self) -> list[int]:
        """Picks unseen tasks for the next trial. A result leaks its tasks, so none is reused."""
        wanted, held_out = self.rules.gate_tasks, self.setup.tasks.held_out
        number = len(self.store.ledger.trials) + 1
        nulls = [0.0] if self.rules.target == "reward" else [0.0, -self.rules.margin]
        if max(p_value([0.0 if null else 1.0] * wanted, null) for null in nulls) > alpha_of(number):
            raise InputError(f"--gate_tasks={wanted}: too few for trial {number} ever to pass")
        seen = {
            *self.store.ledger.seen,
            *(mark for case in self.setup.cases for mark in marks(case)),
        }

        def unseen() -> Iterator[int]:
            for at in random.Random(self.seed).sample(range(len(held_out)), len(held_out)):
                if seen.isdisjoint(own := marks(held_out[at])):
                    seen.update(own)
                    yield at

        if len(places := list(itertools.islice(unseen(), wanted))) < wanted:
            raise InputError(
                f"--gate_tasks={wanted}: only {len(places)} held-out tasks are left that this unit "
                "has never run; add some with the split `held_out`, or ask for fewer"
            )
        return places

    def harness(self, material: Material, candidate: Candidate | None) -> Harness:
        label = f"candidate-{candidate.id}" if candidate else self.store.ledger.version
        harness = harness_of(material, f"{self.store.unit.manifest.name}@{label}", self.setup.space)
        refuse_unrunnable([], [harness], self.setup.sandbox)
        return harness

    def _regression(
        self, candidate: Candidate, material: Material, incumbent: Material
    ) -> Evidence | None:
        """Evidence against the candidate, if the cases give any."""
        if not self.setup.cases:
            return None
        cases = self.setup.cases, self.rules.regression_repeats
        evidence, pairs = self._beside("regression", candidate, material, incumbent, *cases)
        lost = regressions(pairs, self.rules)
        objection = _with_failures(f"it regressed on {', '.join(lost)}", pairs)
        return replace(evidence, objection=objection) if lost else None

    def _gate(self, candidate: Candidate, material: Material, incumbent: Material) -> Evidence:
        binding, trials = self._binding(material, incumbent), self.store.ledger.trials
        harnesses = self.harness(incumbent, None), self.harness(material, candidate)
        if not (number := self._trial_of(binding)):
            if not (known := candidate.evidence) or known.objection or known.binding != binding:
                self._check_it_runs(candidate, harnesses[1])
            places, number = self.fresh_tasks(), len(trials) + 1
            found_there = digests_at(places, self.setup.tasks.held_out)
            trials.append(Trial(binding, self.rules, self.seed, places, *found_there))
            self._note([self.setup.tasks.held_out[at] for at in places])
        trial = trials[number - 1]
        if not is_complete(path := self.store.run(self.run).shard(name := trial_shard(number))):
            jobs = [
                Job(
                    self.setup.tasks.held_out[at],
                    harness,
                    derive_seed(trial.seed, "gate", at, repeat),
                )
                for at in trial.held_out
                for repeat in range(trial.rules.gate_repeats)
                for harness in harnesses
            ]
            episodes = self.setup.sample(name, jobs)
            require_scored(episodes[::2], _FAILED_SHARE)  # an outage is no verdict
            write_shard(path, episodes)
        found, objection = compare(pairs := self.store.trial_pairs(number), trial.rules), ""
        if not passes(found, number):
            objection = "it did no better on unseen tasks"
            if found.promising:
                objection = f"p = {found.p:.2g}, and trial {number} needs {alpha_of(number):.2g}"
            objection = _with_failures(objection, pairs)
        return Evidence("gate", binding, self.run, [name], found, objection, number, trial.rules)

    def _check_it_runs(self, candidate: Candidate, harness: Harness) -> None:
        """Runs a few training tasks first, so that a slip in a script does not cost a trial."""
        self._note(tasks := self.setup.tasks.train[:_CHECKED_TASKS])
        seeded = [(task, derive_seed(task.id, 0)) for task in tasks]
        episodes = self.setup.sample("check", [Job(task, harness, seed) for task, seed in seeded])
        if episodes and all(each.failure for each in episodes):
            self._rule_out_an_outage(seeded, len(episodes))
            raise InputError(
                f"{self.store.unit.candidate_folder(candidate.id)}: does not run, so no trial is "
                f"spent; {commonest_failure(episodes)}"
            )

    def _trial_of(self, binding: Binding) -> int | None:
        """Finds an earlier trial of the same comparison, so a new name or seed cannot repeat it."""
        for number, trial in enumerate(self.store.ledger.trials, 1):
            if (trial.binding, trial.rules) == (binding, self.rules):
                ids, content = digests_at(trial.held_out, self.setup.tasks.held_out)
                if trial.marks == ids and trial.contents in ("", content):
                    return number
        return None

    def _beside(
        self,
        stage: Literal["screen", "regression"],
        candidate: Candidate,
        material: Material,
        incumbent: Material,
        tasks: Sequence[Task],
        repeats: int,
    ) -> tuple[Evidence, list[Pair]]:
        own_stage = "attempt" if stage == "screen" else stage
        old_shard, old = self._seen(own_stage, incumbent, None, tasks, repeats)
        new_shard, new = self._seen(stage, material, candidate, tasks, repeats)
        binding, pairs = self._binding(material, incumbent), list(zip(old, new, strict=True))
        found, shards = compare(pairs, self.rules), [old_shard, new_shard]
        return Evidence(stage, binding, self.run, shards, found, rules=self.rules), pairs

    def _seen(
        self,
        stage: str,
        material: Material,
        candidate: Candidate | None,
        tasks: Sequence[Task],
        repeats: int,
    ) -> tuple[str, Sequence[Episode]]:
        # No --seed here, so that a regression cannot be run again until it is lucky.
        seeded = [(task, derive_seed(task.id, n)) for task in tasks for n in range(repeats)]
        about = digest(material.digest, self.setup.tasks_digest, [seed for _, seed in seeded])
        name, run, now = f"{stage}-{about[:10]}", self.store.run(self.run), contents(tasks)
        # For tasks made on demand, `about` covers only a sample, so compare each task too.
        if is_complete(run.shard(name)):
            stored = [each.task_digest for each in self.store.episodes(self.run, name)[::repeats]]
            if any(stored) and stored != now:
                name = f"{stage}-{digest(about, now)[:10]}"
        if not is_complete(path := run.shard(name)):
            self._note(tasks)
            harness = self.harness(material, candidate)
            episodes = self.setup.sample(name, [Job(task, harness, seed) for task, seed in seeded])
            if not candidate:
                require_scored(episodes, _FAILED_SHARE)
                # Once stored, a case that the incumbent never ran would reject every candidate.
                for own in itertools.batched(episodes, repeats) if stage == "regression" else ():
                    if all(each.failure for each in own):
                        raise InfrastructureError(f"case {own[0].task}: {own[0].failure}")
            elif failed := [at for at, each in enumerate(episodes) if each.failure]:
                self._rule_out_an_outage([seeded[at] for at in failed], len(episodes))
            write_shard(path, episodes)
        return name, self.store.episodes(self.run, name)

    def _rule_out_an_outage(self, failed: Sequence[tuple[Task, int]], total: int) -> None:
        """If the incumbent still runs, the failures are the candidate's own."""
        if len(failed) > _FAILED_SHARE * total:
            harness = self.harness(self.store.incumbent(), None)
            require_scored(
                self.setup.sample("control", [Job(t, harness, s) for t, s in failed[:4]])
            )

    def _seen_tasks(self, incumbent: Material) -> list[Task]:
        """Draws new tasks for each incumbent, which scores too high on those that selected it."""
        if not (train := self.setup.tasks.train):
            raise InputError(f"{self.store.tasks_spec()}: every task is held out, so none is seen")
        rng = random.Random(derive_seed(self.seed, incumbent.digest))
        return [train[at] for at in rng.sample(range(len(train)), min(self.seen_tasks, len(train)))]

    def _note(self, tasks: Sequence[Task]) -> None:
        ledger = self.store.ledger
        ledger.seen = sorted({*ledger.seen, *(mark for task in tasks for mark in marks(task))})
        self.store.save()

    def _binding(self, material: Material, incumbent: Material) -> Binding:
        conditions = self.setup.tasks_digest, self.setup.model_digest, self.setup.settings_digest
        return Binding(material.digest, incumbent.digest, *conditions)


def _with_failures(objection: str, pairs: Sequence[Pair]) -> str:
    own = [new for _, new in pairs]
    return f"{objection}; {commonest_failure(own)}" if any(e.failure for e in own) else objection
