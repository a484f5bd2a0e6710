"""Several fake servers, some of which die, lag or lack something."""

import asyncio
import contextlib

import msgspec
import numpy as np
import pytest
from fake_sglang import FakeSGLang
from numpy_model import RANK, Model, write_adapter
from sglang_support import (
    PROMPT,
    Version,
    check,
    fleet_of,
    in_a_loop,
    publish,
    request,
    until,
    write_versions,
)

from whiffletree.proxy.errors import InfrastructureError, InputError
from whiffletree.proxy.sglang import Follower, Needs, Probe, SGLangConfig, View
from whiffletree.proxy.sglang.experts import Experts, UnusableRoutes
from whiffletree.proxy.sglang.models import check_servable
from whiffletree.proxy.sglang.probe import ProbeResult
from whiffletree.proxy.sglang.routing import Router

CONTROL = (
    *("/health", "/model_info", "/server_info", "/abort_request", "/flush_cache"),
    *("/pause_generation", "/continue_generation", "/update_weight_version"),
    "/update_weights_from_disk",
)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return write_versions(tmp_path_factory.mktemp("versions"))


@pytest.fixture
def start(versions, monkeypatch):
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY", raising=False)
    monkeypatch.setattr("whiffletree.proxy.sglang.server.RETRY_SECONDS", 0.02)
    with contextlib.ExitStack() as stack:
        yield lambda **switches: stack.enter_context(FakeSGLang(versions[0].folder, **switches))


def budgets(server, prompt=PROMPT):
    asked = [each for each in server.bodies("/generate") if each["input_ids"][:4] == prompt[:4]]
    return [each["sampling_params"]["max_new_tokens"] for each in asked]


@in_a_loop
async def test_sampling_needs_only_generate_with_ids_and_their_log_probs(start, versions):
    fields = ("weight_version", "weight_versions", "finish_reason", "input_token_logprobs")
    server = start(lacks=(*CONTROL, *fields))
    async with fleet_of(server) as fleet:
        assert check(request(), await fleet.sample(request()), versions) == [0]
    sampling = server.bodies("/generate")[-1]["sampling_params"]
    assert (sampling["top_p"], sampling["top_k"], sampling["repetition_penalty"]) == (1, -1, 1)
    assert len({len(each["rid"]) for each in server.bodies("/generate")}) == 1


@pytest.mark.parametrize(
    ("switches", "needs", "named"),
    [
        ({"lacks": ("output_token_logprobs",)}, {}, "no output_token_logprobs"),
        ({"lacks": ("/generate",)}, {}, "/generate gave 404"),
        ({"lacks": ("routed_experts",)}, {"routes": True}, "--enable-return-routed-experts"),
        ({"records_routes": False}, {"routes": True}, "all zero; .* --moe-runner-backend triton"),
        ({"lacks": ("output_top_logprobs",)}, None, "no output_top_logprobs"),
        ({"lacks": ("/update_weights_from_disk",)}, None, "no /update_weights_from_disk"),
        ({"lacks": ("weight_version", "input_token_logprobs")}, None, "weight_version; .* input_"),
        ({"ignores_temperature": True}, None, "ignore the temperature"),
        ({"release": "1.0"}, None, "403: .* SGLANG_ADMIN_API_KEY"),
        ({"admin_key": "other"}, None, "401: .* SGLANG_ADMIN_API_KEY"),
        ({"max_lora_rank": 2}, {"publishes": True, "lora_rank": 4}, "--max-lora-rank 4"),
    ],
)
@in_a_loop
async def test_the_start_up_probe_names_what_a_server_lacks(start, switches, needs, named):
    lacking = start(**switches)
    with pytest.raises(InputError, match=f"^{lacking.url}: .*{named}"):
        async with fleet_of(lacking, **{"publishes": True} if needs is None else needs):
            pass


@pytest.mark.parametrize(
    ("switches", "named"),
    [
        ({"lacks": ("output_token_logprobs",)}, "no output_token_logprobs"),
        ({"lacks": ("routed_experts",)}, "no routed_experts"),
        ({"lacks": ("weight_version", "weight_versions")}, "no weight_version"),
        ({"records_routes": False}, "routed_experts that are all zero"),
    ],
)
@in_a_loop
async def test_what_a_reply_lacks_later_in_a_run_is_named_too(start, versions, switches, named):
    server, settings = start(), {"sglang_wait_seconds": 0.1}
    async with fleet_of(server, publishes=True, routes=True, settings=settings) as fleet:
        await publish(fleet, versions, 0)
        vars(server).update(switches)
        with pytest.raises(InfrastructureError, match=named):
            await fleet.sample(request())
        server.lacks = ("input_token_logprobs",)
        with pytest.raises(InfrastructureError, match="no input_token_logprobs"):
            await publish(fleet, versions, 1)


