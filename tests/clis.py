"""A scripted model that can drive each real CLI, and a task for it."""

import dataclasses

from support import tool_call

from whiffletree.proxy.recorder import SamplingConfig
from whiffletree.proxy.sampler import Sample, Span
from whiffletree.rollout.execution.runner import Job, RolloutConfig, Runner
from whiffletree.rollout.task import Task, Verdict

SHELL_TOOLS = {
    "claude-code": ("Bash", "command"),
    "codex": ("exec_command", "cmd"),
    "opencode": ("bash", "command"),
    "openclaw": ("exec", "command"),
    "mini-swe-agent": ("bash", "command"),
    "00000": ("execute_bash", "command"),
}


def shell(harness, command):
    name, argument = SHELL_TOOLS[harness]
    return tool_call(name, **{argument: command})


def goodbye(harness):
    submit = shell(harness, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    return "All done." + submit * (harness == "mini-swe-agent")


def solution(harness):
    return [
        "<think>Look first.</think>Reading." + shell(harness, "cat word.txt"),
        shell(harness, "tr a-z A-Z < word.txt > loud.txt"),
        goodbye(harness),
    ]


async def is_loud(sandbox, last_message):
    return Verdict(float(await sandbox.read("loud.txt") == b"QUINCE\n"), last_message)


PROMPT = '--Write "word.txt" in capitals to loud.txt; don\'t run $(touch oops) or `this`. Café.'
TASK = Task("shout", PROMPT, is_loud, {"word.txt": b"quince\n"})


@dataclasses.dataclass
class Actor:
    """Says its lines in order, but for prompts that hold a cue, which have lines of their own.

    It splits the first word into letters, as no tokenizer would, so that re-encoding shows.
    """

    renderer: object
    lines: list
    cues: dict = dataclasses.field(default_factory=dict)
    exchanges: list = dataclasses.field(default_factory=list)

    async def sample(self, request):
        prompt = self.renderer.text(request.prompt_ids)
        lines = next((each for cue, each in self.cues.items() if cue in prompt), self.lines)
        line = lines.pop(0) if len(lines) > 1 else lines[0]
        encode = self.renderer.tokenizer.encode
        pieces = *line[:12], line[12:]
        ids = [each for piece in pieces for each in encode(piece, add_special_tokens=False)]
        ids = [*ids, self.renderer.end_of_turn][: request.max_tokens]
        self.exchanges.append((request.prompt_ids, ids))
        return Sample(ids, [-0.5] * len(ids), (Span(0, len(ids)),))


def runner(renderer, prompts="small", sandbox="bubblewrap", **budgets):
    sampling = SamplingConfig(**{"max_context": 65536, "episode_seconds": 400} | budgets)
    return Runner(renderer, RolloutConfig(sandbox=sandbox, cli_prompts=prompts, sampling=sampling))


def play(harness, actor, task=TASK, **settings):
    return runner(actor.renderer, **settings).sample([Job(task, harness, 0)], actor)[0]
