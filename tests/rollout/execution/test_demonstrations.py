import asyncio
import concurrent.futures
import gzip
import json
import random
import subprocess
from pathlib import Path

import pytest
from aiohttp import web
from endpoints import completion, endpoint, in_order
from msgspec.structs import replace
from openai.types.chat import ChatCompletion
from runs import smoke
from support import demonstrate

from whiffletree.harness_space.actions import File, Shell
from whiffletree.harness_space.clis.preset import read_preset
from whiffletree.harness_space.clis.script import CliScript, as_command
from whiffletree.harness_space.selection import select_harnesses
from whiffletree.harness_space.user_code import load_object
from whiffletree.proxy.chat import ChatRequest, ToolCall
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.model_demonstrator import KEY_VARIABLE, DemonstratorConfig
from whiffletree.proxy.recorder import SamplingConfig
from whiffletree.proxy.rendering.renderer import Renderer
from whiffletree.proxy.sampler import SCRIPTED
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.execution.demonstration_cache import DemonstrationCache
from whiffletree.rollout.execution.demonstrations import Demonstrations
from whiffletree.rollout.execution.runner import Job, RolloutConfig, Runner
from whiffletree.rollout.shards import read_shard
from whiffletree.rollout.task import Task, Verdict
from whiffletree.rollout.verifiers.files import ExpectedWorkspace, Folder

pytestmark = pytest.mark.usefixtures("demonstration_cache")
BASE, CODEX = select_harnesses("00000,codex")
TASK = Task("t", "Make a folder a.", ExpectedWorkspace({"a": Folder()}))
SOLVES, DONE = completion(None, ("execute_bash", {"command": "mkdir a"})), completion("Made.")


def runner(renderer, **budgets):
    return Runner(renderer, RolloutConfig(sampling=SamplingConfig(**budgets)))


def test_a_file_action_has_the_same_effect_as_a_command(tmp_path):
    rng, pieces = random.Random(0), [*"\\/.*^$[]&'\"%\n\t é(){}+?|`!-n1", "$COMMAND", "\r\n"]
    pieces += "\x1b", "\\c"
    for number in range(60):
        before, old, new, after = ("".join(rng.choices(pieces, k=5)) for _ in range(4))
        path, text = rng.choice(["-a", "b c/$d's", "e/f/g"]), before + old + after
        actions = File("write", path, text), File("edit", path, new, old), File("read", path)
        shell, commands = ("sh", "bash")[number % 2], "\n".join(map(as_command, actions))
        done = subprocess.run([shell, "-ec", commands], cwd=tmp_path, capture_output=True)
        assert done.stdout.decode() == text.replace(old, new, 1), commands
        assert not {"\r", "\x1b"} & {*commands}


def test_side_calls_take_none_of_the_references_replies():
    script = CliScript(CODEX.preset, "Tidy up.", [Shell("cd a && ls"), Shell("cd b")], "7")
    roles = "title", "main", "summary", "main", "main"
    said = [asyncio.run(script.reply(ChatRequest((), role=role), 0)) for role in roles]
    assert [each.tool_calls or each.content for each in said] == [
        "Tidy up.",
        (ToolCall("exec_command", {"cmd": "( cd a && ls\n)"}),),
        "Task: Tidy up.\nDone so far: run cd.",
        (ToolCall("exec_command", {"cmd": "cd b"}),),
        "7",
    ]


def test_a_preset_may_run_commands_from_text_or_a_list_and_must_place_the_command(tmp_path):
    def first_reply(lines):
        (path := tmp_path / "a.toml").write_text(f'id="a"\ncommand="a"\n[demonstration]\n{lines}')
        return CliScript(read_preset(str(path)), "", [Shell("ls $HOME")], "").replies[0]

    assert first_reply('text = "<run>$COMMAND</run>"').content == "<run>ls $HOME</run>"
    [call] = first_reply('tool = "sh"\narguments = {argv = ["-c", "$COMMAND"], n = 3}').tool_calls
    assert call == ToolCall("sh", {"argv": ["-c", "ls $HOME"], "n": 3})
    with pytest.raises(InputError, match=r"a.toml: give a `tool` with \$COMMAND"):
        first_reply('tool = "sh"\narguments.command = "ls"')


def test_max_turns_may_cut_only_the_closing_words_of_a_reference_that_passes(renderer):
    async def half(sandbox, last_message):
        return Verdict(0.5)

    whole = replace(TASK, reference=(Shell("mkdir a"),))
    longer = replace(TASK, reference=(Shell("mkdir a"), Shell("ls")))
    jobs = [Job(each, BASE, 0) for each in (whole, longer, replace(whole, verifier=half))]
    kept, *dropped = demonstrate(runner(renderer, max_turns=1), jobs)
    assert (kept.reward, kept.ending, len(kept.calls)) == (1, "max_turns", 1)
    assert [each.failure for each in dropped] == ["the reference ends in max_turns"] * 2


