"""The ways in which models write tool calls. Each is read in linear time and never evaluated."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from whiffletree.proxy.chat import Tool, ToolCall
from whiffletree.proxy.limits import parse_json
from whiffletree.proxy.rendering.schemas import allows


class CallFormat(msgspec.Struct, frozen=True):
    start: str
    block: re.Pattern[str]
    """Matches from an opening to the end of the calls that it opens."""
    read: Callable[[re.Match[str], Sequence[Tool]], list[ToolCall]]
    """Parses the calls in a matched block, and raises ValueError if they are malformed."""
    broken: re.Pattern[str]
    """Matches a call's opening and its arguments, so that a call quoted in them is skipped."""
    reasoning: re.Pattern[str] = re.compile(r"(?s)\s*+<think>(.*?)(?:</think>\s*+|\Z)")
    """Matches from a reply's start to its answer. Its group is the reasoning."""
    reasoning_start: str = "<think>"
    """What opens the reasoning, which a prompt may do for the model."""
    end: str = ""
    """The token that ends a reply with calls, if it is not the one that ends an answer."""


def _once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    listed = list(pairs)
    if len(found := dict(listed)) < len(listed):
        raise ValueError("a name is given twice")
    return found


def _value(text: str) -> Any:
    parse_json(text)  # This refuses JSON that is too deep, or that no reply could carry.
    return json.loads(text, object_pairs_hook=_once_each)


def _read_json(block: re.Match[str], tools: Sequence[Tool]) -> list[ToolCall]:
    match _value(block[1]):
        case {"name": str(name), "arguments": dict(arguments), **rest} if not rest:
            return [ToolCall(name, arguments)]
        case {"name": str(name), **rest} if not rest:
            return [ToolCall(name, {})]
    raise ValueError("not a name with arguments")


_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
JSON = CallFormat(
    "<tool_call>",
    re.compile(rf'<tool_call>((?:[^"<]++|{_JSON_STRING})*+)</tool_call>'),
    _read_json,
    re.compile(rf'(?s)<tool_call>(?:\s*+\{{\s*+"\w++"\s*+:(?:[^"<]++|{_JSON_STRING}|".*+)*+)?'),
)
"""Qwen2.5, Qwen3 and our ChatML: `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`."""

_LLAMA_TAG = r"<\|python_tag\|>"
_LLAMA_SEPARATOR = re.compile(rf"(?:[\s;]++|{_LLAMA_TAG})*+")
LLAMA_ATTEMPT = re.compile(
    rf'(?m){_LLAMA_TAG}|^ *+\{{\s*+(?:"type":\s*+"function",\s*+)?"name":[^,\n]*+,\s*+"parameters"'
)
"""Tells a call that went wrong from an answer that happens to be JSON."""


def _read_llama(block: re.Match[str], tools: Sequence[Tool]) -> list[ToolCall]:
    text, calls, at = block[0], [], 0
    while (gap := _LLAMA_SEPARATOR.match(text, at)) and gap.end() < len(text):
        try:
            at = json.JSONDecoder().raw_decode(text, gap.end())[1]
        except RecursionError as error:
            raise ValueError("it nests too deep") from error
        match _value(text[gap.end() : at]):
            case {"name": str(name), "parameters": dict(arguments), **rest} | {
                "name": str(name),
                "arguments": dict(arguments),
                **rest,
            } if rest in ({}, {"type": "function"}):
                calls.append(ToolCall(name, arguments))
            case _:
                raise ValueError("not a name with parameters")
    if not calls:
        raise ValueError("no call follows the tag")
    return calls


# Nothing closes a call, so calls start a line or follow the tag, and run to the reply's end.
LLAMA = CallFormat(
    "<|python_tag|>",
    re.compile(r"(?s).++"),
    _read_llama,
    re.compile(rf'(?sm)(?:{_LLAMA_TAG}|^ *+\{{\s*+"(?:name|type|parameters|arguments)").*+'),
)
"""Llama 3.1 and later: `{"name": "f", "parameters": {"a": 1}}`, several with `;` between them."""

_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
_STRING = "|".join(
    rf"{q * 3}(?:[^{q}\\]++|\\.|{q}(?!{q * 2}))*+{q * 3}|{q}(?!{q * 2})(?:[^{q}\\]++|\\.)*+{q}"
    for q in "'\""
)
_CALLEE = re.compile(r"\s*+([\w.:-]++)\s*+\(")
_KEYWORD = re.compile(r"\s*+([\w.$-]++)\s*+=")  # tools have names such as `from` and `-i`
_CLOSING = re.compile(r"\s*+\)\s*+(?:,|\Z)")
_CLOSING_LINE = re.compile(r"\s*+\)[ \t\r]*+(?:[,\n]|\Z)")
_TOKEN = re.compile(rf"{_STRING}|\w++|,\s*+[\]}}]|.", re.DOTALL)


