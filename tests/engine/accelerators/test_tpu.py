"""Compilations for TPUs. They need libtpu and no TPU; .ci/run gives them no network either."""

import importlib.util
import json
import os

import jax
import jax.numpy as jnp
import pytest
from chips import DENSE, MOE
from support import whiffletree

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.jobs.plan import plan
from whiffletree.engine.kernels.tree_attention import tree_attention
from whiffletree.engine.parallel.mesh import make_mesh, sharding
from whiffletree.engine.parallel.topologies import devices_of
from whiffletree.proxy.errors import InputError
from whiffletree.tools.flags import parse

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed"),
]


def planned(architecture, topology, *flags):
    return plan(parse(TrainConfig, ["--max_context=512", *flags]), architecture, topology)


def reported(preset, topology):
    done = whiffletree("plan", f"--config={preset}", f"--topology={topology}", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_ppo_step_compiles_with_its_critic_and_reference():
    flags = "--mesh=sequence=2,tensor=2", "--algorithm=ppo", "--kl_weight=0.1"
    found = planned(DENSE, "v5e:2x2", *flags)
    assert (found.fits, found.attention, found.advice) == (True, "tpu", [])
    assert [each.name for each in found.programs] == [
        *("policy forward", "policy gradient", "policy update"),
        *("critic gradient", "critic update"),
    ]
    assert found.programs[1].collectives["all-to-all"] > 0


def test_a_moe_step_costs_the_flops_of_the_chosen_experts_alone():
    # With one layer and one chunk of logits, no loop runs twice, so the compiler's count is whole.
    found = planned(MOE, "v5e:1x1", "--remat=false")
    # The experts' products are computed again in the backward pass; all 32 would cost 8 times.
    assert 0.9 < found.programs[0].compiler_flops / found.flops_per_pack < 1.5


def test_a_moe_step_compiles_with_its_experts_spread_over_chips():
    found = planned(MOE, "v6e:2x2", "--mesh=fsdp=2,expert=2")
    assert found.fits
    assert found.programs[0].collectives["all-to-all"] > 0


def test_attention_over_256k_tokens_compiles_in_memory_that_grows_linearly():
    mesh, tokens = make_mesh("", devices_of("v5e:1x1")), 2**18
    x = jax.ShapeDtypeStruct((1, tokens, 1, 128), jnp.bfloat16, sharding=sharding(mesh))
    ends = jax.ShapeDtypeStruct((1, tokens), jnp.int32, sharding=sharding(mesh))
    gradient = jax.grad(lambda x, ends: tree_attention(x, x, x, ends, mesh=mesh, path="tpu").sum())
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = jax.jit(gradient).lower(x, ends).compile()
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') == 3
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 2 * x.size


@pytest.mark.parametrize("topology", ["v9:2x2", "v5e:3x3"])
def test_a_slice_that_does_not_exist_is_refused(topology):
    with pytest.raises(InputError, match=f"--topology={topology}: "):
        devices_of(topology)


def test_the_30b_preset_does_not_fit_four_small_chips_and_the_plan_says_what_would_help():
    found = reported("qwen3_30b_a3b", "v5e:2x2")
    assert not found["fits"]
    assert found["gib_per_chip"] > found["gib_state"] > 30e9 * 16 / 4 / 2**30
    assert found["programs"][1]["gib_per_chip"] == pytest.approx(found["gib_state"], 0.01)
    assert "on 64 such chips" in found["advice"][0]


@pytest.mark.skipif(not os.environ.get("WHIFFLETREE_PLANS"), reason="minutes of compiling each")
@pytest.mark.parametrize(
    ("preset", "topology", "tokens"),
    [("qwen3_4b", "v5e:8x8", 40960), ("qwen3_30b_a3b", "v5p:4x4x4", 65536)],
)
def test_the_papers_recipes_fit_64_chips(preset, topology, tokens):
    found = reported(preset, topology)
    assert (found["fits"], found["pack_tokens"], found["chips"]) == (True, tokens, 64)
    assert found["gib_state"] < found["gib_per_chip"] < found["gib_available"]
