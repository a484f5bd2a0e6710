"""Reports on evaluations that are stored already, so that nothing is sampled again."""

import re
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.scores import Evaluation, Stage, evaluation, shard_name
from whiffletree.rollout.filesystem import place_of
from whiffletree.rollout.shards import is_complete, read_shard
from whiffletree.rollout.store.run_folder import RunFolder

_STAGES: tuple[Stage, ...] = ("base", "warm_start", "step", "final")


class StoredEvaluation:
    """The last evaluation of a run, or the one whose shard is named."""

    def __init__(self, location: str) -> None:
        place = place_of(location)
        is_shard = place.suffix == ".zarr" and place.parent.name == "shards"
        self._run = RunFolder(place.parent.parent if is_shard else place)
        self._has_own_space = bool(self._run.settings().get("space"))
        found = [
            (int(match[2]), _STAGES.index(match[1]))
            for name in ([place.stem] if is_shard else self._run.begun_shard_names())
            if (match := re.fullmatch(rf"eval-({'|'.join(_STAGES)})-(\d+)", name))
            and is_complete(self._run.shard(name))
        ]
        if not found:
            raise InputError(f"{place}: holds no evaluation")
        self._step, self._stage = max(found)[0], _STAGES[max(found)[1]]
        shard = self._run.shard(shard_name(self._stage, self._step))
        self.episodes: Sequence[Episode] = read_shard(shard, prompts=False).episodes

    def subject(self) -> str:
        if self._run.verb() == "evaluate":  # `evaluate` stores every model as the stage `base`.
            return str(self._run.settings().get("model"))
        return f"stage {self._stage}, step {self._step}"

    def report(self) -> Evaluation:
        """Recomputes the report from the episodes, and takes the rest from the run's log."""
        fresh = evaluation(self._stage, self._step, self.episodes)
        if self._has_own_space:  # Loading that space would run code that the folder names.
            fresh = replace(fresh, effects=[])
        for line in logged_evaluations(self._run):
            if (line.stage, line.step) == (self._stage, self._step):
                effects = line.effects if self._has_own_space else fresh.effects
                kept = ("gain", "behaviours", "held_out_tasks", "trained_in")
                fresh = replace(fresh, effects=effects, **{key: getattr(line, key) for key in kept})
        return fresh


def baseline(against: str) -> Sequence[Episode]:
    """The episodes that `--against` names, if it names any."""
    try:
        return StoredEvaluation(against).episodes if against else ()
    except InputError as error:
        raise InputError(f"--against: {error}") from error


def logged_evaluations(run: RunFolder) -> list[Evaluation]:
    try:
        return msgspec.convert(run.evaluations.read(), list[Evaluation], str_keys=True)
    except msgspec.ValidationError as error:
        raise InputError(f"{run.evaluations.path}: {error}; mend or delete that line") from error
