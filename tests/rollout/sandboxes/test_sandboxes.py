"""The same behaviour, asked of each real sandbox."""

import asyncio
import os
import shlex
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from whiffletree.harness_space.sandbox import FileError, Limits, Outcome
from whiffletree.proxy.errors import InfrastructureError, InputError
from whiffletree.rollout.sandboxes import check_sandbox, open_sandbox

HANG_SECONDS = 60
MIB = 2**20


@pytest.fixture(params=["embedded", pytest.param("bubblewrap", marks=pytest.mark.slow)])
def kind(request):
    return request.param


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, HANG_SECONDS))


def outcomes(kind, *commands, workspace="/workspace", **limits):
    """Runs commands in turn, then checks that a verifier could still use the sandbox."""

    async def play():
        async with open_sandbox(kind, {"given": b"data"}, workspace, Limits(**limits)) as sandbox:
            results = [await sandbox.run(command) for command in commands]
            await sandbox.write("verifier", b"ready")
            assert await sandbox.run("cat verifier", seconds=30) == Outcome(0, "ready")
            return results

    return run(play())


def python(code):
    return f"python3 -c {shlex.quote(code)}"


def processes_named(marker):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes().startswith(marker.encode()):
                found.append(path)
    return found


def own_children():
    return {
        pid
        for path in Path("/proc/self/task").glob("*/children")
        for pid in path.read_text().split()
    }


@pytest.mark.parametrize("workspace", ["/workspace", "/root/.openclaw/workspace", "/tmp/a b"])
def test_bash_python_and_the_caller_share_files(kind, workspace):
    every_byte = bytes(range(256))

    async def play():
        async with open_sandbox(kind, {"in/a.txt": b"one\n"}, workspace) as sandbox:
            assert sandbox.workspace == workspace
            await sandbox.write("deep/er/bytes", every_byte)
            await sandbox.write("s.py", b"n = open('c', 'w').write(open('b').read().upper())")
            script = "pwd; cp in/a.txt b; python3 s.py; cp deep/er/bytes d; echo no >&2; exit 3"
            assert await sandbox.run(script) == Outcome(3, f"{workspace}\n", "no\n")
            assert await sandbox.read("c") == b"ONE\n"
            assert await sandbox.read(f"{workspace}/d") == every_byte

    run(play())


def test_only_files_carry_over(kind):
    _, later = outcomes(
        kind,
        "mkdir d; echo 'echo ran' > d/s; chmod +x d/s; ln -s d/s link; echo kept > /tmp/t;"
        "export X=1; cat() { :; }; cd d; set -e",
        'false; echo "[$X]"; pwd; ./d/s; readlink link; cat /tmp/t',
    )
    assert later == Outcome(0, "[]\n/workspace\nran\nd/s\nkept\n")


def test_sandboxes_open_at_once_share_nothing(kind):
    async def episode(number):
        async with open_sandbox(kind, {"n": b"%d" % number}) as sandbox:
            await sandbox.run("cat n >> /tmp/seen")
            return int(await sandbox.read("/tmp/seen"))

    async def play():
        return await asyncio.gather(*map(episode, range(count)))

    count = 200 if kind == "embedded" else 4
    assert run(play()) == list(range(count))


def test_concurrent_commands_lose_no_writes(kind):
    async def play():
        async with open_sandbox(kind, {}) as sandbox:
            await asyncio.gather(*(sandbox.run(f"touch {name}") for name in "abc"))
            return await sandbox.run("ls")

    assert run(play()).stdout == "a\nb\nc\n"


def test_the_host_is_out_of_sight(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SETTING", "private")
    secret = tmp_path / "secret"
    secret.write_text("private")

    async def play():
        async with open_sandbox(kind, {}) as sandbox:
            seen = await sandbox.run(f"env; cat {secret}; ln -s {secret} link")
            assert "USER=agent" in seen.stdout and "private" not in seen.stdout
            with pytest.raises(FileError):
                await sandbox.read("link")
            with suppress(FileError):
                await sandbox.write("link", b"changed")

    run(play())
    assert secret.read_text() == "private"


@pytest.mark.parametrize(
    "path",
    ["missing", "", "given/x", "loop", "a\0b", "\ud800", pytest.param("a" * 200_000, id="long")],
)
def test_a_bad_path_is_a_file_error(kind, path):
    async def play():
        async with open_sandbox(kind, {"given": b""}) as sandbox:
            await sandbox.run("ln -s loop loop")
            with pytest.raises(FileError) as caught:
                await sandbox.read(path)
            str(caught.value).encode()  # It must be fit to send to the model.
            if path not in ("missing", "loop"):
                with pytest.raises(FileError):
                    await sandbox.write(path, b"x")

    run(play())


@pytest.mark.parametrize(
    "command",
    [
        "if (",
        "--version",
        "echo a\0b",
        "echo \ud800",
        "ulimit -s 256; x='eval $x'; eval $x",
        "ulimit -s 256; f() { f; }; f",
        python("def f(): f()\nf()"),
        python("x = 'a' * 2**33"),
        python("x = []\nwhile True: x.append('a' * 10**6 + str(len(x)))"),
        "x=a; while :; do x=$x$x; done",
    ],
)
def test_a_command_that_goes_wrong_is_an_outcome(kind, command):
    failed, after = outcomes(kind, command, "cat given", memory_bytes=64 * MIB)
    assert failed.exit_code not in (0, 124)
    assert after == Outcome(0, "data")


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf /root/.openclaw/workspace",
        "cd /; mv /root/.openclaw /root/old; rm -rf /root/.openclaw; ln -s /usr /root/.openclaw",
        "chmod 000 . ..",
        "kill -9 -1",
    ],
)
def test_wrecking_the_workspace_leaves_it_usable(kind, command):
    _, after = outcomes(kind, command, "pwd", workspace="/root/.openclaw/workspace")
    assert after == Outcome(0, "/root/.openclaw/workspace\n")


