"""Stored episodes as trajectories in Harbor's Agent Trajectory Interchange Format."""

import importlib.metadata
import logging
import re
from collections.abc import Sequence

import msgspec

from whiffletree.proxy.call import Call, conversation
from whiffletree.proxy.chat import Message, Tool
from whiffletree.proxy.dialects.base import Json
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.filesystem import Place, files_into, is_vacant
from whiffletree.rollout.shards import is_complete, read_shard
from whiffletree.rollout.store.run_folder import RunFolder

log = logging.getLogger(__name__)

SCHEMA_VERSION = "ATIF-v1.8"
EXTRA_VERSION = 1


class _Trajectory:
    """The steps of calls that one agent made, one after another."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.steps: list[Json] = []
        self.indices: list[int] = []
        self._calls = calls
        self._shown: set[tuple[str, str]] = set()

    def add(self, index: int) -> None:
        call = self._calls[index]
        messages: Sequence[Message] = call.messages
        restarts = self.indices[-1:] != [call.follows]
        if restarts:
            messages, tools = conversation(self._calls, index)
            if self.indices:
                change = {"type": call.fork or "history_rewritten", "boundary": "replace"}
                extra = {"context_management": change, "tool_definitions": _define(tools)}
                self._step("system", "The context starts anew with the next step.", extra=extra)
        *request, reply = messages or [Message("assistant")]
        inherited = len(messages) - len(call.messages)
        for at, message in enumerate(request):
            repeated = restarts and (message.role, message.content) in self._shown
            self._add_message(message, repeated or at < inherited or message.role == "assistant")
        self._add_message(reply, copied=False)
        self.steps[-1] |= _describe(call, index)
        self._shown.update((message.role, message.content) for message in request)
        self.indices.append(index)

    def refer(self, trajectory_id: str) -> None:
        if self.steps:
            reference = {"subagent_trajectory_ref": [{"trajectory_id": trajectory_id}]}
            _results(self.steps[-1]).append(reference)

    def _add_message(self, message: Message, copied: bool) -> None:
        if message.role == "tool":
            return self._add_result(message)
        step = self._step("agent" if message.role == "assistant" else message.role, message.content)
        if copied:
            step["is_copied_context"] = True
        if message.role == "assistant" and message.reasoning:
            step["reasoning_content"] = message.reasoning
        if message.role == "assistant" and message.tool_calls:
            step["tool_calls"] = [
                {
                    "tool_call_id": call.id or f"step{step['step_id']}n{number}",
                    "function_name": call.name,
                    "arguments": call.arguments
                    if isinstance(call.arguments, dict)
                    else {"unparsed": call.arguments},
                }
                for number, call in enumerate(message.tool_calls)
            ]

    def _add_result(self, message: Message) -> None:
        step = self.steps[-1] if self.steps else self._step("system", "")
        answered = {result.get("source_call_id") for result in _results(step)}
        ids = [call["tool_call_id"] for call in step.get("tool_calls", ())]
        # Some clients give calls ids of their own; their results still come in order.
        ids = [each for each in ids if each == message.tool_call_id] or [
            each for each in ids if each not in answered
        ]
        _results(step).append(
            {"source_call_id": ids[0] if ids else None, "content": message.content}
        )

    def _step(self, source: str, message: str, **fields: object) -> Json:
        step = {"step_id": len(self.steps) + 1, "source": source, "message": message, **fields}
        self.steps.append(step)
        return step

    def trajectory(self, name: str, agent: Json) -> Json:
        calls = [self._calls[index] for index in self.indices]
        tools = conversation(self._calls, self.indices[0])[1] if calls else ()
        steps = self.steps or [{"step_id": 1, "source": "system", "message": "No main call."}]
        return {
            "schema_version": SCHEMA_VERSION,
            "trajectory_id": name,
            "agent": agent | {"tool_definitions": _define(tools)},
            "steps": steps,
            "final_metrics": {
                "total_prompt_tokens": sum(len(call.prompt_ids) for call in calls),
                "total_completion_tokens": sum(len(call.sampled_ids) for call in calls),
                "total_steps": len(steps),
            },
        }


def to_trajectory(episode: Episode, name: str, model: str | None = None) -> Json:
    """The main calls become the steps, and every other call goes in an embedded trajectory."""
    calls, main = episode.calls, _Trajectory(episode.calls)
    sides: dict[str, _Trajectory] = {}
    ends: dict[tuple[str, int | None], _Trajectory] = {}
    for index, call in enumerate(calls):
        line = main if call.role == "main" else ends.pop((call.role, call.follows), None)
        if line is None:
            line = sides[f"{name}/{call.role}-{index}"] = _Trajectory(calls)
            main.refer(next(reversed(sides)))
        line.add(index)
        ends[call.role, index] = line
    version = importlib.metadata.version("whiffletree")
    agent = {"name": episode.harness, "version": f"whiffletree-{version}", "model_name": model}
    outcome = {k: v for k, v in msgspec.structs.asdict(episode).items() if k != "calls"}
    return main.trajectory(name, agent) | {
        "session_id": name,
        "subagent_trajectories": [
            line.trajectory(side, agent) | {"extra": {"role": calls[line.indices[0]].role}}
            for side, line in sides.items()
        ],
        "extra": {"format_version": EXTRA_VERSION, **outcome},
    }


def _describe(call: Call, index: int) -> Json:
    ids = {
        "prompt_token_ids": call.prompt_ids,
        "completion_token_ids": call.sampled_ids,
        "logprobs": call.logprobs,
    }
    return {
        "llm_call_count": 1,
        "metrics": {
            "prompt_tokens": len(call.prompt_ids),
            "completion_tokens": len(call.sampled_ids),
            **({} if call.relayed else ids),
        },
        "extra": {
            "call": index,
            "follows": call.follows,
            "fork": call.fork,
            "stop_reason": call.stop_reason,
            "policy_versions": msgspec.to_builtins(call.versions),
        },
    }


def _results(step: Json) -> list[Json]:
    results: list[Json] = step.setdefault("observation", {"results": []})["results"]
    return results


def _define(tools: Sequence[Tool]) -> list[Json]:
    return [{"type": "function", "function": msgspec.structs.asdict(tool)} for tool in tools]


def export_trajectories(run: RunFolder, out: Place) -> int:
    """Writes a folder for each finished shard and a file for each episode, and counts those."""
    model, elsewhere = run.settings().get("model"), run.episodes_elsewhere()
    if not is_vacant(out):
        raise InputError(f"{out}: not an empty folder; give --out a new one")
    count = 0
    with files_into(out) as folder:
        for shard in filter(_is_finished, map(run.shard, run.begun_shard_names())):
            (folder / shard.stem).mkdir()
            for index, episode in enumerate(read_shard(shard).episodes):
                name = f"{shard.stem}/{index:05}"
                task = re.sub(r"[^A-Za-z0-9_-]+", "_", episode.task)[:80]
                data = msgspec.json.encode(to_trajectory(episode, name, model))
                (folder / f"{name}-{task}.json").write_bytes(data + b"\n")
                count += 1
        if not count:
            raise InputError(f"{run.path}: {elsewhere or 'holds no episodes yet'}")
    if elsewhere:
        log.warning("%s: %s; export that run for them", run.path, elsewhere)
    return count


def _is_finished(shard: Place) -> bool:
    """Warns of a shard that a live or killed run has not finished."""
    if is_complete(shard):
        return True
    log.warning("%s is left out: it was never finished", shard)
    return False