@in_a_loop
async def test_weights_left_by_a_training_run_are_not_scored_as_the_models(start, versions):
    server = start()
    async with fleet_of(server, publishes=True) as fleet:
        await publish(fleet, versions, 1)
    with pytest.raises(InputError, match="weights that a training run gave it"):
        async with fleet_of(server):
            pass
    server.restart()
    async with fleet_of(server) as fleet:
        assert check(request(), await fleet.sample(request()), versions) == [0]


@in_a_loop
async def test_a_run_starts_if_any_server_answers_and_the_others_join_later(start):
    up, late = start(), start()
    late.die()
    with pytest.raises(InputError, match=f"no server answers; {late.url}"):
        async with fleet_of(late):
            pass
    async with fleet_of(up, late) as fleet:
        assert list(fleet.view().servers) == [up.url]
        late.restart()
        await until(lambda: late.url in fleet.view().servers)


@in_a_loop
async def test_a_request_aborted_at_60_of_100_asks_for_40_more(start):
    server = start(aborts_after=60, load=lambda folder: lambda ids: np.log([0.5, 0.5]))
    async with fleet_of(server) as fleet:
        assert len((await fleet.sample(request(100))).ids) == 100
        assert budgets(server) == [100, 40]
        server.aborts_after = 0
        with pytest.raises(InfrastructureError, match="times in a row"):
            await fleet.sample(request())


@pytest.mark.parametrize("deterministic", [False, True])
@in_a_loop
async def test_seeds_go_only_to_a_server_that_would_otherwise_repeat_itself(start, deterministic):
    server = start(deterministic=deterministic)
    async with fleet_of(server) as fleet:
        one, again, two = [(await fleet.sample(request(seed=seed))).ids for seed in (1, 1, 2)]
    assert one != two and (one == again) == deterministic
    assert ("sampling_seed" in server.bodies("/generate")[-1]["sampling_params"]) == deterministic
    async with fleet_of(server, settings={"sglang_seeds": True}) as fleet:
        await fleet.sample(request(seed=9))
    assert server.bodies("/generate")[-1]["sampling_params"]["sampling_seed"] == 9


@in_a_loop
async def test_requests_move_off_a_dead_server_and_return_to_it(start, versions):
    dying, steady = start(lacks=CONTROL), start(lacks=CONTROL)
    asked = [request(3, [first, 2, 3]) for first in range(24)]
    async with fleet_of(dying, steady) as fleet:
        dying.dies_after = 5
        samples = await asyncio.gather(*map(fleet.sample, asked))
        assert dying.dies_after is None
        for each, sample in zip(asked, samples, strict=True):
            check(each, sample, versions)
        dying.restart()
        steady.die()
        assert len((await fleet.sample(asked[0])).ids) == 3


@in_a_loop
async def test_a_server_that_hangs_is_left_after_the_request_timeout(start):
    servers = start(), start()
    async with fleet_of(*servers, settings={"sglang_request_seconds": 1}) as fleet:
        await fleet.sample(request())
        [home] = [each for each in servers if budgets(each)]
        home.stalls_after = 0
        assert len((await fleet.sample(request())).ids) == 6


@in_a_loop
async def test_sampling_and_publishing_fail_once_no_server_is_left_for_a_while(start, versions):
    server = start()
    async with fleet_of(server, publishes=True, settings={"sglang_wait_seconds": 0.1}) as fleet:
        with pytest.raises(InfrastructureError, match="no weights have been published"):
            await fleet.sample(request())
        await publish(fleet, versions, 0)
        server.die()
        with pytest.raises(InfrastructureError, match=f"no sampler server .* {server.url}"):
            await fleet.sample(request())
        with pytest.raises(InfrastructureError, match=f"took version 1; {server.url}"):
            await publish(fleet, versions, 1)


