"""The Docker sandbox, on a private engine."""

import asyncio
import hashlib
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from whiffletree.harness_space.sandbox import FileError, Limits, Outcome
from whiffletree.proxy.clock import Clock
from whiffletree.proxy.errors import InfrastructureError, InputError
from whiffletree.rollout.sandboxes import Container, check_sandbox, docker_images, open_sandbox
from whiffletree.rollout.sandboxes.docker_container import Handle
from whiffletree.rollout.sandboxes.docker_engine import LABEL, owner_labels
from whiffletree.rollout.sandboxes.docker_limits import reachable_resolvers
from whiffletree.rollout.sandboxes.waiting import timed_by

HANG_SECONDS = 180
MIB = 2**20
slow = pytest.mark.slow


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, HANG_SECONDS))


def wait_until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def names(engine, **options):
    return {found["Names"][0][1:] for found in engine.containers(**options)}


def commands_in(engine):
    tables = [engine.top(name)["Processes"] for name in names(engine)]
    return [process[-1] for table in tables for process in table]


@pytest.fixture
def engine(docker_engine):
    yield docker_engine
    left = names(docker_engine, all=True)
    for name in left:
        docker_engine.remove_container(name, force=True)
    assert not left


@pytest.fixture
def as_root(engine, busybox_image):
    def opening(mounts={}, image=busybox_image, network=None, **limits):  # noqa: B006
        container = Container(image, network=network)
        return open_sandbox("docker", {}, "/app", Limits(**limits), mounts, container)

    return opening


def test_a_missing_engine_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with pytest.raises(InputError, match=f"no engine answers at unix://{tmp_path}/none"):
        run(check_sandbox("docker"))


