import json
import random

import anthropic
import openai
import pydantic
import pytest
from proxy_support import HELLO, random_text, random_value

from whiffletree.proxy.chat import Message, Refusal, Reply, Tool, ToolCall
from whiffletree.proxy.dialects.anthropic_messages import AnthropicMessages
from whiffletree.proxy.dialects.openai_chat import OpenAIChat
from whiffletree.proxy.dialects.openai_responses import OpenAIResponses
from whiffletree.proxy.limits import MAX_VALUE_NESTING, parse_json

GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CODEX_TOOLS = [
    {"type": "function", "name": "run", "strict": False, "parameters": {"type": "object"}},
    {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR},
    {
        "type": "namespace",
        "name": "team",
        "description": "Other agents.",
        "tools": [{"type": "function", "name": "run"}, {"type": "custom", "name": "tell"}],
    },
]


def translated(dialect, **fields):
    history = "input" if dialect is OpenAIResponses else "messages"
    return dialect(json.dumps({history: HELLO} | fields).encode())


def events_of(stream):
    lines = stream.split(b"\n")
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def random_replies(count):
    rng = random.Random(0)
    deepest = parse_json("[" * (MAX_VALUE_NESTING - 1) + "]" * (MAX_VALUE_NESTING - 1))
    for _ in range(count):
        calls = tuple(
            ToolCall(
                rng.choice(["run", "patch", "team.run", "team.tell", "un.known"]),
                {
                    rng.choice(["input", "input", "é"]): rng.choice([random_value(rng), deepest])
                    for _ in range(rng.randrange(3))
                },
                f"call0n{index}",
            )
            for index in range(rng.randrange(4))
        )
        message = Message("assistant", random_text(rng).strip(), random_text(rng).strip(), calls)
        yield Reply(message, rng.random() < 0.2, 11, 7)


def test_any_reply_echoes_back_as_itself_in_every_dialect():
    for reply in random_replies(300):
        answer = translated(OpenAIChat).answer(reply)
        chat = translated(OpenAIChat, messages=[answer["choices"][0]["message"]])
        answer = translated(AnthropicMessages).answer(reply)
        messages = translated(AnthropicMessages, messages=[answer])
        answer = translated(OpenAIResponses, tools=CODEX_TOOLS).answer(reply)
        responses = translated(OpenAIResponses, input=answer["output"])
        for echo in chat, messages, responses:
            assert echo.request.messages == (reply.message,)


