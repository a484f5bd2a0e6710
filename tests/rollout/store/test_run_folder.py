import os
import shutil
import sys

import pytest
from support import episode

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.filesystem import files_into, whole_folder
from whiffletree.rollout.shards import read_shard, write_shard
from whiffletree.rollout.store.run_folder import RunFolder


def claim(folder, verb="train", **settings):
    with folder.claimed(verb, settings, may_change=["steps"]):
        (folder.checkpoints / "0").mkdir(parents=True, exist_ok=True)


def test_a_run_is_taken_up_only_by_the_same_command(tmp_path):
    folder = RunFolder(tmp_path)
    claim(folder, seed=0, steps=1)
    claim(folder, seed=0, steps=2)
    with pytest.raises(InputError, match=r"--seed=0 \(now 1\)"):
        claim(folder, seed=1, steps=2)
    with pytest.raises(InputError, match="not of `serve`"):
        claim(folder, "serve")
    assert folder.settings("train") == {"seed": 0, "steps": 2}


def test_a_run_in_use_or_a_folder_of_other_files_is_refused(tmp_path):
    folder = RunFolder(tmp_path / "run")
    with folder.claimed("train", {}, ()), pytest.raises(InputError, match="another process"):
        claim(folder)
    with pytest.raises(InputError, match="holds other files"):
        claim(RunFolder(tmp_path))


def test_a_line_cut_short_by_a_kill_is_dropped(tmp_path):
    log = RunFolder(tmp_path).metrics
    log.path.write_text('{"step": 1}\n{"step": 2}\n{"ste')
    log.keep(lambda line: line["step"] < 2)
    log.append({"step": 2, "again": True})
    assert log.read() == [{"step": 1}, {"step": 2, "again": True}]


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    with whole_folder(tmp_path / "export") as folder:
        (folder / "old").touch()
    with pytest.raises(OSError, match="full"), whole_folder(tmp_path / "export") as folder:
        (folder / "new").touch()
        raise OSError("full")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["export", "old"]


def test_files_join_a_folder_and_no_kill_leaves_a_mix_that_would_load(tmp_path, monkeypatch):
    def write(version, *names):
        with files_into(out, outdated=lambda name: name.endswith(".bin")) as folder:
            for name in *names, "config.json":
                (folder / name).write_text(version)

    def seen():
        return {each.name: each.read_text() for each in out.iterdir() if each.is_file()}

    out, moments = tmp_path / "export", []
    write("old", "a.bin", "z.bin")
    (out / "notes").write_text("mine")
    before, place = seen(), out.stat().st_ino
    for name in "replace", "unlink":
        change = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, do=change: (moments.append(seen()), do(*a)))
    write("new", "z.bin")
    assert seen() == {"notes": "mine", "z.bin": "new", "config.json": "new"}
    assert [each for each in moments if "config.json" in each] == [before]
    assert all("notes" in each for each in moments) and out.stat().st_ino == place


def test_a_log_is_read_as_editors_save_it_and_a_bad_line_is_named(tmp_path, caplog):
    log = RunFolder(tmp_path).metrics
    log.path.write_bytes(b'\xef\xbb\xbf{"step": 1}\r\n\r\n{"step": 2}')
    log.append({"step": 3})
    assert not caplog.text
    log.path.write_bytes(log.path.read_bytes() + b'{"ste')
    log.append({"step": 4})
    assert "cut short" in caplog.text
    assert [line["step"] for line in log.read()] == [1, 2, 3, 4]
    log.path.write_bytes(b'{"step": 1}\n{"ste\n{"step": 3}\n')
    with pytest.raises(InputError, match=r"metrics\.jsonl:2: .* delete this line"):
        log.keep(lambda line: True)


def test_pruning_spares_evaluations_and_later_steps(tmp_path):
    run = RunFolder(tmp_path)
    for name in "eval-step-000001", "step-000001", "step-000002", "warm_start-000009":
        write_shard(run.shard(name), [episode(1)])
    run.shard("step-000003").mkdir()
    run.prune_shards(2)
    assert run.shard_names() == ["eval-step-000001", "step-000002"]


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("az://bucket/run", "give a folder, gs://"),
        ("s3://", "give a folder, gs://"),
        ("s3:/bucket/run", "starts with s3://"),
        ("s3://bucket/run[1]", "cannot have"),
        ("s3://bucket/run", r"pip install '\.\[s3\]'"),
        ("gs://bucket/run", r"pip install '\.\[gcs\]'"),
    ],
)
def test_a_location_that_cannot_work_is_refused(location, cause, monkeypatch):
    for library in "s3fs", "gcsfs":
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=cause):
        RunFolder(location)


def test_a_kill_at_any_change_to_the_disk_leaves_a_run_that_goes_on(tmp_path, monkeypatch):
    """What a kill would leave is the folder as it stands before each change."""

    def work(run):
        with run.claimed("train", {"seed": 0}, ()):
            run.metrics.keep(lambda line: False)
            run.metrics.append({"step": 1})
            for version in "12":
                with whole_folder(run.export) as folder:
                    (folder / "a").write_text(version)
                    (folder / "b").write_text(version)
            if not run.shard_names():
                shutil.copytree(tmp_path / "shard", run.shard("step-000001"), dirs_exist_ok=True)
            run.prune_shards(2)

    def copying_first(change):
        def changed(*arguments, **options):
            moments.append(shutil.copytree(live, tmp_path / str(len(moments))))
            return change(*arguments, **options)

        return changed

    live, moments = tmp_path / "live", []
    write_shard(tmp_path / "shard", [episode(1)])
    with monkeypatch.context() as patch:
        for name in "rename", "replace", "unlink", "rmdir":
            patch.setattr(os, name, copying_first(getattr(os, name)))
        work(RunFolder(live))
    exported = []
    for run in map(RunFolder, moments):
        for name in run.shard_names():
            read_shard(run.shard(name))
        with pytest.raises(OSError, match="full"), whole_folder(run.export):
            raise OSError("full")
        exported.append("".join(each.read_text() for each in run.export.glob("*")))
        work(run)
        assert run.metrics.read() == [{"step": 1}]
        assert run.begun_shard_names() == []
    assert exported == sorted(exported)  # once there was an export, there always is
    assert set(exported) == {"", "11", "22"}
