"""What went wrong in an attempt, sorted into findings that each cite their episodes."""

import collections
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from whiffletree.proxy.call import transcript
from whiffletree.proxy.chat import Message
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.rendering.parser import has_broken_call
from whiffletree.rollout.artifacts import Artifact
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.improve.unit_store import UnitStore
from whiffletree.rollout.verifiers.documents import to_text

_SHOWN_CHARACTERS, _SHOWN_MESSAGES = 1500, 40
_SYMPTOMS = {
    "failure": ("the episode could not be run", ("material",)),
    "verifier_error": ("broke the verifier", ()),
    "unknown_tool": ("called a tool that is not on offer", ("material", "tools")),
    "useless_tool": ("called a tool that never works", ("tools",)),
    "bad_arguments": ("gave a tool the wrong arguments", ("material", "tools")),
    "malformed_call": ("wrote a call that does not parse", ("material", "tools")),
    "refused": ("had a call refused by the workflow", ("workflow",)),
    "no_call": ("stopped without calling a tool", ("material", "prompt")),
    "max_reply_tokens": ("ran out of tokens within a reply", ("workflow", "material")),
    "max_context": ("ran out of context", ("context", "material", "observation")),
    "out_of_budget": ("ran out of turns or time, or crashed the harness", ("workflow",)),
    "no_change": ("used tools, but changed no file", ()),
    "wrong_result": ("finished, but the verifier found fault", ()),
}
_ANSWERS = {
    "useless_tool": r"\w+ is unavailable\.",
    "bad_arguments": r"Bad arguments: ",
    "refused": r"Not run\. First write ",
}


class Finding(msgspec.Struct, frozen=True):
    kind: str
    text: str
    cites: list[str]
    """Each is a shard's name, a colon, and the episode's place in it."""
    suspects: tuple[str, ...]
    """The components that are likeliest to blame, or the material."""


class Diagnosis(msgspec.Struct, frozen=True):
    run_dir: str
    reward_mean: float
    findings: list[Finding]
    """What went wrong in the episodes short of full reward, the commonest first."""
    episodes: dict[str, dict[str, Any]]
    """An account of each episode by its citation: the findings take turns, and passes come last."""


def diagnose(store: UnitStore) -> Diagnosis:
    """Diagnoses the latest attempt of the working harness."""
    incumbent = store.incumbent().digest
    attempts = [each for each in store.ledger.attempts if each.incumbent == incumbent]
    if not attempts:
        raise InputError(f"{store.unit.path}: its harness has made no attempt; run --step=attempt")
    run, shard = attempts[-1].run, attempts[-1].shard
    episodes = {f"{shard}:{at}": each for at, each in enumerate(store.episodes(run, shard))}
    cited = collections.defaultdict[str, list[str]](list)
    for cite, episode in episodes.items():
        for kind in set(_symptoms(episode)) if (episode.reward or 0) < 1 else ():
            cited[kind].append(cite)
    findings = [
        Finding(kind, f"{len(cited[kind])} of {len(episodes)}: {text}", cited[kind], suspects)
        for kind, (text, suspects) in _SYMPTOMS.items()
        if kind in cited
    ]
    findings.sort(key=lambda each: -len(each.cites))
    # A proposer may see only the first episodes, so every finding gets one among them.
    turn = {cite: at for each in reversed(findings) for at, cite in enumerate(each.cites)}
    order = sorted(episodes, key=lambda cite: turn.get(cite, len(episodes)))
    reward = statistics.fmean(e.reward for e in episodes.values() if e.reward is not None)
    accounts = {cite: _account(episodes[cite]) for cite in order}
    return Diagnosis(str(store.run(run).path), reward, findings, accounts)


def check_cites(store: UnitStore, cites: Sequence[str]) -> None:
    runs = {each.shard: each.run for each in store.ledger.attempts}
    for cite in cites:
        shard, _, at = cite.rpartition(":")
        if shard not in runs or at not in map(str, range(len(store.episodes(runs[shard], shard)))):
            raise InputError(f"--cites: {cite!r} is no episode of an attempt; see --step=diagnose")


def _symptoms(episode: Episode) -> Iterator[str]:
    if episode.failure:
        yield "failure"
        return
    messages = transcript(episode.calls)
    offered = {tool.name for call in episode.calls for tool in call.tools}
    replies = [each for each in messages if each.role == "assistant"]
    answers = "\n".join(each.content for each in messages if each.role == "tool")
    seen = {kind: bool(re.search(pattern, answers)) for kind, pattern in _ANSWERS.items()} | {
        "unknown_tool": any(call.name not in offered for r in replies for call in r.tool_calls),
        "verifier_error": episode.verifier_error,
        "malformed_call": any(map(has_broken_call, replies)),
        "max_reply_tokens": any(call.stop_reason == "length" for call in episode.calls),
    }
    kinds = [kind for kind, found in seen.items() if found]
    if episode.ending == "max_context":
        kinds.append("max_context")
    elif episode.ending not in ("finished", "max_reply_tokens"):
        kinds.append("out_of_budget")
    otherwise = "wrong_result" if episode.files else "no_change"
    yield from kinds or [otherwise if episode.tool_calls else "no_call"]


def _account(episode: Episode) -> dict[str, Any]:
    messages, half = list(map(_line, transcript(episode.calls))), _SHOWN_MESSAGES // 2
    if len(messages) > _SHOWN_MESSAGES:
        messages[half:-half] = [f"[{len(messages) - _SHOWN_MESSAGES} messages cut]"]
    return {
        "task": episode.task,
        "reward": episode.reward,
        "ending": episode.failure or episode.ending,
        "verifier": _cut(episode.detail),
        "tools": [tool.name for call in episode.calls[:1] for tool in call.tools],
        "transcript": messages,
        "files": {each.path: _content(each) for each in episode.files},
    }


def _line(message: Message) -> str:
    calls = [f"{c.name}({msgspec.json.encode(c.arguments).decode()})" for c in message.tool_calls]
    return _cut(" ".join(filter(None, [f"{message.role}:", message.content, *calls])))


def _content(file: Artifact) -> str:
    if file.kind != "file" or file.data is None:
        return f"[{file.kind}, {file.size} bytes]"
    return _cut(to_text(file.data))


def _cut(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]} [cut] {text[-half:]}" if len(text) > _SHOWN_CHARACTERS else text
