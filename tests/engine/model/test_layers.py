"""A kind of layer that the engine has never seen needs only its class and a row of `FAMILIES`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chips import tpu_slices
from support import ATTENTION, DENSE_MLP, Silent, small

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.jobs.plan import sampler_calls, step_calls
from whiffletree.engine.jobs.train import train
from whiffletree.engine.model.families import FAMILIES, architecture_from
from whiffletree.engine.model.hf_io import load_decoder
from whiffletree.engine.model.layers.base import (
    COLUMN_PARALLEL,
    ROW_PARALLEL,
    CacheArray,
    Layer,
    Weight,
    linear,
)
from whiffletree.engine.model.layers.mlp import MLP
from whiffletree.engine.model.layers.moe import MoE
from whiffletree.engine.model.params import base_table, check_divides, lora_targets
from whiffletree.engine.model.tiny import make_tiny_model
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.store.run_folder import RunFolder
from whiffletree.tools.flags import parse


@dataclasses.dataclass(frozen=True)
class Recurrence(Layer):
    """A token's state is its input plus 0.9 times its parent's state."""

    hidden_size: int
    state_size: int

    def weights(self):
        shape = self.state_size, self.hidden_size
        return {
            **linear("state_in", "recurrence.in_proj", shape, COLUMN_PARALLEL),
            **linear("state_out", "recurrence.out_proj", shape[::-1], ROW_PARALLEL),
            "state_gain": Weight("recurrence.gain", (self.state_size,)),
        }

    def tree_pass(self, tree):
        token = jnp.arange(tree.position.shape[1])
        sees = (token <= token[:, None]) & (token[:, None] < tree.subtree_end[:, None])
        decay = jnp.where(sees, 0.9 ** (tree.position[..., None] - tree.position[:, None]), 0)
        return lambda x, w: self._output(decay.astype(x.dtype) @ w.linear("state_in", x), w)

    def decode_step(self, step):
        parents = step.parents

        def run(x, w, cache):
            def advance(states, token):
                parent, slot, own = token
                own += 0.9 * states.at[w.index, parent].get(mode="fill", fill_value=0)
                return states.at[w.index, slot].set(own, mode="drop"), own

            inputs = w.linear("state_in", x)
            in_order = parents.ravel(), step.slots.ravel(), inputs.reshape(-1, self.state_size)
            states, found = jax.lax.scan(advance, cache["states"], in_order)
            return self._output(found.reshape(inputs.shape), w), {"states": states}

        return run

    def cache(self, slots):
        return {"states": CacheArray((slots, self.state_size), (None, "tensor"))}

    def lookback(self):
        return 1

    def _output(self, states, w):
        return w.linear("state_out", states * w["state_gain"])


@pytest.fixture(autouse=True)
def family(monkeypatch):
    def mixer(config, block):
        if block % 2:
            return FAMILIES["llama"].mixer(config, block)
        return Recurrence(config.hidden_size, state_size=24)

    row = FAMILIES["llama"]._replace(mixer=mixer, read_as="llama")
    monkeypatch.setitem(FAMILIES, "recurrent", row)


@pytest.mark.slow
def test_it_loads_trains_samples_and_exports(tmp_path):
    (model := tmp_path / "model").mkdir()
    make_tiny_model(model, model_type="recurrent", num_hidden_layers=3)
    flags = [
        *("--config=smoke", f"--model={model}", "--mesh=tensor=2", f"--run_dir={tmp_path / 'run'}"),
        *("--eval_episodes=0", "--warm_start_steps=20", "--steps=2", "--length_penalty=0.01"),
        *("--groups_per_step=2", "--group_size=4"),
    ]
    train(parse(TrainConfig, flags), Silent())
    run = RunFolder(tmp_path / "run")
    gaps, norms = zip(
        *((m["logprob_gap"], m["gradient_norm"]) for m in run.metrics.read()), strict=True
    )
    assert max(gaps) < 1e-5 < min(norms)
    exported, start = (load_decoder(each, make_mesh("data=1")) for each in (run.export, model))
    assert exported.weight("state_gain").shape == (2, 24)
    assert all(np.any(exported.weight(name) != start.weight(name)) for name in start.weights)


@pytest.mark.slow
def test_plan_lowers_its_step_and_its_sampler():
    architecture = architecture_from({"model_type": "recurrent", "num_hidden_layers": 4})
    settings = parse(TrainConfig, ["--max_context=512"])
    run = settings, architecture, make_mesh("fsdp=2,tensor=2", tpu_slices("v5e:2x2"))
    programs = {c.name: c.lowered().as_text() for c in (*step_calls(*run), *sampler_calls(*run))}
    assert len(programs) == 4
    assert all("2x24x4096x" in each for each in programs.values())  # the stack of `state_in`


def test_lora_and_the_check_of_the_mesh_know_its_weights():
    architecture = small((Recurrence(32, 5), DENSE_MLP), (ATTENTION, MoE(32, 16, 4, 2)))
    assert list(lora_targets(architecture)) == ["q", "k", "v", "o", "state_in", "state_out"]
    with pytest.raises(InputError, match=r"tensor=2 does not divide .* state_in weights \(5\)"):
        check_divides(make_mesh("tensor=2"), small((Recurrence(32, 5), DENSE_MLP)))


def test_unequal_layers_share_a_stack_only_if_their_weights_are_alike():
    local = dataclasses.replace(ATTENTION, rope_frequencies=(1, 0.5, 0.25, 0.1), qk_norm=False)
    table = base_table(small(*[(ATTENTION, DENSE_MLP), (local, DENSE_MLP)] * 2))
    assert (table["q"].blocks, table["q_norm"].blocks) == ((0, 1, 2, 3), (0, 2))
    for blocks in [(ATTENTION, DENSE_MLP), (ATTENTION, MLP(32, 16))], [(DENSE_MLP, DENSE_MLP)]:
        with pytest.raises(ValueError, match="two different weights have the short name 'gate'"):
            base_table(small(*blocks))
    with pytest.raises(ValueError, match="choose experts must be equal"):
        small((ATTENTION, MoE(32, 16, 4, 2)), (ATTENTION, MoE(32, 16, 4, 1)))
