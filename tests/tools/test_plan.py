"""What needs no accelerator's compiler. The rest is in engine/accelerators."""

import math
import sys

import pytest
from support import ATTENTION, SMALL, small

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.model.layers.moe import MoE
from whiffletree.engine.model.params import check_divides, weight_table
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.trainer.algorithms import check_step
from whiffletree.engine.trainer.flops import Work, gradient_flops
from whiffletree.harness_space.selection import select_harnesses
from whiffletree.harness_space.space import STANDARD
from whiffletree.proxy.errors import InputError
from whiffletree.tools import plan
from whiffletree.tools.flags import parse


@pytest.mark.parametrize(
    ("preset", "parameters", "context", "episodes"),
    [
        ("qwen3_4b", 4_022_468_096, 40960, 128),
        ("qwen3_4b_ppo", 4_022_468_096, 40960, 128),
        ("qwen3_30b_a3b", 30_532_122_624, 65536, 128),
        ("qwen3_30b_a3b_ppo", 30_532_122_624, 65536, 128),
        ("qwen3_5_4b", 4_205_751_296, 65536, 128),
        ("qwen3_5_35b_a3b", 34_660_610_688, 65536, 128),
        ("lfm2_multi_harness", 2_697_198_592, 65536, 256),
        ("gpt_oss_20b", 20_914_757_184, 40960, 128),
    ],
)
def test_a_preset_ships_its_models_sizes_and_suits_4_or_8_devices(
    preset, parameters, context, episodes
):
    settings = parse(TrainConfig, [f"--config={preset}"])
    architecture = plan.architecture_of(settings.policy.model)
    assert sum(math.prod(w.shape) for w in weight_table(architecture).values()) == parameters
    assert settings.rollouts.sampling.max_context == context <= architecture.max_positions
    assert settings.assignment.groups_per_step * settings.assignment.group_size == episodes
    assert (settings.algorithm == "ppo") == preset.endswith("_ppo")
    assert len(select_harnesses(settings.harnesses, STANDARD, 0)) in (4, 18)
    devices = list(make_mesh().devices.flat)
    for count in 4, 8:
        mesh = make_mesh(settings.policy.mesh, devices[:count])
        assert mesh.size == count
        check_divides(mesh, architecture)
        check_step(settings, mesh)
    with pytest.raises(InputError, match="needs a multiple of 4 devices, found 1; --mesh=fsdp=-1"):
        make_mesh(settings.policy.mesh, devices[:1])


def test_only_one_axis_can_take_the_rest():
    with pytest.raises(InputError, match="at 'data=-1'"):
        make_mesh("fsdp=-1,data=-1")


def test_a_token_pays_only_for_the_experts_that_it_chooses():
    sparse = small(*[(ATTENTION, MoE(32, 24, experts=8, experts_per_token=2))] * 2)
    routers, work = 2 * 8 * SMALL.hidden_size, Work(10, 50, 10)
    assert gradient_flops(sparse, work) == gradient_flops(SMALL, work) + 6 * 10 * routers


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--topology=v5e:2x2"], 2, "--model: name a model"),
        (["--config=qwen3_4b"], 2, "--topology: name a slice"),
        (["--config=qwen3_4b", "--topology=v5e:0x0"], 2, "--topology=v5e:0x0: name a slice"),
        (["--config=qwen3_4b", "--topology=v5e-64"], 2, "such as v5e:8x8"),
        (["--config=qwen3_4b", "--topology=v5e:2x2"], 1, "pip install 'jax[tpu]'"),
        (["--config=qwen3_4b", "--topology=h100:0"], 2, "such as h100:16"),
        (["--config=qwen3_4b", "--topology=h100:2x8"], 2, "such as h100:16"),
        (["--config=qwen3_4b", "--topology=l40:8"], 2, "also a100, h200, b200"),
        (["--config=qwen3_4b", "--topology=H100:12"], 2, "whole nodes of 8"),
    ],
)
def test_what_is_missing_is_named_in_one_line(flags, status, message, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setattr("os.environ", dict(plan.os.environ))
    with pytest.raises(SystemExit) as stopped:
        plan.main(flags)
    [line] = capsys.readouterr().err.splitlines()
    assert stopped.value.code == status
    assert message in line