@in_a_loop
async def test_a_request_that_no_server_accepts_fails_alone(start):
    server = start(context=600)
    async with fleet_of(server) as fleet:
        with pytest.raises(InfrastructureError, match=r"tries failed; .* 400"):
            await fleet.sample(request(700))
        assert len((await fleet.sample(request())).ids) == 6


@in_a_loop
async def test_a_restart_between_two_requests_gives_no_token_of_the_base_weights(start, versions):
    server = start()
    async with fleet_of(server, publishes=True) as fleet:
        await publish(fleet, versions, 1)
        await fleet.sample(request())
        server.restart()
        assert check(request(), await fleet.sample(request()), versions) == [1]


@in_a_loop
async def test_a_restarted_server_gets_its_adapter_back(start, tmp_path):
    server, folder = start(max_lora_rank=RANK), write_adapter(tmp_path / "adapter", 0)
    adapter = Version(folder, Model(server.folder, folder))
    async with fleet_of(server, publishes=True, lora_rank=RANK) as fleet:
        await fleet.publish(folder, 5, adapter.probe, adapter=True)
        server.restart()
        assert check(request(), await fleet.sample(request()), {5: adapter}) == [5]
    assert not any(server.bodies("/update_weights_from_disk"))


@in_a_loop
async def test_a_server_that_missed_an_update_comes_back_with_it(start, versions):
    steady, absent = start(), start()
    async with fleet_of(steady, absent, publishes=True) as fleet:
        await publish(fleet, versions, 0)
        absent.die()
        assert (await publish(fleet, versions, 1)).servers == 1
        steady.die()
        absent.restart()
        assert check(request(), await fleet.sample(request()), versions) == [1]
        absent.die()
        waiting = asyncio.create_task(publish(fleet, versions, 2))
        await until(lambda: not fleet.view().servers)
        steady.restart()
        assert (await waiting).servers == 1


@in_a_loop
async def test_a_server_that_silently_keeps_its_weights_is_taken_out(start, versions):
    honest, stuck = start(), start()
    asked = [request(2, [first, 2, 3]) for first in range(12)]
    async with fleet_of(honest, stuck, publishes=True) as fleet:
        await publish(fleet, versions, 0)
        async with Follower(fleet.view()) as follower:
            stuck.ignores_updates = True
            assert (await publish(fleet, versions, 1)).servers == 1
            assert list(fleet.view().servers) == [honest.url]
            running = asyncio.gather(*map(follower.sample, asked))
            await until(lambda: any(budgets(stuck, each.prompt_ids) for each in asked))
            follower.update(msgspec.json.decode(msgspec.json.encode(fleet.view()), type=View))
            for each, sample in zip(asked, await running, strict=True):
                assert check(each, sample, versions) == [1]


@in_a_loop
async def test_a_refused_flush_is_retried_and_then_reported_with_no_new_version(start, versions):
    server = start()
    async with fleet_of(server, publishes=True) as fleet:
        server.flushes_to_refuse = 3
        await publish(fleet, versions, 0)
        await fleet.sample(request())
        server.flushes_to_refuse = 5
        with pytest.raises(InfrastructureError, match="refused 5 times to flush"):
            await publish(fleet, versions, 1)
        assert 1 not in fleet.view().verdicts.values()
        assert check(request(), await fleet.sample(request()), versions) == [0]


@in_a_loop
async def test_a_folder_that_a_server_cannot_read_is_reported(start, versions, tmp_path):
    async with fleet_of(start(), publishes=True) as fleet:
        with pytest.raises(InfrastructureError, match=r"Cannot find any model weights .*elsewhere"):
            await fleet.publish(tmp_path / "elsewhere", 0, versions[0].probe)


@in_a_loop
async def test_a_cancelled_update_leaves_the_last_version_in_service(start, versions):
    server = start()
    async with fleet_of(server, publishes=True) as fleet:
        await publish(fleet, versions, 0)
        server.flushes_to_refuse = 4
        publishing = asyncio.create_task(publish(fleet, versions, 1))
        while server.flushes_to_refuse == 4:
            await asyncio.sleep(0)
        publishing.cancel()
        await asyncio.wait([publishing])
        assert check(request(), await fleet.sample(request()), versions) == [0]


