import asyncio
import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from support import SMALL, Silent, call, plain_logprobs, random_episodes, read_lines, shard_of

from whiffletree.engine.config import LoraConfig, OptimiserConfig, TrainConfig
from whiffletree.engine.jobs.train import train
from whiffletree.engine.model import hf_io
from whiffletree.engine.model.decoder import Decoder
from whiffletree.engine.model.hf_io import load_decoder, random_decoder
from whiffletree.engine.model.lora import adapted, fresh_adapter, save_adapter
from whiffletree.engine.model.params import weight_table
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.runtime.export import export_model, export_run, loadable
from whiffletree.engine.sampler.scheduler import EmbeddedSampler
from whiffletree.engine.trainer.algorithms import initial_state, sft_step
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.sampler import SampleRequest
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.rollout.tree import calls_of
from whiffletree.tools.flags import parse

ONE = make_mesh("data=1")
ADAPTED = adapted(SMALL, LoraConfig(lora_rank=4, lora_alpha=6, lora_targets="q_proj, down_proj"))


def trained(mesh):
    return random_decoder(ADAPTED, mesh, 1).on(random_decoder(SMALL, mesh, 0))


def merged(model):
    arrays = {name: model.weight(name) for name in weight_table(SMALL)}
    for name in "q", "down":
        arrays[name] += 1.5 * model.weight(f"{name}_b") @ model.weight(f"{name}_a")
    return Decoder.made(SMALL, {w: arrays[name] for name, w in weight_table(SMALL).items()}.get)


def test_a_fresh_adapter_changes_nothing_and_can_learn():
    model = fresh_adapter(ADAPTED, random_decoder(SMALL, ONE, 0), ONE, 0)
    assert sorted(model.weights) == ["down_a", "down_b", "q_a", "q_b"]
    assert [bool(np.any(model.weight(name))) for name in ("q_a", "q_b")] == [True, False]


def test_only_the_adapter_has_a_gradient_and_moments_and_it_is_that_of_the_merged_model():
    mesh, episodes = make_mesh("fsdp=2,tensor=2"), random_episodes(0)
    settings = TrainConfig(
        pack_tokens=128, optimiser=OptimiserConfig(weight_decay=1, max_gradient_norm=9)
    )
    state = initial_state(trained(mesh), settings, mesh)
    state, _ = sft_step(state, shard_of(episodes), 0.1, settings, mesh)

    def loss(own):
        model = merged(own.on(random_decoder(SMALL, ONE, 0)))
        return -plain_logprobs(model, calls_of(episodes), 1.0).mean()

    expected = jax.jit(jax.grad(loss))(random_decoder(ADAPTED, ONE, 1))
    means = optax.tree.get(state.adam, "mu")
    for mean, gradient in zip(*map(jax.tree.leaves, (means, expected)), strict=True):
        np.testing.assert_allclose(mean, 0.1 * np.asarray(gradient), atol=1e-7, rtol=1e-3)
    jax.tree.map(np.testing.assert_array_equal, state.model.base, trained(mesh).base)
    assert np.all(state.model.weight("q_b") != trained(mesh).weight("q_b"))


def test_the_sampler_sees_the_adapter():
    sampler = EmbeddedSampler(trained(ONE), 0, ONE, 64, 64)
    sample = asyncio.run(sampler.sample(SampleRequest([1, 2], 20, 1.0, frozenset(), 0)))
    calls = [call([1, 2], sample.ids)]
    with_it, without = (
        plain_logprobs(m, calls, 1.0) for m in (merged(trained(ONE)), trained(ONE).base)
    )
    np.testing.assert_allclose(sample.logprobs, with_it, atol=1e-5)
    assert np.abs(with_it - without).max() > 0.1


