"""The improvement loop. It resumes by itself, since its decisions follow from stored runs."""

import logging
from collections.abc import Callable, Sequence

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.improve.diagnosis import Diagnosis, diagnose
from whiffletree.rollout.improve.ledger import Candidate, Round
from whiffletree.rollout.improve.proposers import Proposal
from whiffletree.rollout.improve.trials import TrialRunner

log = logging.getLogger(__name__)

type Propose = Callable[[Diagnosis], Sequence[Proposal]]


def improve(runner: TrialRunner, proposer: str, propose: Propose, rounds: int) -> None:
    """Runs until the unit has had `rounds` rounds in all, or nothing more is proposed."""
    store, held = runner.store, runner.store.ledger.rounds
    while sum(each.done for each in held) < rounds:
        if not held or held[-1].done:
            runner.fresh_tasks()  # This raises early if too few tasks are left for a trial.
            runner.attempt()
            found = diagnose(store)
            log.info("Version %d: reward %.2f", store.ledger.version, found.reward_mean)
            for finding in found.findings:
                log.info("  %s", finding.text)
            if not (proposals := propose(found)):
                return log.info("Nothing new is proposed")
            added = [store.add(p.material, proposer, p.diagnosis, p.cites) for p in proposals]
            held.append(Round([each.id for each in added]))
            store.save()
        decide(runner, [each for each in store.ledger.candidates if each.id in held[-1].candidates])
        held[-1].done = True
        store.save()


def decide(runner: TrialRunner, candidates: Sequence[Candidate]) -> None:
    """The best on the seen tasks goes to the gate. If it wins, the rest must now beat it."""
    while ranked := _screened(runner, candidates):
        evidence = runner.try_out(best := ranked[0])
        if not evidence.objection:
            runner.store.promote(best, runner.rules)
            log.info("Candidate %d is promoted: %s", best.id, best.diagnosis)
            continue
        _reject(best, evidence.objection)
        # Trying weaker ones would only use up tasks.
        for other in ranked[1:] if evidence.trial else ():
            _reject(other, f"it was behind candidate {best.id}, which the gate rejected")
    runner.store.save()


def _screened(runner: TrialRunner, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Ranks the open candidates that show promise, the best first, and rejects the others."""
    ranks = {}
    for candidate in [each for each in candidates if each.decision == "open"]:
        try:
            runner.harness(material := runner.store.material(candidate), candidate)
        except InputError as error:
            if candidate.proposer == "hand":  # its author can mend it
                raise
            _reject(candidate, str(error))
            continue
        if material == runner.store.incumbent():
            _reject(candidate, "it is the same as the working harness")
        elif (evidence := runner.standing(candidate) or runner.screen(candidate)).objection:
            _reject(candidate, evidence.objection)
        else:
            ranks[candidate.id] = not evidence.trial, -evidence.comparison.gain.mean
    return sorted((each for each in candidates if each.id in ranks), key=lambda e: ranks[e.id])


def _reject(candidate: Candidate, reason: str) -> None:
    candidate.decision, candidate.reason = "rejected", reason
    log.info("Candidate %d is rejected: %s", candidate.id, reason)
