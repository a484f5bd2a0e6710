"""A judge's marks for the six behaviours of Harness Scaling (arXiv 2610.29458, Appendix D)."""

import asyncio
import logging
import statistics
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec

from whiffletree.proxy.call import conversation, transcript
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.intervals import Estimate, means_by, paired_change
from whiffletree.rollout.execution.runner import all_of
from whiffletree.rollout.verifiers.judge import Derailed, JudgeConfig, ask_for_json

log = logging.getLogger(__name__)

BEHAVIOURS = {
    "instruction_following": "does what the task and the system prompt ask, and no more",
    "interface_handling": "picks the right tools among those offered, and calls them correctly",
    "observation_reading": "takes from each result what it says, whatever surrounds it",
    "state_tracking": "keeps track of what is done and what is left, also after a summary",
    "workflow_compliance": "plans and reports when and how the harness requires",
    "error_recovery": "notices errors and changes course; 5 if it met none",
}
_INSTRUCTIONS = (
    "You assess how an AI agent behaved. `harness` is the system prompt that it was given, `tools` "
    "what it was offered, and `trajectory` the task and all that followed. Give each of these keys "
    "a whole number from 1 (never) to 5 (always), even if the trajectory is empty:\n"
) + "\n".join(f"{name}: the agent {meaning}" for name, meaning in BEHAVIOURS.items())
_NOTHING = {"harness": "", "tools": "", "trajectory": ""}
_Marks = msgspec.defstruct(
    "_Marks", [(name, Annotated[int, msgspec.Meta(ge=1, le=5)]) for name in BEHAVIOURS]
)


class Behaviours(msgspec.Struct, frozen=True):
    model_labelled_by: str
    episodes: int
    unlabelled_episodes: int
    """The number of episodes on which the judge failed, which the scores leave out."""
    scores: dict[str, Estimate]
    """A mark divided by 5, so from 0.2 to 1."""


async def label_behaviours(
    episodes: Sequence[Episode], judging: JudgeConfig, on_each: Callable[[], None] = lambda: None
) -> Behaviours:
    causes: list[str] = []
    # Without this limit, every transcript would be in memory at once.
    slots = asyncio.Semaphore(judging.judge_concurrency)
    is_down = False

    async def label(episode: Episode) -> dict[str, int] | None:
        nonlocal is_down
        async with slots:
            try:
                if not is_down:
                    material = _material(episode, judging.judge_characters)
                    return await ask_for_json(judging, _INSTRUCTIONS, material, _read, _NOTHING)
            except (Derailed, InfrastructureError) as error:
                causes.append(str(error))
                is_down |= isinstance(error, InfrastructureError)
        return None

    scored = [each for each in episodes if each.reward is not None]
    marks = await all_of(map(label, scored), on_each)
    labelled = [(each.task, own) for each, own in zip(scored, marks, strict=True) if own]
    if missing := len(scored) - len(labelled):
        log.warning("The judge left %d episodes unlabelled: %s", missing, causes[-1])
    scores = {
        name: _mean([*means_by((task, own[name] / 5) for task, own in labelled).values()])
        for name in BEHAVIOURS
        if labelled
    }
    return Behaviours(judging.judge_model, len(labelled), missing, scores)


def _mean(scores: Sequence[float]) -> Estimate:
    found = paired_change(scores, 1.0) or Estimate(statistics.fmean(scores), 0.2, 1.0)
    return Estimate(found.mean, max(0.2, found.low), found.high)


def _read(text: str) -> dict[str, int]:
    return msgspec.structs.asdict(msgspec.json.decode(text, type=_Marks, strict=False))


def _material(episode: Episode, room: int) -> dict[str, Any]:
    """What the judge sees. The reward is left out, and in JSON no message can pose as another."""
    main = [at for at, call in enumerate(episode.calls) if call.role == "main"]
    tools = conversation(episode.calls, main[0])[1] if main else ()
    messages = transcript(episode.calls)
    harness = _cut("\n".join(m.content for m in messages if m.role == "system"), room // 8)
    offered = _cut(msgspec.json.encode(tools).decode(), room // 8)
    said = [
        (m.role, m.content, msgspec.json.encode(m.tool_calls).decode() if m.tool_calls else "")
        for m in messages
        if m.role != "system"
    ]
    lengths = [len(text) for _, *texts in said for text in texts]
    most = _fair_length(lengths, room - len(harness) - len(offered))
    trajectory = [
        {"role": role, "content": _cut(content, most), "tool_calls": _cut(calls, most)}
        for role, content, calls in said
    ]
    return {"harness": harness, "tools": offered, "trajectory": trajectory}


def _fair_length(lengths: Sequence[int], room: int) -> int:
    """The length to which the longest texts must be cut for all to fit."""
    for done, length in enumerate(sorted(lengths)):
        if length > (fair := room // (len(lengths) - done)):
            return fair
        room -= length
    return max(lengths, default=0)


def _cut(text: str, most: int) -> str:
    half = max(0, most - len("[cut]")) // 2
    return text if len(text) <= most else f"{text[:half]}[cut]{text[len(text) - half :]}"
