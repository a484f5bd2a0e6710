"""A reference solution as the replies that make a CLI carry it out."""

import json
import posixpath
import re
import shlex
from collections.abc import Sequence
from typing import Any

from whiffletree.harness_space.actions import Action, File, Python, Shell, UseTool
from whiffletree.harness_space.clis.launcher import TOOLS_COMMAND
from whiffletree.harness_space.clis.preset import Demonstration, Preset
from whiffletree.harness_space.part import outline
from whiffletree.proxy.chat import ChatRequest, Message, ToolCall
from whiffletree.proxy.demonstrator import Script

_CHANGES_SHELL = re.compile(r"(^|[;&|\n])\s*(cd|pushd|export|set|source|exit)\b")
# Claude Code refuses a command that holds one of these.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


class CliScript(Script):
    """A CLI makes side calls when it likes, so they are answered by their role."""

    def __init__(self, preset: Preset, prompt: str, actions: Sequence[Action], answer: str) -> None:
        how, replies = preset.demonstration, []
        assert how is not None
        for number, action in enumerate(actions, 1):
            if isinstance(action, UseTool) and preset.mcp:
                call = ToolCall(how.mcp_prefix + action.name, action.arguments)
                replies.append(Message("assistant", tool_calls=(call,)))
                continue
            command = as_command(action)
            # Each action of a reference has a fresh shell, but a CLI may keep one.
            if (
                isinstance(action, Shell)
                and number < len(actions)
                and _CHANGES_SHELL.search(command)
            ):
                command = f"( {command}\n)"
            replies.append(_running(command, how))
        last = _running(how.finish, how, answer) if how.finish else Message("assistant", answer)
        super().__init__([*replies, last])
        self._prompt, self._actions = prompt, actions

    async def reply(self, request: ChatRequest, seed: int) -> Message:
        if request.role == "main":
            return await super().reply(request, seed)
        if request.role == "title":
            return Message("assistant", " ".join(self._prompt.split()[:6]))
        done = outline(self._actions[: self.given]) or "nothing"
        return Message("assistant", f"Task: {self._prompt}\nDone so far: {done}.")


def refusal(preset: Preset, messages: Sequence[Message]) -> str:
    """The first answer in which the CLI would not carry out a call, if there is one."""
    pattern = preset.demonstration and preset.demonstration.refused
    answers = (each.content for each in messages if each.role in ("tool", "user"))
    return next((each for each in answers if pattern and re.match(pattern, each)), "")


def as_command(action: Action) -> str:
    """A shell command with the action's effect. Only Python code needs Python."""
    match action:
        case Shell(command):
            return command
        case Python(code):
            return f"python3 -c {shlex.quote(code)}"
        case UseTool(name, arguments):
            return f"{TOOLS_COMMAND} {shlex.join([name, json.dumps(arguments)])}"
        case File():
            return _file_command(action)


def _file_command(action: File) -> str:
    name = "./" * action.path.startswith("-") + action.path
    path, folder = shlex.quote(name), posixpath.dirname(name)
    if action.action == "read":
        return f"cat {path}"
    if action.action == "write":
        write = f"printf %s {shlex.quote(action.text)} > {path}"
        if _CONTROL.search(action.text):
            text = _CONTROL.sub(lambda c: f"\\0{ord(c[0]):03o}", action.text.replace("\\", r"\\"))
            write = f"printf %b {shlex.quote(text)} > {path}"
        return f"mkdir -p {shlex.quote(folder)} && {write}" if folder else write
    old = re.sub(r"[][\\/.*^$]", r"\\\g<0>", action.old)
    new = re.sub(r"[\\/&]", r"\\\g<0>", action.text)
    program = f"s/{old}/{new}/".replace("\n", r"\n")
    program = _CONTROL.sub(lambda c: f"\\x{ord(c[0]):02x}", program)
    return f"sed {'-zi' if '\n' in old else '-i'} {shlex.quote(program)} {path}"


def _running(command: str, how: Demonstration, preface: str = "") -> Message:
    text = "\n".join(filter(None, [preface, _filled(how.text, command)]))
    calls = (ToolCall(how.tool, _filled(how.arguments, command)),) if how.tool else ()
    return Message("assistant", text, tool_calls=calls)


def _filled(value: Any, command: str) -> Any:
    match value:
        case str():
            return value.replace("$COMMAND", command)
        case list():
            return [_filled(each, command) for each in value]
        case dict():
            return {name: _filled(each, command) for name, each in value.items()}
    return value