@pytest.mark.parametrize(
    ("dialect", "whole", "piece"),
    [
        (OpenAIChat, openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
        (AnthropicMessages, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
        (
            OpenAIResponses,
            openai.types.responses.Response,
            openai.types.responses.ResponseStreamEvent,
        ),
    ],
    ids=["chat", "messages", "responses"],
)
def test_answers_and_events_are_valid_by_the_sdks_own_types(dialect, whole, piece):
    pieces = pydantic.TypeAdapter(piece)
    for reply in random_replies(30):
        asked = translated(dialect, tools=CODEX_TOOLS if dialect is OpenAIResponses else [])
        whole.model_validate(asked.answer(reply))
        for event in events_of(asked.stream(reply)):
            pieces.validate_python(event)


def test_a_responses_stream_is_numbered_and_finishes_each_item_of_the_answer():
    for reply in random_replies(50):
        asked = translated(OpenAIResponses, tools=CODEX_TOOLS)
        events = events_of(asked.keep_alive() + asked.keep_alive() + asked.stream(reply))
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == asked.answer(reply)["output"] == events[-1]["response"]["output"]


def test_custom_and_namespaced_tools_are_offered_as_functions_and_called_in_their_own_shape():
    asked = translated(OpenAIResponses, tools=CODEX_TOOLS)
    run, patch, team_run, tell = asked.request.tools
    assert (run.name, team_run.name, tell.name) == ("run", "team.run", "team.tell")
    assert (team_run.description, patch.parameters["required"]) == ("Other agents.", ["input"])
    assert GRAMMAR["definition"] in patch.description
    calls = ToolCall("patch", {"input": "*** x"}, "a"), ToolCall("team.run", {"n": 1}, "b")
    custom, nested = asked.answer(Reply(Message("assistant", tool_calls=calls), False, 1, 1))[
        "output"
    ]
    assert (custom["type"], custom["name"], custom["input"]) == (
        "custom_tool_call",
        "patch",
        "*** x",
    )
    assert (nested["type"], nested["namespace"], nested["name"]) == ("function_call", "team", "run")


def test_a_request_in_codexs_manner_translates():
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    items = [
        said("developer", "Rules"),
        said("user", "Go"),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"type": "function_call", "call_id": "a", "name": "run", "arguments": "{broken"},
        {"type": "function_call_output", "call_id": "a", "output": "bad JSON"},
        said("developer", "Hurry"),
    ]
    options = {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": {}}
    asked = translated(OpenAIResponses, input=items, text={"verbosity": "low"}, **options)
    assert asked.request.messages == (
        Message("system", "Rules"),
        Message("user", "Go"),
        Message("assistant", tool_calls=(ToolCall("run", "{broken", "a"),)),
        Message("tool", "bad JSON", tool_call_id="a"),
        Message("system", "Hurry"),
    )


def test_a_request_in_claude_codes_manner_translates():
    def cached(text):
        return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}

    found = {"type": "tool_reference", "tool_name": "Grep"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [found]}
    asked = translated(
        AnthropicMessages,
        system=[cached("x-anthropic-billing-header: cch=1;"), cached("Rules")],
        messages=[
            {"role": "user", "content": [cached("Go")]},
            {"role": "system", "content": [cached("Linux")]},
            {"role": "assistant", "content": "Looking."},
            {"role": "user", "content": [result, cached("Hurry")]},
        ],
        tools=[
            {"name": "Bash", "input_schema": {}},
            {"name": "Placeholder", "input_schema": {}, "defer_loading": True},
            {"name": "Grep", "input_schema": {}, "defer_loading": True},
        ],
        max_tokens=32000,
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "u"},
    )
    assert asked.request.tools == (Tool("Bash"), Tool("Grep"))
    assert asked.request.messages == (
        Message("system", "Rules"),
        Message("user", "Go"),
        Message("system", "Linux"),
        Message("assistant", "Looking."),
        Message("tool", "The tool Grep is now available.", tool_call_id="a"),
        Message("user", "Hurry"),
    )


def showing(kind, role="user"):
    return [{"role": role, "content": [{"type": kind}]}, *HELLO]


REFUSED = {
    OpenAIChat: {
        "image_url": {"messages": showing("image_url")},
        "`n`": {"n": 2},
        "continue_final_message": {"continue_final_message": True},
        "add_generation_prompt": {"add_generation_prompt": False},
        "date_string": {"chat_template_kwargs": {"date_string": "today"}},
        "prefix": {"messages": [*HELLO, {"role": "assistant", "content": "{", "prefix": True}]},
        "logit_bias": {"logit_bias": {"7": -100}},
        "guided_choice": {"guided_choice": ["yes", "no"]},
        "min_tokens": {"min_tokens": 1},
        "stop_token_ids": {"stop_token_ids": [3]},
        "logprobs": {"logprobs": True},
        "tool_choice": {"tool_choice": "required"},
        "response_format": {"response_format": {"type": "json_object"}},
        "custom": {"tools": [{"type": "custom", "custom": {"name": "a"}}]},
    },
    AnthropicMessages: {
        "document": {"messages": showing("document")},
        "image": {"messages": showing("image")},
        "thread": {"thread": {"type": "continue", "previous_message_id": "msg_1"}},
        "compaction": {"compaction": {"type": "summarize"}},
        "context_management": {"context_management": {"edits": [{"type": "compact_20260112"}]}},
        "redacted_thinking": {"messages": showing("redacted_thinking", "assistant")},
        "prefill": {"messages": [*HELLO, {"role": "assistant", "content": "{"}], "max_tokens": 1},
        "tool_choice": {"tool_choice": {"type": "any"}},
        "output_config.format": {"output_config": {"format": {"type": "json_schema"}}},
        "web_search_20250305": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        "mcp_servers": {"mcp_servers": [{"name": "a"}]},
    },
    OpenAIResponses: {
        "input_file": {"input": showing("input_file")},
        "input_image": {"input": showing("input_image")},
        "include": {"include": ["message.output_text.logprobs"]},
        "item_reference": {"input": [{"id": "item_1"}]},
        "encrypted_content": {"input": [{"type": "reasoning", "encrypted_content": "x"}]},
        "previous_response_id": {"previous_response_id": "resp_1"},
        "conversation": {"conversation": "conv_1"},
        "background": {"background": True},
        "truncation": {"truncation": "auto"},
        "tool_choice": {"tool_choice": {"type": "function", "name": "run"}},
        "text.format": {"text": {"format": {"type": "json_schema"}}},
        "web_search": {"tools": [{"type": "web_search"}]},
        "same name": {"tools": [*CODEX_TOOLS, {"type": "function", "name": "team.run"}]},
    },
}