def test_a_merged_export_holds_the_scaled_product_and_an_adapter_says_its_alpha(tmp_path):
    hf_io.save_weights(trained(ONE), tmp_path)
    stored = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert not any("lora" in name for name in stored)
    expected = merged(trained(ONE)).weight("down")[1]
    np.testing.assert_allclose(stored["model.layers.1.mlp.down_proj.weight"], expected, atol=1e-6)
    save_adapter(trained(ONE), tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (4, 6)
    assert config["target_modules"] == ["down_proj", "q_proj"]


@pytest.mark.parametrize("form", ["merged", "adapter"])
def test_an_export_that_lacks_a_tensor_fails_and_leaves_nothing(
    tiny_folder, tmp_path, monkeypatch, form
):
    save = safetensors.numpy.save_file

    def lossy(tensors, path, **options):
        save(dict([*tensors.items()][1:]), path, **options)

    monkeypatch.setattr(safetensors.numpy, "save_file", lossy)
    with pytest.raises(InputError, match="the weights lack"):
        export_model(trained(ONE), tiny_folder, tmp_path / "out", "float32", form)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("lora", "cause"),
    [
        (LoraConfig(lora_rank=4, lora_targets="q"), "q is not among down_proj, gate_proj, k_proj"),
        (LoraConfig(lora_alpha=16), "need a rank"),
    ],
)
def test_settings_that_would_adapt_nothing_are_refused(lora, cause):
    with pytest.raises(InputError, match=cause):
        adapted(SMALL, lora)


@pytest.mark.slow
def test_a_lora_run_resumes_to_the_bit_and_exports_both_ways(tmp_path):
    def run(name, steps, *more):
        flags = [
            *("--config=smoke", "--mesh=data=1", "--eval_episodes=0", "--warm_start_steps=0"),
            *("--algorithm=ppo", "--length_penalty=0.01", "--groups_per_step=2", "--group_size=2"),
            *("--lora_rank=8", "--lora_alpha=16", f"--steps={steps}", "--max_turns=1"),
            *("--max_reply_tokens=8", "--kl_weight=0.1"),
        ]
        train(parse(TrainConfig, [*flags, f"--run_dir={tmp_path / name}", *more]), Silent())
        return RunFolder(tmp_path / name)

    def tensors(folder):
        [path] = folder.glob("*.safetensors")
        return safetensors.numpy.load_file(path)

    whole = run("whole", 2)
    run("resumed", 1)
    resumed = run("resumed", 2, "--export_as=adapter")
    assert all(line["logprob_gap"] < 1e-5 for line in read_lines(resumed.metrics.path))
    assert not (resumed.export / "config.json").exists()
    assert not (whole.export / "adapter_config.json").exists()
    resumed = RunFolder(resumed.path.rename(tmp_path / "moved"))  # with the base inside it
    export_run(resumed, tmp_path / "merged", "float32")
    export_run(whole, tmp_path / "adapter", "float32", "adapter")
    np.testing.assert_equal(tensors(tmp_path / "merged"), tensors(whole.export))
    np.testing.assert_equal(tensors(tmp_path / "adapter"), tensors(resumed.export))
    with loadable(str(resumed.checkpoints / "2")) as merged:
        np.testing.assert_equal(tensors(Path(merged)), tensors(whole.export))
    before, after = (load_decoder(each, ONE) for each in (whole.path / "base", whole.export))
    changed = {n for n in before.weights if np.any(before.weight(n) != after.weight(n))}
    assert changed == {"q", "k", "v", "o", "gate", "up", "down"}
    stored = sum(path.stat().st_size for path in (whole.checkpoints / "2/weights").rglob("*"))
    assert stored < (whole.export / "model.safetensors").stat().st_size / 3
    assert [line["kl"] > 1e-10 for line in read_lines(resumed.metrics.path)] == [False, True]
    (whole.path / "base/model.safetensors").write_bytes(
        (whole.export / "model.safetensors").read_bytes()
    )
    with pytest.raises(InputError, match="base model has changed"):
        export_run(whole, tmp_path / "wrong", "float32")