def _read_python(block: re.Match[str], tools: Sequence[Tool]) -> list[ToolCall]:
    listed = block[1].strip()
    if listed[:1] + listed[-1:] != "[]":
        raise ValueError("not a list of calls")
    return _python_calls(listed[1:-1].strip(), _CLOSING)


def _python_calls(text: str, closes: re.Pattern[str]) -> list[ToolCall]:
    calls, at = [], 0
    while callee := _CALLEE.match(text, at):
        arguments, at = [], callee.end()
        while keyword := _KEYWORD.match(text, at):
            value, at = _literal(text, keyword.end())
            arguments.append((keyword[1], value))
        if not (closing := closes.match(text, at)):
            raise ValueError("an argument has no name")
        calls.append(ToolCall(callee[1], _once_each(arguments)))
        at = closing.end()
    if not calls or at < len(text):
        raise ValueError("not a list of calls")
    return calls


def _literal(text: str, start: int) -> tuple[Any, int]:
    """Reads one argument, and gives its end. It is respelt as JSON, so no code is parsed."""
    spelt: list[str] = []
    depth = 0
    for found in _TOKEN.finditer(text, start):
        token = found[0]
        if depth == 0 and token in (",", ")"):
            return _value("".join(spelt)), found.start() + (token == ",")
        if token[0] in "'\"":
            token = json.dumps(_string(token))
        elif token[-1] in "[]{}":
            token = token[-1]  # without a trailing comma
            depth += 1 if token in "[{" else -1
        spelt.append(_JSON_WORDS.get(token, token))
    raise ValueError("the call is not closed")


def _string(quoted: str) -> object:
    # LFM2.5's own template leaves line breaks in strings as they are.
    escaped = re.sub(r"(?s)(\\.)|[\r\n]", lambda found: found[1] or repr(found[0])[1:-1], quoted)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes.
            return ast.literal_eval(escaped)
    except SyntaxError as error:
        raise ValueError(error.msg) from error


PYTHON = CallFormat(
    "<|tool_call_start|>",
    re.compile(rf"(?s)<\|tool_call_start\|>((?:[^'\"<]++|{_STRING})*+)<\|tool_call_end\|>"),
    _read_python,
    re.compile(
        rf"(?s)<\|tool_call_start\|>(?:[\s\[]*+[\w.:-]++\s*+\((?:[^'\"<]++|{_STRING}|['\"].*+)*+)?"
    ),
)
"""LFM2: `<|tool_call_start|>[f(a=1), g()]<|tool_call_end|>`."""

OLMO = CallFormat(
    "<function_calls>",
    re.compile(rf"(?s)<function_calls>((?:[^'\"<]++|{_STRING})*+)</function_calls>"),
    lambda block, tools: _python_calls(block[1].strip(), _CLOSING_LINE),
    re.compile(rf"(?s)<function_calls>(?:\s*+[\w.:-]++\s*+\((?:[^'\"<]++|{_STRING}|['\"].*+)*+)?"),
)
"""OLMo 3: `<function_calls>f(a=1)</function_calls>`, several on lines of their own."""

_NAME = r"[^<>\n]++"
# A value that holds an opening tag lacks its closing one, or quotes a call: either is ambiguous.
_VALUE = r"(?:[^<]++|<(?!parameter=|/parameter>\s*+(?:<parameter=|</function>|\Z)))*+"
_PARAMETER = re.compile(rf"<parameter=({_NAME})>({_VALUE})</parameter>")


def _read_xml(block: re.Match[str], tools: Sequence[Tool]) -> list[ToolCall]:
    name = block[1]
    schema = next((tool.parameters for tool in tools if tool.name == name), {})
    arguments = _once_each(
        (key, _typed(text.removeprefix("\n").removesuffix("\n"), schema, key))
        for key, text in _PARAMETER.findall(block[2])
    )
    return [ToolCall(name, arguments)]