@pytest.mark.parametrize(
    ("dialect", "name"), [(dialect, name) for dialect in REFUSED for name in REFUSED[dialect]]
)
def test_what_cannot_be_honoured_is_refused_by_name(dialect, name):
    with pytest.raises(Refusal, match=name):
        translated(dialect, **REFUSED[dialect][name])


def test_a_field_that_asks_for_nothing_is_accepted():
    neutral = {"continue_final_message": False, "add_generation_prompt": True, "logit_bias": {}}
    neutral |= {"top_logprobs": 0, "modalities": ["text"], "stop_token_ids": [], "echo": None}
    assert translated(OpenAIChat, **neutral).request == translated(OpenAIChat).request


def test_each_dialect_can_ask_for_one_call_and_for_no_reasoning():
    serial = {"parallel_tool_calls": False}
    alone = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    for dialect, fields in [
        (OpenAIChat, serial | {"reasoning_effort": "none"}),
        (OpenAIChat, serial | {"chat_template_kwargs": {"enable_thinking": False}}),
        (OpenAIResponses, serial | {"reasoning": {"effort": "none"}}),
        (AnthropicMessages, alone | {"thinking": {"type": "disabled"}}),
    ]:
        usual, asked = translated(dialect).request, translated(dialect, **fields).request
        assert (usual.parallel_calls, usual.thinking) == (True, None)
        assert (asked.parallel_calls, asked.thinking) == (False, False)


def with_result(dialect, content, *later):
    if dialect is OpenAIResponses:
        result = {"type": "function_call_output", "call_id": "a", "output": content}
        return {"input": [*HELLO, result, *later]}
    result = {"role": "tool", "tool_call_id": "a", "content": content}
    if dialect is AnthropicMessages:
        block = {"type": "tool_result", "tool_use_id": "a", "content": content}
        result = {"role": "user", "content": [block]}
    return {"messages": [*HELLO, result, *later]}


@pytest.mark.parametrize(
    ("dialect", "text", "image"),
    [
        (OpenAIChat, "text", "image_url"),
        (OpenAIResponses, "input_text", "input_image"),
        (AnthropicMessages, "text", "image"),
    ],
)
def test_a_tools_image_leaves_a_mark_in_its_result_or_in_a_later_message(dialect, text, image):
    parts = [{"type": text, "text": "plot.png"}, {"type": image}]
    asked = translated(dialect, **with_result(dialect, parts, {"role": "user", "content": parts}))
    marked = "plot.png\n[an image was left out: the model reads only text]"
    assert [each.content for each in asked.request.messages[1:]] == [marked, marked]


@pytest.mark.parametrize("dialect", REFUSED)
def test_broken_text_leaves_a_mark_and_all_around_it_is_kept(dialect):
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(["\ud83d", "\ude00", "😀", "\\", "ud83d", "a", '"'], k=6))
        body = json.dumps(with_result(dialect, text + "BYTE")).encode().replace(b"BYTE", b"\xff")
        whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert dialect(body).request.messages[-1].content == whole + "\ufffd"
