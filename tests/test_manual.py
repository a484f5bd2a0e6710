"""The manual's examples run, its public names exist, and its walk-throughs' flags parse."""

import functools
import importlib
import inspect
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from support import Speaker, tool_call

from whiffletree.harness_space.selection import load_space, select_harnesses
from whiffletree.proxy.recorder import SamplingConfig
from whiffletree.rollout.execution.runner import Job, RolloutConfig, Runner
from whiffletree.rollout.tasks import load_tasks
from whiffletree.tools import flags

DOCS = Path(__file__).parents[1] / "docs"
EXAMPLES = DOCS / "examples"


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def verb(name):
    return importlib.import_module(f"whiffletree.tools.{name}")


def play(renderer, tasks, harness, *lines, **sampling):
    job = Job(load_tasks(f"{EXAMPLES / tasks}").train[0], harness, 0)
    runner = Runner(renderer, RolloutConfig(sampling=SamplingConfig(**sampling)))
    return runner.sample([job], Speaker(renderer, *lines))[0]


def test_each_example_is_under_30_lines_and_linked():
    pages = (DOCS / "tasks.md").read_text() + (DOCS / "harnesses.md").read_text()
    for path in filter(Path.is_file, EXAMPLES.iterdir()):
        assert len(path.read_text().splitlines()) < 30
        assert f"(examples/{path.name})" in pages


@pytest.mark.parametrize("spec", ["tasks.jsonl", "tasks.py:tasks", "reward.py:tasks"])
def test_the_example_tasks_pass_their_check(spec, capsys, monkeypatch):
    monkeypatch.setattr(verb("tasks"), "run_script", run_without_logging)
    verb("tasks").main([f"--tasks={EXAMPLES / spec}", "--limit=3", "--json"])
    reports = json.loads(capsys.readouterr().out)
    assert [(r["untouched"], r["reference"], r["error"]) for r in reports] == [(0, 1, None)] * 3


def run_without_logging(kind, work, argv, others=()):
    """The real one takes the log away from later tests."""
    work(flags.parse(kind, argv, others))


def test_the_example_harness_earns_the_example_rewards_partial_credit(renderer):
    [harness] = select_harnesses(f"{EXAMPLES}/harness.py:HARNESS")
    unclamped = "```bash\necho 'echo $1' > clamp.sh\n```"
    episode = play(renderer, "reward.py:tasks", harness, unclamped, "Done.")
    assert (episode.reward, episode.ending) == (0.5, "finished")
    assert episode.detail.startswith("failed on [-3, ")
    assert [(call.follows, call.fork) for call in episode.calls] == [(None, None), (0, None)]
    endless = play(renderer, "reward.py:tasks", harness, unclamped, max_turns=2)
    assert (endless.reward, endless.ending) == (0.5, "max_turns")


def test_the_example_space_changes_what_the_model_sees(renderer):
    [harness] = select_harnesses("003001", load_space(f"{EXAMPLES}/space.py:SPACE"))
    look = tool_call("execute_bash", command="head -c 5 app.log")
    first, second = play(renderer, "tasks.py:tasks", harness, look, "Many.").calls
    assert "as few words" in first.messages[0].content
    assert json.loads(second.messages[0].content) == {"output": "ERROR", "status": 0}


def public_names():
    """The page is the pin: each row gives a module, and names with their first arguments."""
    rows = re.findall(r"^\| `([\w.]+)` \|(.*?)\|", (DOCS / "python.md").read_text(), re.MULTILINE)
    return [
        (f"whiffletree.{module}", name, re.findall(r"\w+", arguments))
        for module, cell in rows
        for name, arguments in re.findall(r"`([\w.]+)(.*?)`", cell)
    ]


def test_the_public_names_keep_their_paths_and_signatures():
    assert len(public_names()) == 35
    for module, name, arguments in public_names():
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if not arguments:
            assert issubclass(found, Exception), name
            continue
        own = [p for p in inspect.signature(found).parameters.values() if p.name != "self"]
        assert [each.name for each in own[: len(arguments)]] == arguments, name
        assert all(each.default is not each.empty for each in own[len(arguments) :]), name


def test_the_manual_imports_only_public_names():
    public = {(module, name.partition(".")[0]) for module, name, _ in public_names()}
    for path in [*DOCS.glob("*.md"), *EXAMPLES.glob("*.py")]:
        for module, names in re.findall(r"from (whiffletree\S+) import (.+)", path.read_text()):
            assert {(module, name) for name in names.split(", ")} <= public, path.name


@pytest.mark.parametrize("page", ["one_gpu.md", "production.md"])
def test_a_walk_throughs_flags_parse(page, monkeypatch):
    text, parsed = (DOCS / page).read_text().replace("\\\n", ""), []

    def only_parse(kind, work, argv, others=()):
        parsed.append(flags.parse(kind, argv, others))

    commands = re.findall(r"whiffletree (\w+) (--.*)", text)
    commands += [("train", flag) for flag in re.findall(r"`(--\w+=.*?)`", text)]
    for name, arguments in commands:
        monkeypatch.setattr(verb(name), "run_script", only_parse)
        verb(name).main(shlex.split(arguments, comments=True))
    assert len(parsed) == len(commands) > 3
    assert set(re.findall(r"`--(\w+)`", text)) <= flags.flag_names(verb("train").TrainConfig)