def by_model(renderer, *replies, tasks=(TASK,), **budgets):
    """Demonstrates the tasks one after another, as separate runs would."""

    async def play():
        async with endpoint(in_order(*replies)) as server:
            model = DemonstratorConfig(demonstrator_url=server.url, demonstrator_model="strong")
            makers = [Demonstrations(runner(renderer, **budgets), model) for _ in tasks]
            jobs = [[Job(task, BASE, seed)] for seed, task in enumerate(tasks)]
            made = [(await m.make(job))[0] for m, job in zip(makers, jobs, strict=True)]
            return made, server.asked

    return asyncio.run(play())


def test_a_models_replies_get_the_ids_of_the_same_reference_and_are_asked_for_once(
    renderer, monkeypatch, demonstration_cache
):
    monkeypatch.setenv(KEY_VARIABLE, "dummy-key-17")
    command = f"mkdir a; echo ${KEY_VARIABLE}"
    call = {"name": "execute_bash", "arguments": f'{{ "command":"{command}" }}'}
    message = {"role": "assistant", "reasoning_content": "Hmm."}
    message["tool_calls"] = [{"id": "call_9", "type": "function", "function": call}]
    choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
    first = ChatCompletion(id="1", choices=[choice], created=0, model="m", object="chat.completion")
    tasks = TASK, replace(TASK, id="twin"), replace(TASK, reference=(Shell(command),))
    (made, cached, scripted), asked = by_model(
        renderer, first.model_dump(), completion("Done."), tasks=tasks
    )
    assert (made.reward, made.trainable, made.calls) == (1, True, scripted.calls)
    assert {span.version for call in made.calls for span in call.versions} == {SCRIPTED}
    assert cached == replace(made, task="twin")
    assert [each.headers["Authorization"] for each in asked] == ["Bearer dummy-key-17"] * 2
    assert asked[0].body.keys() == {"model", "messages", "tools", "seed"}
    [stored] = demonstration_cache.iterdir()
    assert b"dummy-key" not in gzip.decompress(stored.read_bytes())


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([DONE], "scores 0, short of --sft_min_reward"),
        ([SOLVES], "ends in max_turns"),
        ([completion(None, ("rm", {})), SOLVES, DONE], "fits none of the tools"),
        ([completion(None, ("execute_bash", "{")), SOLVES, DONE], "fits none of the tools"),
        ([SOLVES, completion("Made", finish="length")], "reply was cut"),
        ([SOLVES, completion("Ma", finish="content_filter")], "cut by its content filter"),
        ([SOLVES, completion("7 " * 200)], "overruns --max_reply_tokens"),
        (
            [lambda: web.Response(status=401, text="not dummy-key")],
            f"not [key]; see {KEY_VARIABLE}",
        ),
    ],
)
def test_a_models_bad_attempt_is_neither_imitated_nor_cached(
    renderer, replies, cause, demonstration_cache, monkeypatch
):
    monkeypatch.setenv(KEY_VARIABLE, "dummy-key")
    [episode], _ = by_model(renderer, *replies, max_turns=3, max_reply_tokens=64)
    assert cause in episode.failure
    assert not demonstration_cache.exists()


def test_the_key_follows_all_that_shapes_a_demonstration_and_nothing_else(renderer, tiny_folder):
    job = Job(replace(TASK, reference=(Shell("mkdir a"),)), CODEX, 0)

    def key(job=job, model=None, renderer=renderer, passing=1.0, **settings):
        cache = DemonstrationCache(Runner(renderer, RolloutConfig(**settings)), passing)
        return cache.key(job, model)

    def with_task(**fields):
        return key(replace(job, task=replace(job.task, **fields)))

    def with_preset(**fields):
        return key(replace(job, harness=type(CODEX)(replace(CODEX.preset, **fields), "codex")))

    assert key() == key(replace(job, seed=1), concurrency=3) == with_task(id="u", source="s")
    worded, larger = Renderer.load(tiny_folder), Renderer.load(tiny_folder)
    worded.tokenizer.chat_template += " "
    larger.tokenizer.add_tokens(["mkdir a"])
    model = DemonstratorConfig(demonstrator_url="http://localhost/v1", demonstrator_model="a")
    keys = [
        *(key(), key(renderer=worded), key(renderer=larger), key(passing=0.5)),
        *(
            key(cli_prompts="full"),
            key(sandbox="docker"),
            key(sampling=SamplingConfig(max_turns=1)),
        ),
        *(key(model=model), key(model=replace(model, demonstrator_model="b"))),
        *(with_task(prompt="Hi."), with_task(files={"b": b""}), with_task(reference=())),
        *(with_task(verifier=ExpectedWorkspace({})), with_task(state={"a": 1})),
        *(with_preset(version="9"), with_preset(command="a")),
        *(key(replace(job, harness=each), model) for each in select_harnesses("00000,00001")),
    ]
    assert None not in keys and len(set(keys)) == len(keys)


CELL = """
import re
import statistics
WANTED, PATTERN = {"answer": 7}, re.compile("a+")
class Marker:
    def mark(self, text):
        return statistics.mean([text == str(WANTED["answer"]), bool(PATTERN.match(text))])
async def verify(sandbox, last_message):
    return Marker().mark(last_message.strip())
"""


