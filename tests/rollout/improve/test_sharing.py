import re
import shutil
import stat
import subprocess
import zipfile

import pytest
import yaml
from units import SAMPLE

from whiffletree.harness_space.units.unit import Unit
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.improve import sharing
from whiffletree.rollout.improve.unit_store import UnitStore


@pytest.fixture
def archive(tmp_path):
    sharing.package(Unit.open(SAMPLE), tmp_path / "unit.zip")
    return tmp_path / "unit.zip"


def test_the_sample_unit_opens_and_survives_packaging(archive, tmp_path):
    sharing.unpack(archive, copy := tmp_path / "else where/é")
    assert UnitStore.read(copy).incumbent() == UnitStore.read(SAMPLE).incumbent()
    [candidate] = UnitStore.read(copy).status()["candidates"]
    assert (candidate["decision"], candidate["reason"]) == ("rejected", "Not worth a trial.")
    sharing.package(Unit.open(copy), tmp_path / "again.zip")
    assert (tmp_path / "again.zip").read_bytes() == archive.read_bytes()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("../escaped", 0),
        ("versions/../../escaped", 0),
        ("{tmp}/escaped", 0),
        ("..\\escaped", 0),
        ("unit.toml/below", 0),
        ("./unit.toml", 0),
        ("evidence", stat.S_IFLNK),
    ],
)
def test_an_archive_cannot_write_outside_its_folder(archive, tmp_path, name, mode):
    with zipfile.ZipFile(archive, "a") as opened:
        entry = zipfile.ZipInfo(name.format(tmp=tmp_path))
        entry.external_attr = (mode | 0o644) << 16
        opened.writestr(entry, str(tmp_path))
    with pytest.raises(InputError, match=r"unit\.zip: "):
        sharing.unpack(archive, tmp_path / "unit")
    assert list(tmp_path.iterdir()) == [archive]


def test_hidden_files_of_an_archive_are_left_out(archive, tmp_path):
    with zipfile.ZipFile(archive, "a") as opened:
        opened.writestr(".git/config", "")
    sharing.unpack(archive, tmp_path / "unit")
    assert not list((tmp_path / "unit").glob(".*"))


def test_an_archive_that_is_too_large_damaged_or_newer_leaves_nothing(
    archive, tmp_path, monkeypatch
):
    with zipfile.ZipFile(newer := tmp_path / "newer.zip", "w") as opened:
        opened.writestr("unit.toml", "format_version = 2")
    (cut := tmp_path / "cut.zip").write_bytes(archive.read_bytes()[:-30])
    monkeypatch.setattr(sharing, "MAX_BYTES", 100)
    causes = {
        archive: "over the limit",
        cut: "not a sound",
        newer: "zip/unit.toml: format version 2",
    }
    for source, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            sharing.unpack(source, tmp_path / "unit")
    assert set(tmp_path.iterdir()) == set(causes)


def test_nothing_of_the_users_is_overwritten(archive, tmp_path):
    (tmp_path / "shouting").mkdir()
    (tmp_path / "shouting/mine").touch()
    with pytest.raises(InputError, match="holds other files"):
        sharing.unpack(archive, tmp_path / "shouting")
    with pytest.raises(InputError, match="holds other files"):
        sharing.export_skill(Unit.open(SAMPLE), tmp_path)
    with pytest.raises(InputError, match="name a new file"):
        sharing.package(Unit.open(SAMPLE), archive)


def test_a_skill_keeps_to_the_agent_skills_specification_and_holds_no_task(tmp_path):
    unit = shutil.copytree(SAMPLE, tmp_path / "unit")
    manifest = (unit / "unit.toml").read_text()
    (unit / "unit.toml").write_text(manifest.replace("capitals.", "café: ----- \\n---\\n#"))
    skill = sharing.export_skill(Unit.open(unit), tmp_path / "skills")
    before, front, body = (skill / "SKILL.md").read_text().split("---", 2)
    front = yaml.safe_load(front)
    assert (before, set(front)) == ("", {"name", "description", "metadata"})
    assert front["name"] == skill.name == "shouting"
    assert front["description"] == Unit.open(unit).manifest.description
    assert all(isinstance(value, str) for value in front["metadata"].values())
    assert "Put the result in out.txt." in body
    assert "Results go in out.txt" in body
    named = re.findall(r"\./([\w/.]*\w)", body)
    assert len(named) == 5
    assert all((skill / name).exists() for name in named)
    assert not list(skill.rglob("*.jsonl"))
    command = re.search(r"`(.*shout.*)`", body)[1]
    assert subprocess.check_output(f"{command} fig", shell=True, cwd=skill) == b"FIG\n"
