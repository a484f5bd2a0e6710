import pytest
from support import Speaker, tool_call

from whiffletree.harness_space.sandbox import Limits
from whiffletree.harness_space.space import STANDARD
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.rollout.artifacts import Artifact, ArtifactConfig
from whiffletree.rollout.cluster.wire import pack_episode, unpack_episode
from whiffletree.rollout.execution.runner import Job, RolloutConfig, Runner
from whiffletree.rollout.sandboxes import embedded
from whiffletree.rollout.shards import read_outline, read_shard, write_shard
from whiffletree.rollout.task import Step, Task, Verdict


async def leave_a_key(sandbox, last_message):
    await sandbox.write("answer key", b"42")
    return Verdict(1.0)


TASK = Task("t", "Work.", leave_a_key, {"same": b"1", "edited": b"1", "old/gone": b"1"})


def run(renderer, *commands, task=TASK, **settings):
    lines = [line for each in commands for line in (tool_call("execute_bash", command=each), "Ok")]
    job = Job(task, STANDARD.harness("00000"), 0)
    return Runner(renderer, RolloutConfig(**settings)).sample([job], Speaker(renderer, *lines))[0]


@pytest.fixture(
    params=[
        "embedded",
        *(pytest.param(k, marks=pytest.mark.slow) for k in ("bubblewrap", "docker")),
    ]
)
def anywhere(request):
    if request.param != "docker":
        return {"sandbox": request.param}
    request.getfixturevalue("docker_engine")
    image = request.getfixturevalue("busybox_image")
    return {"sandbox": "docker", "limits": Limits(docker_image=image)}


def test_only_what_the_agent_changed_is_kept_and_no_link_is_followed(renderer, anywhere):
    work = "printf 2 > edited; printf 1 > same; rm old/gone; mkdir d; printf é > 'd/é <b>'"
    episode = run(renderer, f"{work}; ln -s /etc out; echo 1 > /tmp/outside", **anywhere)
    assert episode.reward == 1
    assert episode.files == (
        Artifact("edited", 1, b"2"),
        Artifact("out", 4, b"/etc", "link"),
        Artifact("d/é <b>", 2, "é".encode()),
        Artifact("old/gone", 0, None, "deleted"),
    )


@pytest.mark.slow
def test_odd_and_endless_files_cost_no_grade_and_no_false_deletion(renderer, tmp_path):
    odd = r"printf 1 > $'a\xff'; mkfifo b; chmod 0 edited; truncate -s 200M huge"
    episode = run(renderer, odd, sandbox="bubblewrap")
    assert (episode.reward, episode.files) == (1, (Artifact(r"a\xff", 1, b"1"),))
    write_shard(tmp_path / "s", [episode])


def test_an_earlier_steps_verifier_is_not_taken_for_the_agent(renderer):
    task = Task("t", "", leave_a_key, steps=(Step(prompt="Go.", verifier=leave_a_key),) * 2)
    episode = run(renderer, "touch one", "touch two", task=task)
    assert [each.path for each in episode.files] == ["one", "two"]


@pytest.mark.parametrize(
    ("files", "room", "kept", "left_out"),
    [
        (3, 4, [b"123", None, b"1"], 1),
        (-1, -1, [b"123", b"12", b"1", b"9"], 0),
        (0, 4, [], 0),
    ],
)
def test_files_are_bounded_in_count_and_bytes(renderer, files, room, kept, left_out):
    work = "mkdir a; printf 9 > a/deep; printf 123 > x; printf 12 > y; printf 1 > z"
    episode = run(renderer, work, keeping=ArtifactConfig(keep_files=files, keep_file_bytes=room))
    assert ([each.data for each in episode.files], episode.files_left_out) == (kept, left_out)
    assert [each.size for each in episode.files] == [3, 2, 1, 1][: len(kept)]


def test_a_workspace_that_cannot_be_listed_is_still_graded(renderer, monkeypatch):
    async def broken(self, visit):
        raise InfrastructureError("no")

    monkeypatch.setattr(embedded.Embedded, "list_workspace", broken)
    episode = run(renderer, "touch new")
    assert (episode.reward, episode.files) == (1, ())


def test_files_cross_the_wire_and_a_shard_but_a_trainer_never_reads_them(renderer, tmp_path):
    episodes = run(renderer, "true"), run(renderer, "echo hi > new; rm same")
    assert unpack_episode(pack_episode(episodes[1])) == episodes[1]
    write_shard(shard := tmp_path / "s", episodes)
    for read in read_shard(shard), read_shard(shard, prompts=False, files=True):
        assert [len(each.files) for each in read.episodes] == [0, 2]
        assert read.episodes[1].files == episodes[1].files
    (shard / "files/c/0").write_bytes(b"unreadable")
    for read in read_shard(shard, prompts=False), read_outline(shard):
        assert read.episodes[1].files == ()
