import asyncio

import pytest
from msgspec.structs import replace
from support import Speaker, tool_call

from whiffletree.proxy.chat import ChatRequest, Message, Refusal, Tool, ToolCall
from whiffletree.proxy.recorder import Recorder, SamplingConfig

TOOLS = (Tool("run"),)
ASK, RESULT = Message("user", "Say hello."), Message("tool", "ok")
FIRST = "<think>well</think> hello\n" + tool_call("run", b=1, a=[2])


def start(renderer, *lines, **limits):
    speaker = Speaker(renderer, *lines)
    recorder = Recorder(renderer, speaker, SamplingConfig(**limits), seed=0)

    def ask(*messages, tools=TOOLS, **fields):
        return asyncio.run(recorder.complete(ChatRequest(messages, tools, **fields))).message

    return ask, recorder, speaker


def extends(later, earlier):
    known = earlier.prompt_ids + earlier.sampled_ids
    return later.prompt_ids[: len(known)] == known


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"reasoning": ""},
        {"content": "\nhello "},
        {"tool_calls": (ToolCall("run", {"a": [2], "b": 1}, "another id"),)},
    ],
)
def test_an_echo_reuses_the_sampled_ids(renderer, change):
    ask, recorder, speaker = start(renderer, FIRST, "bye")
    ask(ASK, replace(ask(ASK), **change), RESULT)
    first, second = recorder.calls
    assert first.sampled_ids != renderer.tokenizer.encode(renderer.text(first.sampled_ids))
    assert extends(second, first)
    assert second.fork is None
    assert renderer.text(second.prompt_ids).endswith(
        "</tool_call><|im_end|>\n<|im_start|>tool\nok<|im_end|>\n<|im_start|>assistant\n"
    )
    assert [call.prompt_ids for call in recorder.calls] == [r.prompt_ids for r in speaker.requests]
    assert [call.sampled_ids for call in recorder.calls] == speaker.given


@pytest.mark.parametrize(
    "change",
    [
        {"content": "goodbye"},
        {"reasoning": "other thoughts"},
        {"tool_calls": (ToolCall("run", {"a": [3], "b": 1}),)},
        {"tool_calls": (ToolCall("walk", {"a": [2], "b": 1}),)},
    ],
)
def test_an_edited_echo_is_rendered_as_sent_and_forks(renderer, change):
    ask, recorder, _ = start(renderer, FIRST, "bye")
    sent = (ASK, replace(ask(ASK), **change), RESULT)
    last = ask(*sent)
    ask(*sent, last, ASK)
    assert recorder.calls[1].prompt_ids == renderer.prompt(sent, TOOLS)
    assert [call.fork for call in recorder.calls] == [None, "reply_edited", None]
    assert extends(recorder.calls[2], recorder.calls[1])


def test_every_fork_has_a_cause_and_keeps_the_ids_before_it(renderer):
    ask, recorder, _ = start(renderer, FIRST, "two", "three")
    history = (ASK, ask(ASK), RESULT)
    ask(*history)
    ask(*history)
    ask(*history, Message("user", "That was wrong."))
    ask(*history, tools=())
    ask(Message("user", "A summary."), *history[1:])
    assert [call.fork for call in recorder.calls[2:]] == [
        "repeated_request",
        "reply_dropped",
        "tools_changed",
        "history_rewritten",
    ]
    assert extends(recorder.calls[3], recorder.calls[0])


def test_a_cut_reply_is_closed_by_a_token_that_is_not_trained(renderer):
    ask, recorder, _ = start(renderer, "hello", max_reply_tokens=3)
    ask(ASK, ask(ASK), ASK)
    first, second = recorder.calls
    assert (first.stop_reason, renderer.text(first.sampled_ids)) == ("length", "hel")
    assert extends(second, first)
    assert second.prompt_ids[len(first.prompt_ids) + 3] == renderer.end_of_turn


def test_a_stop_string_ends_the_record_where_it_was_sampled(renderer):
    ask, recorder, _ = start(renderer, "one. two. three")
    assert ask(ASK, stop=("three", ". t")).content == "one"
    [call] = recorder.calls
    assert (renderer.text(call.sampled_ids), call.stop_reason) == ("one. t", "stop_string")
    assert len(call.logprobs) == call.versions[0].tokens == 6


def test_the_proxy_keeps_the_budgets_and_seeds_each_call_apart(renderer):
    room = len(renderer.prompt([ASK], TOOLS)) + 5
    ask, recorder, speaker = start(renderer, "hi", max_turns=2, max_context=room)
    with pytest.raises(Refusal, match="maximum context length") as refused:
        ask(ASK, ASK, ASK)
    assert refused.value.code == "context_length_exceeded"
    ask(ASK, max_tokens=999)
    ask(ASK, max_tokens=2)
    with pytest.raises(Refusal, match="2 turns"):
        ask(ASK)
    assert [request.max_tokens for request in speaker.requests] == [5, 2]
    assert len({request.seed for request in speaker.requests}) == 2
    assert (recorder.spent, recorder.failure) == ("max_turns", None)


def test_a_stop_string_cuts_the_answer_and_never_the_reasoning(renderer):
    ask, recorder, _ = start(renderer, "<think>one\nEND two</think>\n\nyes END no\nmore")
    assert ask(ASK, stop=("END", "\n", "<")) == Message("assistant", "yes", "one\nEND two")
    assert renderer.text(recorder.calls[0].sampled_ids).endswith("</think>\n\nyes END")


def test_without_parallel_calls_a_reply_ends_with_its_first_call(renderer):
    ask, recorder, _ = start(renderer, FIRST + "\n" + tool_call("run", c=3))
    reply = ask(ASK, parallel_calls=False)
    assert [call.arguments for call in reply.tool_calls] == [{"b": 1, "a": [2]}]
    assert len(ask(ASK, reply, RESULT).tool_calls) == 2
    first, second = recorder.calls
    assert renderer.text(first.sampled_ids) == FIRST
    assert renderer.text(second.prompt_ids).count(FIRST + "<|im_end|>") == 1