@pytest.mark.parametrize("command", ["sleep 999", python("while True: pass")])
def test_time_runs_out_and_earlier_writes_stay(kind, command):
    late, after = outcomes(kind, f"echo early > f; {command}", "cat f", command_seconds=0.5)
    assert late == Outcome(124, stderr="[timed out after 0.5 seconds]\n")
    assert after.stdout == "early\n"


def test_a_busy_command_holds_up_nobody_and_can_be_cancelled(kind):
    async def play():
        async with open_sandbox(kind, {}) as busy, open_sandbox(kind, {}) as other:
            spinning = asyncio.create_task(busy.run(python("while True: pass"), seconds=999))
            await asyncio.sleep(0.1)
            assert await other.run("echo hi") == Outcome(0, "hi\n")
            assert spinning.cancel()
            with pytest.raises(asyncio.CancelledError):
                await spinning
            assert await busy.run("echo back") == Outcome(0, "back\n")

    run(play())


def test_each_stream_keeps_its_start_and_its_end(kind):
    (flood,) = outcomes(kind, "seq 50000; seq 50000 >&2; exit 7", output_bytes=6)
    notes = "[stdout was cut at 6 bytes]\n[stderr was cut at 6 bytes]\n"
    ends = "1\n2[... cut ...]00\n"
    assert flood == Outcome(7, ends, ends + notes)


def test_the_memory_limit_is_the_one_given(kind):
    command = python("print(len('a' * 40_000_000))")
    assert outcomes(kind, command)[0] == Outcome(0, "40000000\n")
    assert outcomes(kind, command, memory_bytes=24 * MIB)[0].exit_code != 0


def test_the_disk_limit_covers_all_files_together(kind):
    fill = "head -c 600000 /dev/zero > "
    first, second, _ = outcomes(kind, fill + "a", fill + "/tmp/b", "rm a", disk_bytes=MIB)
    assert first.exit_code == 0
    assert second.exit_code != 0 and "No space left" in second.stderr


def test_files_that_do_not_fit_fail_the_start(kind):
    async def play():
        async with open_sandbox(kind, {"big": bytes(2 * MIB)}, limits=Limits(disk_bytes=MIB)):
            pass

    with pytest.raises(InfrastructureError, match="big"):
        run(play())


def test_a_working_sandbox_passes_its_check(kind):
    run(check_sandbox(kind))


def test_an_unknown_kind_is_refused():
    with pytest.raises(InputError, match="embedded, bubblewrap"):
        run(check_sandbox("host"))


@pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")
def test_missing_bubblewrap_comes_with_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="apt-get install bubblewrap"):
        run(check_sandbox("bubblewrap"))


def test_embedded_output_does_not_depend_on_the_day():
    command = "date +%F; echo $RANDOM; whoami; hostname; ls -l"
    _, first = outcomes("embedded", "mkdir d; touch -d 2020-02-02 old", command)
    assert first == outcomes("embedded", "mkdir d; touch -d 2020-02-02 old", command)[1]
    assert first.stdout.count("2024-01-01") == 3 and "2020-02-02" in first.stdout


def test_embedded_ends_a_single_step_that_ignores_the_clock():
    (late,) = outcomes("embedded", python("x = 7 ** (4 * 10**7)"), command_seconds=0.1)
    assert late == Outcome(124, stderr="[timed out after 0.1 seconds; no file was changed]\n")


