"""Which models a training run holds, and which of them must never be pruned."""

import logging
import math
from collections.abc import Collection

import msgspec

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.eval.reports import logged_evaluations
from whiffletree.rollout.eval.scores import Evaluation
from whiffletree.rollout.filesystem import (
    COMMITTED,
    EXPORT_STAMP,
    MODEL_MARKS,
    Place,
    names_in,
    read_if_there,
)
from whiffletree.rollout.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class _Exported(msgspec.Struct):
    step: int | None = None


def saved_steps(checkpoints: Place) -> list[int]:
    """The steps that have a complete checkpoint, ascending."""
    names = [name for name in names_in(checkpoints) if name.isdecimal()]
    return sorted(int(name) for name in names if COMMITTED in names_in(checkpoints / name))


def spared_steps(run: RunFolder) -> list[int]:
    """Each step at which the run finished, and the best that it has evaluated."""
    best = _best(run, saved_steps(run.checkpoints))
    return sorted({*run.finished_steps(), *([best.step] if best else [])})


def chosen_step(run: RunFolder, wanted: str) -> int:
    """The checkpoint that `wanted` names: a number, `best` or `latest`."""
    if not (saved := saved_steps(run.checkpoints)):
        where = f"; its model is in {run.export}" if holds_model(run.export) else " yet"
        raise InputError(f"{run.path}: the run has no checkpoint{where}")
    has = f"the run has {', '.join(map(str, saved))}"
    if wanted == "latest":
        return saved[-1]
    if wanted != "best":
        if int(wanted) not in saved:
            raise InputError(f"--step={wanted}: no such checkpoint; {has}")
        return int(wanted)
    if not (best := _best(run, saved)):
        raise InputError(f"--step=best: no checkpoint was evaluated; {has}")
    top = max(logged_evaluations(run), key=_score)
    if _score(top) > _score(best):
        which = "The base model" if top.stage == "base" else f"Step {top.step}"
        log.warning("%s scored above step %d, but has no checkpoint", which, best.step)
    return best.step


def _best(run: RunFolder, saved: Collection[int]) -> Evaluation | None:
    trained = [e for e in logged_evaluations(run) if e.stage != "base" and e.step in saved]
    return max(trained, key=lambda each: (_score(each), each.step), default=None)


def _score(evaluation: Evaluation) -> tuple[float, float]:
    if evaluation.verifier_errors == evaluation.episodes:  # Nothing was graded.
        return 0.0, -math.inf
    return evaluation.pass_at_1 or 0.0, evaluation.reward_mean or 0.0


def holds_model(folder: Place) -> bool:
    return not set(MODEL_MARKS).isdisjoint(names_in(folder))


def step_only_in_export(run: RunFolder) -> int | None:
    """The step of a finished model that `export/` holds and no checkpoint does."""
    if not holds_model(run.export) or not (finished := run.finished_steps()):
        return None
    stamp = run.export / EXPORT_STAMP
    try:
        step = msgspec.json.decode(read_if_there(stamp) or b"{}", type=_Exported).step
    except msgspec.DecodeError as error:
        raise InputError(f"{stamp}: {error}") from error
    step = finished[-1] if step is None else step
    return step if step in finished and step not in saved_steps(run.checkpoints) else None