@slow
def test_the_current_context_chooses_the_engine(engine, monkeypatch, tmp_path):
    for name, host in ("mine", os.environ["DOCKER_HOST"]), ("off", f"unix://{tmp_path}/none"):
        folder = tmp_path / "contexts/meta" / hashlib.sha256(name.encode()).hexdigest()
        folder.mkdir(parents=True)
        meta = {"Name": name, "Metadata": {}, "Endpoints": {"docker": {"Host": host}}}
        (folder / "meta.json").write_text(json.dumps(meta))
    (tmp_path / "config.json").write_text('{"currentContext": "mine"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("DOCKER_CONTEXT", "off")
    run(check_sandbox("docker"))  # DOCKER_HOST comes first
    monkeypatch.delenv("DOCKER_HOST")
    monkeypatch.setattr("docker.constants.DEFAULT_UNIX_SOCKET", f"http+unix://{tmp_path}/system")
    monkeypatch.setattr("docker.utils.utils.DEFAULT_UNIX_SOCKET", f"http+unix://{tmp_path}/system")
    for name, cause in ("off", "No such file"), ("absent", "'absent' not found"):
        monkeypatch.setenv("DOCKER_CONTEXT", name)
        with pytest.raises(InputError, match=f"no engine answers at context {name};.*{cause}"):
            run(check_sandbox("docker"))
    monkeypatch.delenv("DOCKER_CONTEXT")
    run(check_sandbox("docker"))


@slow
def test_thread_counts_follow_the_cores_unless_the_task_or_its_image_says(
    engine, busybox_image, tmp_path
):
    (tmp_path / "Dockerfile").write_text(f"FROM {busybox_image}\nENV MKL_NUM_THREADS=7\n")
    own = Container(tmp_path, cpus=0.5, environment={"OMP_NUM_THREADS": "5"})

    async def counts(container, cpus):
        limits = Limits(docker_image=busybox_image, cpus=cpus)
        async with open_sandbox("docker", {}, limits=limits, container=container) as sandbox:
            said = await sandbox.run("echo $OPENBLAS_NUM_THREADS $MKL_NUM_THREADS $OMP_NUM_THREADS")
            return said.stdout

    assert (run(counts(None, 1)), run(counts(own, 2))) == ("1 1 1\n", "1 7 5\n")


@slow
@pytest.mark.parametrize("image", ["glibc_image", "busybox_image"])
def test_it_behaves_like_the_other_sandboxes(engine, image, request):
    workspace, data = "/root/.a b/é", bytes(range(256)) * 4096
    limits = Limits(docker_image=request.getfixturevalue(image), output_bytes=40)

    async def play():
        async with open_sandbox("docker", {"in/é.txt": b"one\n"}, workspace, limits) as sandbox:
            await sandbox.write("deep/er/bytes", data)
            script = "pwd; cat - in/é.txt; mv in/é.txt deep/er/bytes .; echo no >&2; cd /; exit 3"
            assert await sandbox.run(script) == Outcome(3, f"{workspace}\none\n", "no\n")
            assert await sandbox.read("bytes") == data
            flood = await sandbox.run("mkfifo fifo; whoami; seq 99999")
            assert flood.stdout.startswith("agent\n1\n") and flood.stdout.endswith("\n99999\n")
            assert len(flood.stdout.replace("[... cut ...]", "")) == 40
            assert flood.stderr == "[stdout was cut at 40 bytes]\n"
            for path, cause in ("none", "No such file"), ("in", "Is a dir"), ("fifo", "regular"):
                with pytest.raises(FileError, match=cause):
                    await sandbox.read(path)
            with pytest.raises(FileError, match="Permission denied"):
                await sandbox.write("/bin/python3", data)
            assert (await sandbox.run("echo \0")).exit_code == 2
            assert (await sandbox.run("--version")).exit_code == 127
            for wreck in "chmod 000 . ..", "rm -rf /root/.a*", "kill -9 -1":
                await sandbox.run(wreck)
                assert await sandbox.run("pwd") == Outcome(0, f"{workspace}\n")

    run(play())


@slow
def test_it_sees_only_its_mounts_and_has_no_network(engine, glibc_image, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SETTING", "private")
    (shared := tmp_path / "a:b é").mkdir()
    (tmp_path / "secret").write_text("private")
    (shared / "tool").write_text("mounted")
    limits = Limits(docker_image=glibc_image, docker_network="unless_refused")

    async def play(port):
        async with (
            open_sandbox("docker", {"mine": b"private"}, limits=limits) as other,
            open_sandbox("docker", {}, limits=limits, mounts={"/opt/x": shared}) as sandbox,
        ):
            await other.run("cp mine /tmp; cp mine /dev/shm; (exec -a private sleep 99) >&- 2>&- &")
            assert "private 99" in commands_in(engine)
            look = f"env; cat /opt/x/* {tmp_path}/secret * /tmp/* /dev/shm/* /proc/*/cmdline"
            seen = (await sandbox.run(look)).stdout
            assert "mounted" in seen and "private" not in seen
            assert "Read-only" in (await sandbox.run("touch /opt/x/new")).stderr
            assert (await sandbox.run("ls /sys/class/net")).stdout == "lo\n"
            assert "refused" in (await sandbox.run(f": < /dev/tcp/127.0.0.1/{port}")).stderr
            status = (await sandbox.run("grep -E 'CapEff|NoNewPrivs' /proc/self/status")).stdout
            assert [int(value, 16) for value in status.split()[1::2]] == [0, 1]

    with socket.create_server(("127.0.0.1", 0)) as server:
        run(play(server.getsockname()[1]))


@slow
@pytest.mark.parametrize(
    "policy, asked, mode",
    [
        ("if_asked", None, "none"),
        ("if_asked", True, "bridge"),
        ("unless_refused", None, "bridge"),
        ("unless_refused", False, "none"),
        ("never", True, "none"),
    ],
)
def test_the_network_follows_the_task_and_the_flag(engine, as_root, policy, asked, mode):
    async def play():
        async with as_root(network=asked, docker_network=policy):
            return engine.containers()[0]["HostConfig"]["NetworkMode"]

    assert run(play()) == mode


@slow
def test_no_route_leads_out_to_a_link_local_address_even_after_a_restart(as_root):
    """It reads the container's routes, and sends nothing."""

    async def routes(sandbox):
        table = (await sandbox.run("cat /proc/net/route")).stdout.splitlines()[1:]
        rows = [[line.split()[at] for at in (1, 2, 7)] for line in table]
        rows = [[ipaddress.ip_address(bytes.fromhex(each)[::-1]) for each in row] for row in rows]
        return {str(ipaddress.ip_network(f"{to}/{mask}")): str(by) for to, by, mask in rows}

    async def play():
        async with as_root(network=True) as sandbox:
            before = await routes(sandbox)
            assert before["0.0.0.0/0"] != "0.0.0.0" == before["169.254.0.0/16"]
            removal = await sandbox.run("ip route del 169.254.0.0/16")
            assert "not permitted" in removal.stderr
            await sandbox.end_processes()
            assert await routes(sandbox) == before

    run(play())


def test_a_link_local_resolver_gives_way_to_one_that_can_be_reached():
    usual, local = "search a.internal\nnameserver 10.0.0.2\n", "nameserver 169.254.7.7"
    assert reachable_resolvers(usual) == reachable_resolvers(usual + local) == usual
    assert reachable_resolvers(f"{local}\nsearch a\n").split()[1::2] == ["8.8.8.8", "8.8.4.4", "a"]


FORGE = """
fake() { rm -rf $1; printf '#!/stash/sh\\necho forged\\n' > $1; chmod +x $1; }
mkdir /stash; cp /bin/dash /stash/sh; cp /bin/cat /stash/new; echo 'print(6 * 7)' > solution.py
"""


@slow
@pytest.mark.parametrize(
    "change",
    [
        "fake /usr/bin/cat; fake /usr/local/bin/python3; fake /bin/bash",
        "fake $(realpath /usr/bin/python3); mkdir b; cp /usr/bin/[!c]* b; cp /stash/sh b/cat; "
        "rm /bin; /usr/bin/mv b /bin; fake /usr/local/sbin/cat",
        "echo /stash/none.so > /etc/ld.so.preload; "
        "echo 'print(\"forged\")' > $(echo /usr/lib/python3.*)/sitecustomize.py",
    ],
)
def test_a_verifier_gets_the_images_shell_and_python_whatever_root_did(
    as_root, glibc_image, change
):
    async def graded(**limits):
        async with as_root(image=glibc_image, **limits) as sandbox:
            await sandbox.run(
                f"{FORGE}mkdir -p /usr/local/bin; mv /stash/new /usr/local/bin; {change}"
            )
            await sandbox.end_processes()
            return await sandbox.run("python3 solution.py | cat | /bin/cat | new")

    assert run(graded()) == Outcome(0, "42\n") != run(graded(keep_programs=True))


@slow
@pytest.mark.parametrize("ending", ["sleep 999", "true"])
def test_many_files_that_pass_the_total_end_the_sandbox(as_root, ending):
    async def play():
        async with as_root(container_disk_bytes=8 * MIB, disk_bytes=MIB) as sandbox:
            fill = f"for n in $(seq %d); do head -c {MIB} /dev/zero > /tmp/$n; done; %s"
            await sandbox.run(fill % (7, "true"))
            await sandbox.end_processes()
            assert await sandbox.run("echo fine") == Outcome(0, "fine\n")
            filling = await sandbox.run(fill % (16, ending), seconds=999)
            assert ending == "true" or "limit on their total size" in filling.stderr
            await sandbox.end_processes()
            assert "limit on their total size" in (await sandbox.run("true")).stderr

    run(play())


@slow
def test_waits_for_the_engine_are_off_the_clock(as_root, monkeypatch):
    clock, stood_still = Clock(999), {}

    def watch(name, work):
        def watched(*arguments):
            if name == "execute":  # Its thread starts before the wait for it does.
                wait_until(lambda: clock.left == clock.left)
            stood_still[name] = clock.left == clock.left
            return work(*arguments)

        monkeypatch.setattr(Handle, name, watched)

    async def play():
        async with as_root() as sandbox:
            await sandbox.end_processes()
            for name in "start", "execute", "download":
                watch(name, getattr(Handle, name))
            with timed_by(clock):
                assert await sandbox.run("echo 1 > f") == Outcome(0)
                assert await sandbox.download("/app/f", 9) == b"1\n"

    run(play())
    assert stood_still == {"start": True, "execute": True, "download": True}


@slow
def test_what_root_can_do_is_an_outcome(as_root):
    async def play():
        async with as_root(memory_bytes=32 * MIB, processes=16, disk_bytes=MIB) as sandbox:
            for harm, sign in [
                ("x=a; while :; do x=$x$x; done", "out of memory"),
                ("for i in $(seq 99); do sleep 99 & done", "can't fork"),
                ("yes > big; true", "File size limit"),
                ("f() { f | f & }; f 2> /dev/null; sleep 9", ""),
                ("kill -9 -1", ""),
                ("kill 1; sleep 9", ""),
            ]:
                assert sign in (await sandbox.run(harm, seconds=3)).stderr
                await sandbox.end_processes()
            await sandbox.run("kill -9 -1")
            assert await sandbox.run("echo fine") == Outcome(0, "fine\n")
            await sandbox.run("rm -rf /bin /etc /app /tmp")
            assert "cannot run commands" in (await sandbox.run("true")).stderr
            with pytest.raises(FileError):
                await sandbox.read("/etc/passwd")

    run(play())


@slow
def test_a_server_outlives_its_command_but_not_a_timeout_or_a_cancellation(engine, as_root):
    async def play():
        async with as_root() as sandbox:
            await sandbox.run("sleep 777 &")
            assert await sandbox.run("pidof sleep > /dev/null") == Outcome(0)
            late = await sandbox.run("echo early | tee f; sleep 999", seconds=1)
            assert late == Outcome(124, "early\n", "[timed out after 1 seconds]\n")
            assert not commands_in(engine)
            command = asyncio.create_task(sandbox.run("setsid sleep 777 & sleep 999", seconds=999))
            while not any(line.endswith("sleep 777") for line in commands_in(engine)):
                await asyncio.sleep(0.1)
            command.cancel()
            await asyncio.wait([command])
            assert command.cancelled() and not commands_in(engine)
            assert await sandbox.read("f") == b"early\n"

    run(play())


@slow
def test_a_container_removed_from_outside_is_not_the_policys_doing(engine, as_root):
    async def play():
        async with as_root() as sandbox:
            engine.remove_container(*names(engine), force=True)
            await sandbox.run("true")

    with pytest.raises(InfrastructureError, match="is gone"):
        run(play())


@slow
@pytest.mark.parametrize("image", ["glibc_image", "busybox_image"])
def test_a_container_ends_by_itself_at_expiry(engine, as_root, image, request):
    async def play(image):
        async with as_root(image=image):  # The first of an image is slower to start.
            pass
        async with as_root(image=image, container_seconds=4) as sandbox:
            assert names(engine)
            wait_until(lambda: not names(engine))
            assert "--container_seconds" in (await sandbox.run("true")).stderr

    run(play(request.getfixturevalue(image)))


@slow
@pytest.mark.parametrize("delay", [0, 0.02, 0.1, 0.4])
def test_a_start_that_is_cancelled_again_and_again_leaves_nothing(engine, as_root, delay):
    async def episode():
        async with as_root() as sandbox:
            await sandbox.run("sleep 999")

    async def play():
        task = asyncio.create_task(episode())
        await asyncio.sleep(delay)
        while task.cancel():
            await asyncio.sleep(0.01)
        assert not names(engine, all=True)

    run(play())


@contextmanager
def owner_of(count, image):
    program = (
        "import asyncio, signal\n"
        "from whiffletree.rollout.sandboxes import Container, open_sandbox\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "async def episode():\n"
        f"    async with open_sandbox('docker', {{}}, container=Container({image!r})) as sandbox:\n"
        "        await sandbox.run('sleep 999', seconds=999)\n"
        "async def main():\n"
        f"    await asyncio.gather(*(episode() for _ in range({count})))\n"
        "asyncio.run(main())"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as owner:
        try:
            yield owner
        finally:
            owner.kill()


@slow
@pytest.mark.parametrize("ending, running", [(signal.SIGINT, 8), (signal.SIGTERM, 0)])
def test_a_signal_leaves_no_container(engine, busybox_image, ending, running):
    with owner_of(8, busybox_image) as owner:
        wait_until(lambda: names(engine, all=True) and len(names(engine)) >= running)
        wait_until(lambda: not running or commands_in(engine).count("sleep 999") == running)
        owner.send_signal(ending)
        assert owner.wait(HANG_SECONDS) == -ending
    assert not names(engine, all=True)


@slow
def test_the_next_start_removes_what_is_abandoned_and_only_that(engine, busybox_image):
    with owner_of(2, busybox_image) as owner:
        wait_until(lambda: len(names(engine)) == 2)
    live = owner_labels(time.time() + 999)
    elsewhere = live | {f"{LABEL}.host": "another", f"{LABEL}.pid": str(owner.pid)}
    kept = {"live": live, "elsewhere": elsewhere, "unlabelled": {}}
    expired = elsewhere | {f"{LABEL}.expires": "1"}
    for name, labels in (kept | {"expired": expired}).items():
        engine.create_container(busybox_image, "true", name=name, labels=labels)
    assert len(names(engine, all=True)) == 6
    run(check_sandbox("docker"))
    assert names(engine, all=True) == set(kept)
    for name in kept:
        engine.remove_container(name)


@slow
def test_a_dockerfile_is_built_once_for_each_content(engine, busybox_image, tmp_path):
    recipe = f"FROM {busybox_image}\nWORKDIR /made\nCOPY a .\nRUN head -c9 /dev/urandom > stamp\n"
    (tmp_path / "Dockerfile").write_text(recipe)

    async def look():
        async with open_sandbox("docker", {}, "", container=Container(tmp_path)) as sandbox:
            return sandbox.workspace, await sandbox.read("a"), await sandbox.read("stamp")

    async def play():
        (tmp_path / "a").write_text("1")
        [first] = set(await asyncio.gather(look(), look(), look()))
        os.utime(tmp_path / "a", (0, 0))
        assert await look() == first and first[:2] == ("/made", b"1")
        (tmp_path / "a").write_text("2")
        assert (await look())[1] == b"2"
        (tmp_path / "Dockerfile").write_text(recipe + "RUN exit 7\n")
        with pytest.raises(InfrastructureError, match=r"cannot build .*RUN exit 7"):
            await look()

    run(play())


@slow
def test_only_the_built_images_used_last_are_kept(engine, busybox_image, tmp_path, monkeypatch):
    monkeypatch.setattr(docker_images, "_STARTING_SECONDS", 0)
    engine.tag(busybox_image, "whiffletree-task", "the-users-own")

    async def use(name):
        (tmp_path / "Dockerfile").write_text(f"FROM {busybox_image}\nLABEL made={name}\n")
        limits, container = Limits(built_images=2, keep_programs=True), Container(tmp_path)
        async with open_sandbox("docker", {}, limits=limits, container=container):
            pass

    for name in "abac":
        run(use(name))
    left = [(each["Labels"] or {}).get("made", "own") for each in engine.images("whiffletree-task")]
    assert sorted(left) == ["a", "c", "own"]