@in_a_loop
async def test_a_server_without_spans_still_versions_every_token(start, versions):
    server = start(lacks=("weight_versions",))
    async with fleet_of(server, publishes=True) as fleet:
        await publish(fleet, versions, 0)
        server.stalls_after, before = 2, server.sampled
        running = asyncio.create_task(fleet.sample(request()))
        await until(lambda: server.sampled == before + 2)
        await publish(fleet, versions, 1)
        assert check(request(), await running, versions) == [0, 1]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@in_a_loop
async def test_every_token_is_true_to_its_version_whatever_breaks(start, versions, seed):
    rng, servers = np.random.default_rng(seed), [start(token_delay=0.002) for _ in range(3)]
    by_number = {number: versions[number % 3] for number in range(7)}
    seen, confirmed = set(), 0

    async def keep_sampling(sampler, first):
        while 6 not in seen:
            asked, least = request(8, [first, 2, 3, 4]), confirmed if sampler is fleet else 0
            numbers = check(asked, await sampler.sample(asked), by_number)
            assert min(numbers) >= least
            seen.update(numbers)

    async def relay():
        async for view in fleet.views():
            await asyncio.sleep(0.002)
            follower.update(view)

    async with fleet_of(*servers, publishes=True) as fleet, Follower(fleet.view()) as follower:
        relaying = asyncio.create_task(relay())
        sampling = asyncio.gather(*(keep_sampling((fleet, follower)[n % 2], n) for n in range(6)))
        for number in by_number:
            victim = servers[rng.integers(1, 3)]
            victim.ignores_updates = rng.random() < 0.4
            victim.flushes_to_refuse = rng.choice([0, 2, 9])
            await publish(fleet, by_number, number)
            confirmed = number
            if rng.random() < 0.5:
                await asyncio.to_thread(victim.restart)
            await until(lambda: confirmed in seen or sampling.done())  # noqa: B023
        await sampling
        relaying.cancel()


def test_episodes_stay_with_their_group_and_groups_spread_despite_one_preamble():
    rng, router, loads = np.random.default_rng(0), Router(), dict.fromkeys("abcd", 0)
    preamble, episodes = rng.integers(999, size=2000).tolist(), []
    for _ in range(8):
        opening = preamble + rng.integers(999, size=5).tolist()
        home = router.choose(opening, loads)
        for _ in range(8):
            assert router.choose(opening, loads) == home
            loads[home] += 1
            episodes.append((opening, home))
    assert set(loads.values()) == {16}
    for ids, home in episodes:
        for _ in range(3):
            ids = ids + rng.integers(999, size=rng.integers(1, 200)).tolist()
            assert router.choose(ids, {url: rng.integers(8, 24) for url in loads}) == home


def test_one_large_group_spills_over_and_a_missing_home_is_replaced():
    router, loads = Router(), dict.fromkeys("abcd", 0)
    for _ in range(256):
        loads[router.choose(PROMPT, loads)] += 1
    assert min(loads.values()) > 32
    assert router.choose([*PROMPT, 1], {"e": 100}) == "e"


def test_bfloat16_noise_raises_no_alarm_yet_a_server_that_stands_still_is_caught():
    rng, ids = np.random.default_rng(0), list(range(65))

    def noisy():
        return (rng.standard_t(5, 64) * 0.02 - 3).tolist()

    for _ in range(300):
        last, probe = ProbeResult(Probe(ids, noisy(), 1.0), noisy()), Probe(ids, noisy(), 1.0)
        assert ProbeResult(probe, noisy()).objection([last.probe], last) is None
        assert ProbeResult(probe, last.logprobs).objection([last.probe], last)
    assert ProbeResult(Probe([1, 2], [float("nan")], 1.0), [-1.0]).objection([], None)


def test_a_few_tokens_far_off_raise_no_alarm_in_1000_updates_yet_damage_is_caught():
    """The noise has the size and the tails of SmolLM2's in bfloat16, and the damage a layer's."""
    rng, ids, earlier, last, largest = np.random.default_rng(0), list(range(64)), [], None, []
    exact = rng.uniform(-9, 0, 63)

    def rounded(logprobs):
        return (logprobs + rng.standard_t(3, 63) * 0.03).tolist()

    for _ in range(1000):
        probe = Probe(ids, rounded(exact := exact + rng.normal(0, 0.003, 63)), 0.5)
        reading = ProbeResult(probe, rounded(exact))
        assert reading.objection(earlier, last) is None
        damaged = ProbeResult(probe, rounded(exact + rng.laplace(0, 0.5, 63)))
        assert "past the tolerance" in damaged.objection(earlier, last)
        earlier, last = [*earlier[:1], *earlier[1:][-1:], probe], reading
        largest.append(np.abs(np.subtract(reading.logprobs, probe.logprobs)).max())
    assert sum(each > 0.5 for each in largest) > 10
    assert ProbeResult(probe, [-np.inf, *probe.logprobs[1:]]).objection([], None)


