import json
import random
import re

import pytest
from proxy_support import random_text, random_value
from support import tool_call

from whiffletree.proxy.chat import Message, Tool, ToolCall
from whiffletree.proxy.rendering.parser import has_broken_call, read_reply
from whiffletree.proxy.rendering.tool_formats import (
    FORMATS,
    GEMMA,
    HARMONY,
    JSON,
    LLAMA,
    MISTRAL,
    OLMO,
    PYTHON,
    XML,
)

ANY = [Tool("a")]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
TYPES |= {dict: "object", type(None): "null"}


def in_python(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


def python_call(name, **arguments):
    return in_python(f"{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})")


def xml_call(name, **arguments):
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    inner = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def olmo_call(name, **arguments):
    listed = ", ".join(f"{key}={json.dumps(value)}" for key, value in arguments.items())
    return f"<function_calls>{name}({listed})</function_calls>"


def in_gemma(value):
    match value:
        case str():
            return f'<|"|>{value}<|"|>'
        case list():
            return f"[{','.join(map(in_gemma, value))}]"
        case dict():
            keys = (key if re.fullmatch(r"[\w-]+", key) else in_gemma(key) for key in value)
            return "{" + ",".join(map("{}:{}".format, keys, map(in_gemma, value.values()))) + "}"
    return json.dumps(value)


def gemma_call(name, **arguments):
    return f"<|tool_call>call:{name}{in_gemma(arguments)}<tool_call|>"


def mistral_call(name, **arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}"


def mistral_list(name, **arguments):
    return f"[TOOL_CALLS] {json.dumps([{'name': name, 'arguments': arguments, 'id': 'a1'}])}"


def on_channel(header, text):
    return f"<|channel|>{header}<|message|>{text}<|end|><|start|>assistant"


def harmony_call(name, **arguments):
    return on_channel(f"commentary to=functions.{name} <|constrain|>json", json.dumps(arguments))


WRITERS = {
    "json": (JSON, tool_call),
    "python": (PYTHON, python_call),
    "xml": (XML, xml_call),
    "olmo": (OLMO, olmo_call),
    "gemma": (GEMMA, gemma_call),
    "mistral": (MISTRAL, mistral_call),
    "mistral_list": (MISTRAL, mistral_list),
    "harmony": (HARMONY, harmony_call),
}
each_format = pytest.mark.parametrize(("written", "write"), WRITERS.values(), ids=WRITERS)


def thinking(written, thought):
    """The start of a reply with this reasoning, and what ends it and says "So."."""
    if written is HARMONY:
        said = on_channel("commentary", "So.")
        return f"<|channel|>analysis<|message|>{thought}", f"<|end|><|start|>assistant{said}"
    if written is GEMMA:
        return f"<|channel>thought\n{thought}", "<channel|>So."
    if written is MISTRAL:
        return f"[THINK]{thought}", "[/THINK]So."
    return f"<think>{thought}", "</think>So."


def joined(written, calls):
    return ("" if written is HARMONY else "\n").join(calls)


@each_format
def test_any_calls_are_read_as_they_were_written(written, write):
    rng = random.Random(0)
    for _ in range(300):
        calls, tools = [], []
        for name in rng.sample(["a", "team.run", "mcp__x-y"], rng.randrange(4)):
            arguments = {key: random_value(rng) for key in rng.sample(["x", "from", "-i", "é"], 2)}
            schemas = {key: {"type": TYPES[type(value)]} for key, value in arguments.items()}
            calls.append(ToolCall(name, arguments))
            tools.append(Tool(name, "", {"properties": schemas}))
        text = "".join(thinking(written, "hm"))
        text += joined(written, (write(c.name, **c.arguments) for c in calls))
        assert read_reply(text, tools, written) == Message("assistant", "So.", "hm", tuple(calls))


@each_format
def test_a_call_may_quote_the_markers_of_a_call(written, write):
    quoted = write("inner") + "</parameter> and on"
    reply = read_reply(write("write", text=quoted) + write("b"), ANY, written)
    assert reply.tool_calls == (ToolCall("write", {"text": quoted}), ToolCall("b", {}))


@each_format
def test_a_call_is_text_inside_reasoning_or_with_no_tools_on_offer(written, write):
    assert read_reply(write("a"), [], written) == Message("assistant", write("a"))
    call = write("a").partition("<|end|>")[0]
    assert read_reply(thinking(written, call)[0], ANY, written) == Message("assistant", "", call)


@pytest.mark.parametrize(("written", "write"), [*WRITERS.values()][:5], ids=[*WRITERS][:5])
def test_any_text_parses_and_keeps_its_words_and_calls(written, write):
    rng, whole = random.Random(0), write("a", x="1+1")
    pieces = [written.start, whole[whole.rindex("<") :], "word", "{", '"', "\n", whole]
    for _ in range(1000):
        chosen = rng.choices(pieces, k=rng.randrange(8))
        reply = read_reply("".join(chosen), ANY, written)
        assert reply.content.count("word") == chosen.count("word")
        assert reply.tool_calls == (ToolCall("a", {"x": "1+1"}),) * chosen.count(whole)


@pytest.mark.parametrize(("written", "write"), [*WRITERS.values()][5:], ids=[*WRITERS][5:])
def test_where_nothing_closes_a_call_any_text_keeps_its_words_and_makes_up_no_call(written, write):
    rng, whole = random.Random(0), write("a", x="1+1")
    pieces = [written.start, whole[:-3], whole[-9:], " word ", "{", '"', "\n", whole]
    for _ in range(1000):
        chosen = rng.choices(pieces, k=rng.randrange(8))
        reply = read_reply("".join(chosen), ANY, written)
        assert reply.content.count("word") == chosen.count(" word ")
        assert all(call == ToolCall("a", {"x": "1+1"}) for call in reply.tool_calls)
        assert len(reply.tool_calls) <= "".join(chosen).count("1+1")


@each_format
def test_a_damaged_call_is_read_as_json_values_or_kept_whole(written, write):
    rng = random.Random(0)
    for _ in range(2000):
        letters = list(write("a", x=random_value(rng), y=random_value(rng)))
        for _ in range(rng.randrange(1, 3)):
            letters[rng.randrange(len(letters))] = rng.choice(["", *"\0'\"\\[]{}(),=<>\nuxN9"])
        reply = read_reply("".join(letters), ANY, written)
        json.dumps([call.arguments for call in reply.tool_calls], allow_nan=False).encode()
        assert reply.tool_calls or reply.content == "".join(letters).strip()


@pytest.mark.parametrize("written", FORMATS, ids=lambda each: each.start)
def test_a_long_reply_that_repeats_itself_is_still_read(written):
    """In quadratic time any one of these would take many minutes."""
    openings = [
        ('<tool_call>{"name": "a", "arguments": {"x": ', "}}</tool_call>"),
        ("<|tool_call_start|>[a(x=", ")]<|tool_call_end|>"),
        ("<tool_call><function=a><parameter=x>", "</function></tool_call>"),
        ('\n{"name": "a", "parameters": {"x": ', "}}."),
        ("<function_calls>a(x=", ")</function_calls>"),
        ('[TOOL_CALLS]a[ARGS]{"x": ', "}"),
        ("<|tool_call>call:a{x:", "}<tool_call|>"),
        ('<|channel|>commentary to=functions.a<|message|>{"x": ', "}"),
    ]
    before, after = openings[FORMATS.index(written)]
    for piece in before, written.start, "[", " ", ", ", "1+", "\\'''x' ", '\\"', "</parameter> x":
        text = before + piece * (100_000 // len(piece)) + after
        assert (reply := read_reply(text, ANY, written)) == Message("assistant", text.strip())
        assert has_broken_call(reply)


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (JSON, '<tool_call>{"name": "a", "arguments": {"x": 1+1}}</tool_call>'),
        (JSON, '<tool_call>{"name": "a", "arguments": {}}'),
        (JSON, '<tool_call>{"name": "a", "arguments": [1]}</tool_call>'),
        (JSON, '<tool_call>{"name": "a", "parameters": {"x": 1}}</tool_call>'),
        (JSON, '<tool_call>{"name": "a", "x": 1}</tool_call>'),
        (JSON, '<tool_call>{"name": "a", "arguments": {"x": 1}, "y": 2}</tool_call>'),
        (JSON, '<tool_call>{"name": "a", "arguments": {}, "name": "b"}</tool_call>'),
        (JSON, '<tool_call>{"name": "a", "arguments": {"x": 1, "x": 2}}</tool_call>'),
        (LLAMA, '{"name": "a", "parameters": {"x": 1}'),
        (LLAMA, '{"name": "a", "parameters": {"x": 1}, "arguments": {}}'),
        (LLAMA, '{"name": "a", "parameters": "{}"}'),
        (LLAMA, '{"name": "a", "parameters": {"x": NaN}}'),
        (LLAMA, '<|python_tag|>print("hello")'),
        (LLAMA, "<|python_tag|>"),
        (PYTHON, in_python("a(x=1, x=2)")),
        (OLMO, "<function_calls>a(x=1) b()</function_calls>"),
        (OLMO, "<function_calls></function_calls>"),
        (MISTRAL, "[TOOL_CALLS]a[ARGS][1]"),
        (MISTRAL, "[TOOL_CALLS][]"),
        (MISTRAL, '[TOOL_CALLS][{"name": "a", "arguments": {}}, {"name": "b", "x": 1}]'),
        (MISTRAL, mistral_call("a") + " or not"),
        (GEMMA, "<|tool_call>call:a{x:word}<tool_call|>"),
        (GEMMA, "<|tool_call>call:a{x:1,x:2}<tool_call|>"),
        (GEMMA, '<|tool_call>call:a{x:"<|"|>,y:<|"|>"}<tool_call|>'),
        (GEMMA, gemma_call("a", x=gemma_call("b", y=gemma_call("c")))),
        (HARMONY, "<|channel|>commentary <|constrain|>json<|message|>{}"),
        (HARMONY, "<|channel|>analysis to=python code<|message|>print(1)"),
        (HARMONY, "<|channel|>commentary to=browser.open<|message|>{}"),
        (HARMONY, "to=functions.a<|channel|>commentary to=functions.b<|message|>{}"),
        (HARMONY, on_channel("commentary to=functions.a", "[1]") + harmony_call("b")),
        (XML, xml_call("a", x="1", y="2").replace("</parameter>", "", 1)),
        (XML, xml_call("a", x="1", y="2").replace("=y", "=x")),
        (XML, xml_call("a", x=xml_call("b", y="2") + xml_call("c"))),
        (JSON, tool_call("a", x="\ud800")),
        (JSON, tool_call("a", x=json.loads("[" * 99 + "]" * 99))),
        *(
            (PYTHON, in_python(calls))
            for calls in [
                *("", "a", "a(1)", "a(x=1) b()", "a(x=1+1)", "a(x=b())", "a(x=f'{1}')", "a(**k)"),
                *("a(x=b'1')", "a(x=1e999)", "a(x={1})", "a(x='\\ud800')", "a(x=1), 2", "a(x=)"),
                f"a(x={'9' * 5000})",
                f"a(x={'[' * 99}{']' * 99})",
            ]
        ),
        (XML, "<tool_call><function=a><parameter=x>1</function></tool_call>"),
        (XML, "<tool_call><function=a>stray</function></tool_call>"),
    ],
    ids=lambda value: value[-40:] if isinstance(value, str) else "",
)
def test_a_call_that_does_not_parse_stays_text(written, text):
    reply = read_reply(text, ANY, written)
    assert reply == Message("assistant", text)
    assert has_broken_call(reply)