def test_the_key_follows_a_verifiers_code_and_what_it_names(renderer, tmp_path):
    cache = DemonstrationCache(runner(renderer), 1.0)

    def key(verifier):
        return cache.key(Job(replace(TASK, verifier=verifier), CODEX, 0), None)

    def in_notebook(source):
        exec(source, names := {"__name__": "cell"})
        return key(names["verify"])

    edits = ("", ""), ("7", "8"), ("a+", "b+"), ("==", "!="), ("strip", "lower"), ("mean", "mode")
    keys = [in_notebook(CELL.replace(*edit)) for edit in edits]
    for edit in edits[:2]:
        (path := tmp_path / f"tasks{edit[0]}.py").write_text(CELL.replace(*edit))
        keys.append(key(load_object(f"{path}:verify")))
    assert None not in keys and len(set(keys)) == len(keys)
    assert in_notebook(CELL) == keys[0]


def test_the_cache_survives_rival_writers_damage_and_a_folder_that_it_cannot_write(
    renderer, demonstration_cache, caplog
):
    cache, job = DemonstrationCache(runner(renderer), 1.0), Job(TASK, BASE, 0)
    episode = Episode("t", "00000", (), 1.0, detail=random.Random(0).randbytes(999).hex())

    def write_and_read(_):
        cache.write("a", episode)
        return cache.read("a", job)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write_and_read, range(64))) == [episode] * 64
    [path] = demonstration_cache.iterdir()
    whole = path.read_bytes()
    for at in range(0, len(whole), 7):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            assert cache.read("a", job) in (None, episode)
    path.with_name("b.gz").write_bytes(whole)
    assert cache.read("b", job) is None
    path.with_name("c.gz").mkdir()
    cache.write("c", episode)
    assert "cannot be cached" in caplog.text and len([*demonstration_cache.iterdir()]) == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--demonstrator_model=a"], "go together"),
        (["--demonstrator_model=a", "--demonstrator_url=localhost"], "_url: expected an address"),
        (["--demonstrator_model=a", "--demonstrator_url=http://a:b@localhost"], KEY_VARIABLE),
        (
            [
                "--demonstrator_model=a",
                "--demonstrator_url=http://localhost",
                "--demonstrator_fields=1",
            ],
            "--demonstrator_fields: expected a JSON object",
        ),
    ],
)
def test_a_badly_named_demonstrator_is_refused_before_the_model_is_read(flags, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        smoke(tmp_path / "run", f"--model={tmp_path}/absent", *flags)


@pytest.mark.slow
def test_a_run_learns_tasks_with_no_reference_from_the_demonstrator(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "dummy-key-17")
    (tasks := tmp_path / "tasks.jsonl").write_text(
        '{"id": 1, "prompt": "Say hi.", "expected_answer": "hi", "split": "train"}\n'
    )
    flags = f"--tasks={tasks}", "--harnesses=plain,00000", "--eval_episodes=0", "--algorithm=sft"
    flags += "--warm_start_steps=2", "--steps=2", "--demonstrations_per_step=2"
    with pytest.raises(
        InputError, match="no task has a reference for SFT; give --demonstrator_url"
    ):
        smoke(tmp_path / "run", *flags)

    async def run():
        async with endpoint(in_order(completion("hi"))) as server:
            named = f"--demonstrator_url={server.url}", "--demonstrator_model=strong"
            await asyncio.to_thread(smoke, tmp_path / "run", *flags, *named)
            return server.asked

    assert len(asyncio.run(run())) == 2
    shards = [read_shard(each) for each in (tmp_path / "run/shards").iterdir()]
    assert [[e.reward for e in shard.episodes] for shard in shards] == [[1, 1]] * 4
    files = [each for each in (tmp_path / "run").rglob("*") if each.is_file()]
    assert not any(b"dummy-key-17" in each.read_bytes() for each in files)


@pytest.mark.slow
def test_a_warm_start_names_each_cause_of_failure_and_a_harness_left_with_none(tmp_path, caplog):
    (code := tmp_path / "h.py").write_text(
        (Path(__file__).parents[3] / "docs/examples/harness.py").read_text()
        + "HARNESS.demonstration = lambda *_: [Message('assistant', 'No.')]\n"
    )
    task = {"prompt": "Make o.", "expected_files": {"o": "1"}, "split": "train"}
    lines = [task | {"id": n, "reference": f"echo 1 > {n}"} for n in ("o", "p")]
    lines.append(task | {"id": "long", "reference": "echo 1 > o #" + " 7" * 400})
    (tasks := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = f"--tasks={tasks}", f"--harnesses=00000,{code}:HARNESS", "--eval_episodes=0"
    smoke(
        tmp_path / "run",
        *flags,
        "--warm_start_steps=1",
        "--demonstrations_per_step=12",
        "--steps=0",
    )
    assert "long failed in 00000" in caplog.text and "the reference scores 0" in caplog.text
    bare = load_object(f"{code}:HARNESS").id
    assert f"in {bare} failed, so SFT saw none there from step 1 on" in caplog.text