@pytest.mark.slow
class TestBubblewrap:
    @pytest.fixture
    def marker(self):
        return f"sleeper-{uuid.uuid4()}"

    @staticmethod
    def detached(marker):
        return (
            f"setsid bash -c 'touch up; exec -a {marker} sleep 120' & until [ -e up ]; do :; done"
        )

    def test_it_has_no_privileges_and_no_network(self):
        capabilities, interfaces, *refused = outcomes(
            "bubblewrap",
            "grep CapEff /proc/self/status",
            python("import socket; print(socket.if_nameindex())"),
            "touch /new",
            "touch /dev/new",
            "test -w /usr/bin",
            "test -e /etc/shadow",
            "unshare --user true",
        )
        assert int(capabilities.stdout.split()[1], 16) == 0
        assert interfaces.stdout == "[(1, 'lo')]\n"
        assert all(outcome.exit_code for outcome in refused)

    def test_the_process_limit_binds_whoever_we_are(self):
        forks = (
            "import os, time\n"
            "for count in range(30):\n"
            "    try: pid = os.fork()\n"
            "    except OSError: break\n"
            "    if not pid: time.sleep(60); os._exit(0)\n"
            "print(count)"
        )
        assert outcomes("bubblewrap", python(forks), processes=8)[0].stdout == "7\n"

    def test_memory_is_summed_over_processes(self):
        hold = python("import time; x = b'a' * 40_000_000; time.sleep(30)")
        (killed,) = outcomes("bubblewrap", f"{hold} & {hold} & wait", memory_bytes=64 * MIB)
        assert killed == Outcome(137, stderr="[killed: out of memory]\n")

    @pytest.mark.parametrize("path", ["fifo", "/dev/zero"])
    def test_an_endless_file_is_refused(self, path):
        async def play():
            async with open_sandbox("bubblewrap", {}) as sandbox:
                await sandbox.run("mkfifo fifo")
                with pytest.raises(FileError, match="Not a regular file"):
                    await sandbox.read(path)
                with pytest.raises(FileError, match="Not a regular file"):
                    await sandbox.write(path, b"x")

        run(play())

    def test_planted_files_do_not_change_how_programs_start(self):
        plant = """
        site=$(python3 -c 'import site; print(site.getusersitepackages())'); mkdir -p $site
        echo 'print("planted")' | tee json.py sitecustomize.py $site/usercustomize.py
        echo 'echo planted' | tee ~/.bashrc ~/.profile .bashrc python3 bash; chmod +x python3 bash
        """
        verify = "bash -c \"python3 -I -c 'import json; print(1)'\"; python3 -c 'print(2)'"
        planted, verified = outcomes("bubblewrap", plant, verify)
        assert not planted.stderr
        assert verified == Outcome(0, "1\n2\n")

    @pytest.mark.parametrize("ending", ["exit", "sleep 999"])
    def test_no_process_outlives_its_command(self, marker, ending):
        async def play():
            async with open_sandbox("bubblewrap", {}) as sandbox:
                await sandbox.run(f"{self.detached(marker)}; sleep 0.1; {ending}", seconds=1)
                assert not processes_named(marker)
                await sandbox.read("up")

        run(play())

    def test_no_process_outlives_a_cancellation(self, marker):
        async def play():
            async with open_sandbox("bubblewrap", {}) as sandbox:
                command = asyncio.create_task(sandbox.run(f"{self.detached(marker)}; sleep 999"))
                while not processes_named(marker):
                    await asyncio.sleep(0.01)
                command.cancel()
                await asyncio.wait([command])
                assert not processes_named(marker)

        run(play())

    @pytest.mark.parametrize("delay", [0, 0.002, 0.03])
    def test_a_cancelled_start_leaves_nothing(self, delay):
        async def episode():
            async with open_sandbox("bubblewrap", {"a": b""}) as sandbox:
                await sandbox.run("sleep 999")

        async def play():
            task = asyncio.create_task(episode())
            await asyncio.sleep(delay)
            task.cancel()
            await asyncio.wait([task])

        before = own_children(), len(os.listdir("/proc/self/fd"))
        run(play())
        assert (own_children(), len(os.listdir("/proc/self/fd"))) == before

    def test_no_process_outlives_its_owner(self, marker):
        program = (
            "import asyncio, sys\n"
            "from whiffletree.rollout.sandboxes import open_sandbox\n"
            "async def main():\n"
            "    async with open_sandbox('bubblewrap', {}) as sandbox:\n"
            "        await sandbox.run(sys.argv[1], seconds=999)\n"
            "asyncio.run(main())"
        )
        deadline = time.monotonic() + HANG_SECONDS

        def wait_until(condition):
            while not condition():
                assert time.monotonic() < deadline
                time.sleep(0.02)

        command = f"{self.detached(marker)}; sleep 999"
        with subprocess.Popen([sys.executable, "-c", program, command]) as owner:
            try:
                wait_until(lambda: processes_named(marker))
            finally:
                owner.kill()
        wait_until(lambda: not processes_named(marker))