def test_python_calls_may_be_spelt_as_models_and_templates_spell_them():
    text = in_python("a(x='one\ntwo \\d', y={\"k\": [true, None,],}, z='''it's''',), b( ) ")
    arguments = {"x": "one\ntwo \\d", "y": {"k": [True, None]}, "z": "it's"}
    assert read_reply(text, ANY, PYTHON).tool_calls == (ToolCall("a", arguments), ToolCall("b", {}))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "array"}, "1+1", "1+1"),
        ({"type": "array"}, "[1, 2]", [1, 2]),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "2", 2),
        ({"type": "boolean"}, "True", True),
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "null"}, {"type": "integer"}]}, "3", 3),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/point"}, '{"x": 1}', {"x": 1}),
        ({"$ref": "#/$defs/count"}, "2", 2),
        ({"anyOf": [{"$ref": "#/$defs/loop"}]}, "2", 2),
        ({"$ref": "#/$defs/loop"}, "[2]", "[2]"),
        ({"$ref": "#/$defs/a~1word"}, "[2]", "[2]"),
        ({"const": 2}, "2", 2),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"items": {}}, "[]", []),
        (7, "12", "12"),
    ],
)
def test_an_xml_parameter_takes_its_type_from_the_schema(schema, text, value):
    loop = {"oneOf": [{"$ref": "#/$defs/loop"}, {"$ref": "#/$defs/count"}]}
    defined = {"count": {"type": "integer"}, "loop": loop, "a/word": {"type": "string"}}
    named = {"properties": {"x": schema}}
    for parameters in named, {"allOf": [named]}, {"additionalProperties": schema}:
        tools = [Tool("a", "", parameters | {"$defs": defined})]
        [call] = read_reply(xml_call("a", x=text), tools, XML).tool_calls
        assert (call.arguments["x"], type(call.arguments["x"])) == (value, type(value))


