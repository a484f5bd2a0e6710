import importlib
import random
import shutil

import pytest

from whiffletree.engine.config import TrainConfig
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.store.run_folder import RunFolder, flattened
from whiffletree.tools.cli import VERBS
from whiffletree.tools.flags import parse, presets

CLEAN = ["--steps=3", "--run_dir=my runs/é", "--remat=false", "--temperature=0.5"]


@pytest.mark.parametrize("preset", presets())
def test_every_preset_parses_and_later_flags_win(preset, monkeypatch):
    name = preset.partition("_")[0]  # a preset for another verb than `train` starts with its name
    verb = importlib.import_module(f"whiffletree.tools.{name if name in VERBS else 'train'}")
    parsed = []
    monkeypatch.setattr(
        verb, "run_script", lambda kind, _, *rest: parsed.append(parse(kind, *rest))
    )
    verb.main([f"--config={preset}", "--max_turns=99"])
    verb.main(["--max_turns=99", "--config", preset])
    assert [flattened(each)["max_turns"] == 99 for each in parsed] == [True, False]


def test_flags_may_be_typed_in_the_usual_ways():
    typed = ["--steps", "3", "--run-dir", "my runs/é", "--noremat", "--temperature=.5"]
    assert parse(TrainConfig, typed) == parse(TrainConfig, CLEAN) != TrainConfig()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n\r\n".join(CLEAN),
        "# mine\n  --steps = 3  # few\n--run_dir='my runs/é'\n--remat=False\n--temperature 5e-1 \n",
        "--config=other.flags\n--steps=3",
        "  --steps=3 \\\n --run_dir='my runs/é' \\\n--noremat \\ \n--temperature=0.5 \\ # hot",
        '--steps=3\r--run_dir="my runs/é" # it\'s "mine"\r--noremat # x\r--temperature=0.5',
    ],
)
def test_a_flag_file_as_people_save_it(tmp_path, text):
    (tmp_path / "other.flags").write_text("\n".join([*CLEAN, "--steps=8"]), encoding="utf-8")
    (path := tmp_path / "my é.flags").write_bytes(text.encode())
    assert parse(TrainConfig, [f"--config={path}"]) == parse(TrainConfig, CLEAN)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--stepz=3", "no flag --stepz; did you mean '--steps'"),
        ("--nonsense", "no flag --nonsense"),
        ("--steps=many", "--steps=many: expected .*whole number"),
        ("--steps=-1", "--steps=-1: .*>= 0"),
        ("--steps", "--steps needs a value"),
        ("--temperature=0", "--temperature=0: .*> 0"),
        ("--learning_rate=inf", "finite"),
        ("--learning_rate=0,1", "--learning_rate=0,1: expected a number"),
        ("--sandbox=bublewrap", "did you mean 'bubblewrap'"),
        ("--config=quikstart", "did you mean 'quickstart'"),
    ],
)
def test_a_bad_flag_names_its_cause_and_its_place(tmp_path, flag, message):
    with pytest.raises(InputError, match=message):
        parse(TrainConfig, [flag])
    (tmp_path / "my.flags").write_text(f"--seed=1\n\n{flag}\n")
    with pytest.raises(InputError, match=rf"my\.flags:3: .*{message}"):
        parse(TrainConfig, [f"--config={tmp_path / 'my.flags'}"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"--run_dir=a --steps=3", "one flag on a line"),
        (b"--run_dir='a' --tasks='b'", "one flag on a line"),
        (b"--run_dir='a b", "never closed"),
        (rb"--run_dir=$'a\q'", "q is not an escape"),
        (b"\r\n", "the file is empty"),
        (b"steps: 3", "one flag on a line"),
        (b"--config=my.flags", "includes itself"),
        ("--steps=3".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_ambiguous_flag_file_is_refused(tmp_path, data, message):
    (tmp_path / "my.flags").write_bytes(data)
    with pytest.raises(InputError, match=message):
        parse(TrainConfig, [f"--config={tmp_path / 'my.flags'}"])


def stored(folder, settings):
    with RunFolder(folder).claimed("train", flattened(settings), flattened(settings)):
        return folder / "config.flags"


def test_any_value_comes_back_from_a_runs_flag_file(tmp_path):
    pieces = [
        *"ab é'\"#\\=$\n\r\t\u2028😀",
        " --tp 2",
        " #",
        " \\",
        "$'",
        "\\n",
        "--x=",
        '{"a": 1}',
    ]
    names, rng = ("space", "tasks", "model", "harnesses", "run_dir"), random.Random(0)
    for _ in range(60):
        flags = [f"--{name}={''.join(rng.choices(pieces, k=rng.randrange(7)))}" for name in names]
        given = parse(TrainConfig, flags)
        alone = shutil.copy(stored(tmp_path / "run", given), tmp_path)
        assert parse(TrainConfig, [f"--config={alone}"]) == given


def test_a_quoted_value_keeps_its_hash_and_its_flags(tmp_path):
    (tmp_path / "f").write_text("--run_dir='run #2' # new\n--sglang_arguments=\"--tp 2 --x\"")
    found = flattened(parse(TrainConfig, [f"--config={tmp_path / 'f'}"]))
    assert (found["run_dir"], found["sglang_arguments"]) == ("run #2", "--tp 2 --x")


def test_the_flag_file_of_a_copied_run_names_the_copy_unless_it_was_edited(tmp_path):
    given = parse(
        TrainConfig, [f"--run_dir={tmp_path}/first #1", "--sglang_arguments=--tp 2 --x #"]
    )
    assert parse(TrainConfig, [f"--config={stored(tmp_path / 'first #1', given)}"]) == given
    path = shutil.copytree(tmp_path / "first #1", tmp_path / "copy") / "config.flags"
    unquoted = "".join(f"--{name}={value}\n" for name, value in flattened(given).items())
    for text in path.read_text(), unquoted:
        path.write_text(text)
        found = flattened(parse(TrainConfig, [f"--config={path}"]))
        assert found == flattened(given) | {"run_dir": str(tmp_path / "copy")}
    path.write_text(unquoted.replace("first #1", "third"))
    assert parse(TrainConfig, [f"--config={path}"]).run_dir == f"{tmp_path}/third"