@pytest.mark.parametrize(
    ("choices", "spoil", "named"),
    [
        (2, lambda rows: rows * 0, "all zero"),
        (1, lambda rows: rows * 0, "all zero"),
        (2, lambda rows: np.where(np.arange(40)[:, None, None] == 39, 0, rows), "expert twice"),
        (2, lambda rows: rows - 1, "outside the model's 8 experts"),
        (2, lambda rows: rows + 2**16, "outside the model's 8 experts"),
        (2, lambda rows: rows[1:], "do not fit 40 tokens"),
    ],
)
def test_routes_that_no_router_can_give_are_refused(choices, spoil, named):
    experts = Experts(layers=2, routed_layers=(0, 1), choices=choices, count=8)
    rows = np.random.default_rng(0).random((40, 2, 8)).argsort()[..., :choices]
    assert experts.routes(rows.astype("<i4").tobytes(), 40) == rows.astype("<u2").tobytes()
    with pytest.raises(UnusableRoutes, match=named):
        experts.routes(spoil(rows).astype("<i4").tobytes(), 40)


@pytest.mark.parametrize(
    ("targets", "named"),
    [
        ("in_proj k_proj out_proj q_proj v_proj w1", "out_proj, w1; give .*=k_proj,q_proj,v_proj,"),
        ("o_proj q_proj", "q_proj only together with v_proj"),
        ("k_proj", "k_proj only together with q_proj and v_proj"),
        ("down_proj up_proj", "up_proj only together with gate_proj"),
    ],
)
def test_an_adapter_that_sglang_cannot_load_is_refused_before_any_launch(targets, named):
    with pytest.raises(InputError, match=f"^--lora_targets: .*{named}"):
        check_servable({}, Needs(max_context=64, lora_rank=4, lora_targets=tuple(targets.split())))


def test_routes_leave_out_the_layers_that_have_no_experts(tmp_path):
    config = {"num_hidden_layers": 6, "num_experts_per_tok": 2, "decoder_sparse_step": 2}
    config["num_experts"] = 12
    (tmp_path / "config.json").write_bytes(msgspec.json.encode(config | {"mlp_only_layers": [3]}))
    routes = Experts.read(tmp_path).routes(np.arange(12, dtype="<i4").tobytes(), tokens=1)
    assert np.frombuffer(routes, "<u2").tolist() == [2, 3, 10, 11]


def test_addresses_and_gpus_are_read_as_people_type_them():
    typed = " node1:30000, http://node2:30000/ ,https://node3/v1,node1:30000,\r\n"
    expected = ["http://node1:30000", "http://node2:30000", "https://node3"]
    assert SGLangConfig(sglang_urls=typed).urls() == expected
    assert SGLangConfig(sglang_gpus="0, 1,2,3,", sglang_tensor=2).gpu_groups() == ["0,1", "2,3"]
    assert SGLangConfig(sglang_gpus="0").wanted and not SGLangConfig(sglang_urls=" ").wanted


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"sglang_urls": "ftp://node"}, "not an address"),
        ({"sglang_urls": "node:port"}, "not an address"),
        ({"sglang_urls": "http://me:hush@node"}, "cannot hold a password"),
        ({"sglang_gpus": "0-3"}, "expected GPU numbers"),
        ({"sglang_gpus": "0,0"}, "named twice"),
        ({"sglang_gpus": "0,1,2", "sglang_tensor": 2}, "do not divide"),
        ({"sglang_arguments": "--dtype 'half"}, "no closing quotation"),
        ({"sglang_arguments": "--admin-api-key=hush"}, "goes in SGLANG_ADMIN_API_KEY"),
        ({"sglang_arguments": "--port 1"}, "sets --port itself"),
    ],
)
def test_an_unusable_flag_is_refused_with_its_cause(flags, named):
    with pytest.raises(InputError, match=f"^--sglang_.*{named}") as refusal:
        SGLangConfig(**flags)
    assert "hush" not in str(refusal.value)
