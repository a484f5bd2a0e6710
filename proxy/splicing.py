"""Splice or fork: finds the sampled ids behind the replies that a request echoes."""

import hashlib
from collections import defaultdict

import msgspec

from whiffletree.proxy.call import Call, ForkCause
from whiffletree.proxy.chat import ChatRequest, Message, Purpose
from whiffletree.proxy.rendering.renderer import Renderer

_canonical = msgspec.json.Encoder(order="sorted").encode


class _Turn(msgspec.Struct):
    index: int
    call: Call
    reasoning: tuple[str, ...]
    """The reasoning of each message that the call's ids cover, including the reply."""
    continued: bool = False


class Prompt(msgspec.Struct, frozen=True):
    ids: list[int]
    fork: ForkCause | None
    request: ChatRequest
    history: bytes
    """A fingerprint of the request's messages."""
    tools: bytes
    """A fingerprint of the request's tools."""
    base: _Turn | None

    @property
    def new_messages(self) -> tuple[Message, ...]:
        return self.request.messages[len(self.base.reasoning) if self.base else 0 :]

    @property
    def routed(self) -> int:
        """How many of the ids went through the model in the calls that this one follows."""
        call = self.base and self.base.call
        return len(call.prompt_ids) + len(call.sampled_ids) - 1 if call else 0


class Splicer:
    """The turns of one episode, indexed by the conversation that led to each reply."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._turns: defaultdict[tuple[bytes, bytes], list[_Turn]] = defaultdict(list)
        self._asked: defaultdict[bytes, set[bytes]] = defaultdict(set)
        self._latest: dict[Purpose, tuple[bytes, _Turn]] = {}
        self._summarised = False
        """Whether a summary awaits its use; some clients write it in the background."""

    def prompt(self, request: ChatRequest) -> Prompt:
        tools, histories = _tools_fingerprint(request), [b""]
        for message in request.messages:
            histories.append(_extend(histories[-1], message))
        base = self._longest_echo(request, tools, histories)
        known = len(base.reasoning) if base else 0
        if base:
            sampled, added = base.call.sampled_ids, request.messages[known - 1 :]
            ids = base.call.prompt_ids + self._renderer.spliced(sampled, added, request.thinking)
        else:
            ids = self._renderer.prompt(request.messages, request.tools, request.thinking)
        carries_on = base is not None and not base.continued
        opens = base is None and request.role == "main" and "main" not in self._latest
        fork = None if carries_on or opens else self._fork_cause(request, tools, histories, known)
        return Prompt(ids, fork, request, histories[-1], tools, base)

    def record(self, prompt: Prompt, index: int, call: Call) -> int | None:
        """Indexes the call. If it repeats one whose reply went unused, returns that one's index."""
        request, tools = prompt.request, prompt.tools
        if prompt.base and prompt.base.call.role == request.role:
            prompt.base.continued = True
        known = prompt.base.reasoning if prompt.base else ()
        turn = _Turn(index, call, (*known, *(each.reasoning.strip() for each in call.messages)))
        self._turns[tools, _extend(prompt.history, call.messages[-1])].append(turn)
        self._asked[prompt.history].add(tools)
        self._summarised = request.role == "summary" or (
            self._summarised and prompt.fork != "compacted"
        )
        asked, before = self._latest.get(request.role, (b"", turn))
        self._latest[request.role] = tools + prompt.history, turn
        if asked != tools + prompt.history or before.continued:
            return None
        # Under a sliding window, an agent that repeats itself makes the same request anew.
        issued = {each.id for each in before.call.messages[-1].tool_calls}
        acted = any(each.tool_call_id in issued for each in request.messages)
        return None if acted else before.index

    def _longest_echo(
        self, request: ChatRequest, tools: bytes, histories: list[bytes]
    ) -> _Turn | None:
        for history in reversed(histories):
            for turn in reversed(self._turns.get((tools, history), ())):
                # Many clients leave reasoning out of the history; that is not an edit.
                pairs = zip(request.messages, turn.reasoning, strict=False)
                if all(sent.reasoning.strip() in ("", ours) for sent, ours in pairs):
                    return turn
        return None

    def _fork_cause(
        self, request: ChatRequest, tools: bytes, histories: list[bytes], known: int
    ) -> ForkCause:
        if tools in self._asked.get(histories[-1], ()):
            return "repeated_request"
        if request.role != "main":
            return "side_conversation"
        if self._summarised and not known:
            return "compacted"
        for length in range(len(request.messages), known, -1):
            if offered := self._asked.get(histories[length]):
                if tools not in offered:
                    return "tools_changed"
                echoed = request.messages[length].role == "assistant"
                return "reply_edited" if echoed else "reply_dropped"
        return "history_rewritten"


def _tools_fingerprint(request: ChatRequest) -> bytes:
    return hashlib.sha256(_canonical(request.tools)).digest()


def _extend(history: bytes, message: Message) -> bytes:
    """Call ids, key order and the space around a reply are left out: clients change them."""
    content = message.content.strip() if message.role == "assistant" else message.content
    calls = [(call.name, call.arguments) for call in message.tool_calls]
    return hashlib.sha256(history + _canonical((message.role, content, calls))).digest()