def _typed(text: str, schema: dict[str, Any], key: str) -> Any:
    """The text, unless it spells a value of a type that the schema asks for."""
    try:
        value = _value(_JSON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    return value if not isinstance(value, str) and allows(schema, key, value) else text


XML = CallFormat(
    "<tool_call>",
    re.compile(
        rf"<tool_call>\s*+<function=({_NAME})>((?:\s*+<parameter={_NAME}>{_VALUE}</parameter>)*+)"
        r"\s*+</function>\s*+</tool_call>"
    ),
    _read_xml,
    re.compile(rf"(?s)<tool_call>(?:\s*+<function={_NAME}>\s*+<parameter=.*+)?"),
)
"""Qwen3-Coder: `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`."""


def _named(name: str, arguments: str) -> list[ToolCall]:
    if not isinstance(value := _value(arguments), dict):
        raise ValueError("the arguments are not an object")
    return [ToolCall(name, value)]


def _read_mistral(block: re.Match[str], tools: Sequence[Tool]) -> list[ToolCall]:
    if block[1]:
        return _named(block[1], block[2])
    if not (isinstance(listed := _value(block[2]), list) and listed):
        raise ValueError("not a list of calls")
    calls = []
    for each in listed:
        match each:
            case {"name": str(name), "arguments": dict(arguments), **rest} if set(rest) <= {"id"}:
                calls.append(ToolCall(name, arguments))
            case _:
                raise ValueError("not a name with arguments")
    return calls


# Nothing closes a call, so it runs to the next one or to the reply's end.
MISTRAL = CallFormat(
    "[TOOL_CALLS]",
    re.compile(
        r"\[TOOL_CALLS\](?:\s*+([\w.:-]++)(?:\[CALL_ID\]\w++)?\[ARGS\])?"
        rf'((?:[^"\[]++|{_JSON_STRING}|\[(?!TOOL_CALLS\]))*+)(?!")'
    ),
    _read_mistral,
    re.compile(r"(?s)\[TOOL_CALLS\].*+"),
    reasoning=re.compile(r"(?s)\s*+(?:\[THINK\]|<think>)(.*?)(?:(?:\[/THINK\]|</think>)\s*+|\Z)"),
)
"""Mistral: `[TOOL_CALLS]f[ARGS]{"a": 1}`, or `[TOOL_CALLS][{"name": "f", "arguments": {}}]`."""

_GEMMA_STRING = r'<\|"\|>(?:[^<]++|<(?!\|"\|>))*+<\|"\|>'  # It has no escapes.
_GEMMA_TOKEN = re.compile(rf"({_GEMMA_STRING})|(?<=[{{,])([^:,<{{}}\[\]]++)(?=:)|\w++")


def _read_gemma(block: re.Match[str], tools: Sequence[Tool]) -> list[ToolCall]:
    def as_json(token: re.Match[str]) -> str:
        if token[1]:
            return json.dumps(token[1][5:-5])
        if token[2] and token[2].strip():
            return json.dumps(token[2].strip())
        return _JSON_WORDS.get(token[0], token[0])

    return _named(block[1], _GEMMA_TOKEN.sub(as_json, block[2]))


GEMMA = CallFormat(
    "<|tool_call>",
    re.compile(rf'<\|tool_call>call:([\w.:-]++)((?:[^"<]++|{_GEMMA_STRING})*+)<tool_call\|>'),
    _read_gemma,
    # One stray quote turns all later strings inside out, so nothing after a broken call is read.
    re.compile(r"(?s)<\|tool_call>(?:call:.*+)?"),
    reasoning=re.compile(r"(?s)\s*+<\|channel>(?:thought\b)?(.*?)(?:<channel\|>\s*+|\Z)"),
    reasoning_start="<|channel>thought\n",
    end="<|tool_response>",
)
"""Gemma 4: `<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`."""

_RECIPIENT = r"\s*+to=functions\.([^\s<]++)\s*+"
_CHANNEL = r"<\|channel\|>\w++"
_CALL_HEADER = (
    rf"(?:{_RECIPIENT}{_CHANNEL}|{_CHANNEL}{_RECIPIENT})"
    r"\s*+(?:<\|constrain\|>)?\s*+\w*+<\|message\|>"
)
HARMONY_END = r"(?:<\|end\|>(?:<\|start\|>(?:assistant)?)?|\Z)"
HARMONY = CallFormat(
    "<|message|>",
    re.compile(rf'{_CALL_HEADER}((?:[^"<]++|{_JSON_STRING})*+){HARMONY_END}'),
    lambda block, tools: _named(block[1] or block[2], block[3]),
    re.compile(_CALL_HEADER),
    reasoning=re.compile(
        rf"(?s)(?:<\|channel\|>analysis<\|message\|>(.*?){HARMONY_END})?"
        r"(?:<\|channel\|>final<\|message\|>)?"
    ),
    end="<|call|>",
)
"""gpt-oss: `<|channel|>commentary to=functions.f<|message|>{"a": 1}`, or with the name first."""

FORMATS = (JSON, PYTHON, XML, LLAMA, OLMO, MISTRAL, GEMMA, HARMONY)
