"""The launcher, with the fake installed in SGLang's place."""

import asyncio
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from fake_sglang import install_as_sglang
from sglang_support import check, in_a_loop, publish, request, until, write_versions

from whiffletree.proxy.errors import InfrastructureError, InputError
from whiffletree.proxy.sglang import Needs, SGLangConfig, open_fleet
from whiffletree.proxy.sglang.experts import Experts
from whiffletree.proxy.sglang.models import check_servable, model_arguments

DRIVER = """
import asyncio, pathlib, sys
from whiffletree.proxy.sglang import Needs, SGLangConfig, open_fleet

async def main(model, logs):
    servers = SGLangConfig(sglang_gpus="0", sglang_python=sys.executable)
    async with open_fleet(servers, model, Needs(max_context=64), logs):
        print("ready", flush=True)
        await asyncio.Event().wait()

asyncio.run(main(*map(pathlib.Path, sys.argv[1:])))
"""


@pytest.fixture
def versions(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(install_as_sglang(tmp_path / "site")))
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY", raising=False)
    monkeypatch.setattr("whiffletree.proxy.sglang.server.RETRY_SECONDS", 0.02)
    return write_versions(tmp_path, 2)


def launching(versions, logs, **flags):
    servers = SGLangConfig(**{"sglang_gpus": "0", "sglang_python": sys.executable} | flags)
    return open_fleet(servers, versions[0].folder, Needs(max_context=64, publishes=True), logs)


def starts(log):
    """For each: the server's process, its worker's, and its GPUs."""
    found = re.findall(r"pids (\d+) (\d+) gpus (.*)", log.read_text())
    return [(int(server), int(worker), gpus) for server, worker, gpus in found]


def gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


@pytest.mark.slow
@in_a_loop
async def test_servers_get_their_gpus_and_a_dead_one_returns_with_the_weights(versions, tmp_path):
    logs = [tmp_path / "logs" / f"sglang-{number}.log" for number in range(2)]
    async with launching(versions, logs[0].parent, sglang_gpus="4,5,6,7", sglang_tensor=2) as fleet:
        assert (await publish(fleet, versions, 1)).servers == 2
        [(server, worker, gpus)], [(_, _, others)] = map(starts, logs)
        assert (gpus, others) == ("4,5", "6,7")
        environment = Path(f"/proc/{server}/environ").read_text()
        key = re.search(r"SGLANG_ADMIN_API_KEY=(\w+)", environment)[1]
        assert key not in Path(f"/proc/{server}/cmdline").read_text() + repr(fleet.view())

        before = fleet.view().servers
        os.kill(server, signal.SIGKILL)
        await until(lambda: len(fleet.view().servers) == 2 and fleet.view().servers != before)
        assert gone(worker) and len(starts(logs[0])) == 2
        for asked in (request(2, [first, 1]) for first in range(8)):
            assert check(asked, await fleet.sample(asked), versions) == [1]
    await until(lambda: all(gone(pid) for log in logs for each in starts(log) for pid in each[:2]))


@pytest.mark.slow
@in_a_loop
async def test_no_server_outlives_a_run_that_is_killed(versions, tmp_path):
    driver = await asyncio.create_subprocess_exec(
        sys.executable, "-c", DRIVER, versions[0].folder, tmp_path, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await driver.stdout.readline() == b"ready\n"
        [(server, worker, _)] = starts(tmp_path / "sglang-0.log")
        assert not gone(server) and not gone(worker)
    finally:
        driver.kill()
        await driver.wait()
    await until(lambda: gone(server) and gone(worker))


@in_a_loop
async def test_a_server_gets_the_runs_type_and_targets_and_records_routes(versions, tmp_path):
    servers = SGLangConfig(sglang_gpus="0", sglang_python=sys.executable)
    needs = Needs(max_context=64, routes=True, lora_rank=4, lora_targets=("q_proj", "v_proj"))
    async with open_fleet(servers, versions[0].folder, needs, tmp_path) as fleet:
        assert any((await fleet.sample(request())).routes)
    assert "dtype bfloat16 targets ['q_proj', 'v_proj']" in (tmp_path / "sglang-0.log").read_text()


@in_a_loop
async def test_a_server_that_cannot_start_is_reported_in_its_own_words(versions, tmp_path):
    with pytest.raises(InfrastructureError, match=r"sglang-0.log: .*arguments: --x \$\(true\) a;b"):
        async with launching(versions, tmp_path, sglang_arguments="--x $(true) 'a;b'"):
            pass
    with pytest.raises(InputError, match="--sglang_python=/no/python: no such program"):
        async with launching(versions, tmp_path, sglang_python="/no/python"):
            pass


def amend(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@in_a_loop
async def test_a_quantised_model_is_launched_so_that_it_takes_trained_weights(versions, tmp_path):
    amend(versions[0].folder, quantization_config={"quant_method": "mxfp4"})
    async with launching(versions, tmp_path) as fleet:
        await publish(fleet, versions, 1)
        asked = request()
        assert check(asked, await fleet.sample(asked), versions) == [1]
    for needs in Needs(max_context=64), Needs(max_context=64, publishes=True, lora_rank=4):
        with model_arguments(versions[0].folder, needs) as words:
            assert words == ["--model-path", str(versions[0].folder)]


def test_gemmas_routes_are_recorded_under_sglangs_name_for_their_number(tmp_path):
    text = {"num_hidden_layers": 2, "top_k_experts": 3, "num_experts": 8}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    assert Experts.read(tmp_path) == Experts(2, (0, 1), 3, 8)
    with model_arguments(tmp_path, Needs(max_context=64, routes=True)) as words:
        override = words[words.index("--json-model-override-args") + 1]
    assert json.loads(override) == {"text_config": {"num_experts_per_tok": 3}}


@pytest.mark.parametrize(
    ("config", "targets", "named"),
    [
        ({"model_type": "gemma4"}, "o_proj", "gemma4 .* on o_proj; train all the weights"),
        ({"model_type": "smollm3"}, "o_proj", "smollm3 .* on o_proj; train all the weights"),
        ({"model_type": "qwen3_5_moe"}, "down_proj o_proj", "on down_proj; give .*=q_proj,k_"),
        ({"model_type": "qwen3_5_text"}, "q_proj v_proj", "on q_proj, v_proj; give .*=o_proj,"),
        ({"model_type": "mistral", "sliding_window": 63}, "", "sliding window; give at most 63"),
    ],
)
@in_a_loop
async def test_what_sglang_would_get_wrong_is_refused_before_any_launch(
    versions, tmp_path, config, targets, named
):
    amend(versions[0].folder, **config)
    servers = SGLangConfig(sglang_gpus="0", sglang_python="/no/python")
    needs = Needs(max_context=64, lora_rank=4 * bool(targets), lora_targets=tuple(targets.split()))
    with pytest.raises(InputError, match=named):
        async with open_fleet(servers, versions[0].folder, needs, tmp_path):
            pass
    check_servable(config, Needs(max_context=63))
