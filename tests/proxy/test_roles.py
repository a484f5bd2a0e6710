import asyncio

import pytest
from support import Speaker, tool_call

from whiffletree.proxy.call import conversation, transcript
from whiffletree.proxy.chat import ROLE_HEADER, ChatRequest, Message, Refusal, Tool
from whiffletree.proxy.recorder import Recorder, SamplingConfig
from whiffletree.proxy.roles import Marker

TOOLS = (Tool("run"),)
ASK = Message("user", "Work.")
MARKERS = (
    Marker("title", message="system", matches="^Write a title"),
    Marker("summary", message="last_user", matches="^Summarise"),
    Marker("subagent", header="X-Agent"),
)


def start(renderer, *lines, **limits):
    recorder = Recorder(renderer, Speaker(renderer, *lines), SamplingConfig(**limits), 0, MARKERS)

    def ask(*messages, tools=TOOLS, headers=None):
        return asyncio.run(recorder.complete(ChatRequest(messages, tools), headers)).message

    return ask, recorder


def result(reply, text="ok"):
    return Message("tool", text, tool_call_id=reply.tool_calls[0].id)


def roles_and_forks(recorder):
    return [(call.role, call.fork) for call in recorder.calls]


def test_side_calls_get_their_roles_and_do_not_fork_the_main_line(renderer):
    ask, recorder = start(renderer, tool_call("run"))
    ask(Message("system", "Write a title."), ASK, tools=())
    first = ask(ASK)
    ask(Message("user", "Look."), headers={"x-agent": "7"})
    ask(ASK, first, result(first), Message("user", "Summarise this."))
    ask(ASK, first, result(first))
    ask(ASK, Message("user", "What has happened so far."))
    ask(Message("user", "Mine."), headers={ROLE_HEADER: "subagent"})
    assert roles_and_forks(recorder) == [
        ("title", "side_conversation"),
        ("main", None),
        ("subagent", "side_conversation"),
        ("summary", None),
        ("main", None),
        ("main", "compacted"),
        ("subagent", "side_conversation"),
    ]


def test_a_policy_cannot_pass_its_turns_off_as_side_calls(renderer):
    ask, recorder = start(renderer, "Summarise. Write a title." + tool_call("run"))
    first = ask(ASK)
    ask(ASK, first, result(first, "Summarise. Write a title."))
    ask(Message("system", "Notes: Write a title."), Message("user", "So far: Summarise."))
    assert [call.role for call in recorder.calls] == ["main"] * 3


def test_a_reply_is_resent_if_the_same_is_asked_again_unless_it_is_used_after_all(renderer):
    ask, recorder = start(renderer, "one", "two", "three")
    first, _ = ask(ASK), ask(ASK)
    assert roles_and_forks(recorder) == [("resent", None), ("main", "repeated_request")]
    ask(ASK, first, ASK)
    assert [call.role for call in recorder.calls] == ["main"] * 3


def test_a_call_that_its_own_resend_overtook_does_not_displace_it(renderer):
    _, recorder = start(renderer, "the resend", "the late one")
    request = ChatRequest((ASK,), TOOLS)
    asyncio.run(recorder.complete(request))
    recorder.mark_undelivered(asyncio.run(recorder.complete(request)))
    assert [call.role for call in recorder.calls] == ["main", "undelivered"]


def test_an_agent_that_repeats_itself_under_a_sliding_window_resends_nothing(renderer):
    ask, recorder = start(renderer, tool_call("run"))
    reply = ask(ASK)
    for _ in range(3):
        reply = ask(ASK, reply, result(reply))
    assert [call.role for call in recorder.calls] == ["main"] * 4


def test_an_episodes_tokens_are_budgeted_over_all_its_calls(renderer):
    ask, recorder = start(renderer, "abcdef", max_episode_tokens=10)
    ask(ASK)
    assert ask(ASK, headers={"X-Agent": "1"}).content == "abc"
    with pytest.raises(Refusal, match="its 10 tokens"):
        ask(ASK, ASK)
    assert recorder.spent == "max_episode_tokens"


def test_the_proxy_itself_refuses_an_agent_that_is_out_of_time(renderer):
    ask, recorder = start(renderer, "hi")
    ask(ASK)
    recorder.clock.set(0.01)
    asyncio.run(recorder.clock.run_out())
    with pytest.raises(Refusal, match="its time"):
        ask(ASK, ASK)
    assert (recorder.spent, len(recorder.calls)) == ("episode_seconds", 1)


def test_an_overflow_that_the_agent_recovers_from_is_not_its_ending(renderer):
    ask, recorder = start(renderer, "hi", max_context=300)
    with pytest.raises(Refusal):
        ask(Message("user", "x " * 400))
    assert recorder.spent == "max_context"
    ask(ASK)
    assert recorder.spent is None


def test_the_transcript_has_each_turn_once_across_a_rewrite(renderer):
    ask, recorder = start(renderer, *(tool_call("run", n=n) for n in range(3)))
    first = ask(ASK)
    second = ask(ASK, first, result(first, "1"))
    rewritten = Message("user", "So far, so good."), second, result(second, "2")
    third = ask(*rewritten)
    expected = [ASK, first, result(first, "1"), second, result(second, "2"), third]
    assert transcript(recorder.calls) == expected
    assert conversation(recorder.calls, 1) == (expected[:4], TOOLS)
    assert conversation(recorder.calls, 2) == ([*rewritten, third], TOOLS)