def test_olmos_calls_share_a_block_and_gemmas_may_have_spaces():
    both = ToolCall("a", {"x": [1, None], "y z": "\\n"}), ToolCall("b", {})
    text = '<|tool_call>call:a{x: [1, None], y z: <|"|>\\n<|"|>}<tool_call|>' + gemma_call("b")
    assert read_reply(text, ANY, GEMMA).tool_calls == both
    text = "<function_calls>a(x=[1, null])\nb()\n</function_calls>"
    assert read_reply(text, ANY, OLMO).tool_calls == (ToolCall("a", {"x": [1, None]}), both[1])


def test_harmonys_channels_keep_reasoning_from_the_answer_and_an_answer_calls_nothing():
    quoted = harmony_call("a").partition("<|end|>")[0]
    text = on_channel("analysis", "a") + on_channel("analysis", "b") + on_channel("final", quoted)
    assert read_reply(text, ANY, HARMONY) == Message("assistant", quoted, "a\nb")


def llama_call(name, **arguments):
    return json.dumps({"name": name, "parameters": arguments})


def test_llamas_calls_are_read_bare_or_tagged_and_other_json_is_an_answer():
    rng = random.Random(0)
    for _ in range(300):
        calls = tuple(ToolCall("a", {"x": random_value(rng)}) for _ in range(rng.randrange(1, 4)))
        said, opening = rng.choice([("", ""), ("So.", "\n"), ("So.", "<|python_tag|>")])
        listed = rng.choice(["; ", "\n"]).join(llama_call("a", **c.arguments) for c in calls)
        reply = read_reply(said + opening + listed, ANY, LLAMA)
        assert reply == Message("assistant", said, tool_calls=calls)
    for answer in '{"name": "Ada", "age": 3}', f"As in:\n```\n{llama_call('a')}\n```":
        assert (reply := read_reply(answer, ANY, LLAMA)) == Message("assistant", answer)
        assert not has_broken_call(reply)


@pytest.mark.parametrize(
    ("written", "write"), [*WRITERS.values(), (LLAMA, llama_call)], ids=[*WRITERS, "llama"]
)
def test_a_reply_cut_anywhere_gives_only_calls_that_were_written_and_noise_never_raises(
    written, write
):
    rng = random.Random(0)
    for _ in range(20):
        quoted = rng.choice(["", "\n"]) + write("remove") + random_text(rng)
        calls = [ToolCall("a", {"x": quoted, "y": random_text(rng)}) for _ in range(2)]
        text = joined(written, (write(call.name, **call.arguments) for call in calls))
        for end in range(len(text) + 1):
            read = list(read_reply(text[:end], ANY, written).tool_calls)
            assert read == calls[: len(read)]
        assert read == calls
        for _ in range(100):
            starts = rng.choices(range(len(text)), k=6)
            noise = "".join(text[at : at + rng.randrange(40)] for at in [0, *starts])
            reply = read_reply(noise, ANY, written)
            # A Harmony call that loses its recipient is a sound message, whose header is no text.
            said = noise.removeprefix("<|channel|>commentary<|message|>")
            assert reply.tool_calls or reply.content == said.strip()
