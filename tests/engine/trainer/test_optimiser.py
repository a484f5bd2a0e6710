import jax
import numpy as np
import optax
import pytest
from support import SMALL

from whiffletree.engine.config import OptimiserConfig, TrainConfig
from whiffletree.engine.model.hf_io import abstract_decoder, random_decoder
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.trainer import optimiser
from whiffletree.engine.trainer import step as train_step
from whiffletree.engine.trainer.algorithms import initial_state
from whiffletree.engine.trainer.checkpoints import Checkpoints

ONE, FOUR = make_mesh("data=1"), make_mesh("fsdp=2,tensor=2")


def test_adams_moments_stay_in_float32_beside_their_weights():
    def assert_beside(state):
        for name in "mu", "nu":
            moments = jax.tree.leaves(optax.tree.get(state.adam, name))
            for moment, weight in zip(moments, jax.tree.leaves(state.model), strict=True):
                assert moment.dtype == np.float32
                assert moment.sharding.is_equivalent_to(weight.sharding, weight.ndim)

    config = OptimiserConfig()
    assert_beside(state := train_step.fresh_state(random_decoder(SMALL, FOUR, 0), config, FOUR))
    assert_beside(train_step.update(state, random_decoder(SMALL, FOUR, 1), 0.1, config)[0])
    assert all(array.is_deleted() for array in jax.tree.leaves(state))


def test_an_update_holds_no_second_copy_of_the_gradient():
    config, number = OptimiserConfig(), np.float32(0.1)
    model, adam, _ = train_step.fresh_state(random_decoder(SMALL, ONE, 0), config, ONE)
    program = train_step.apply.lower(model, adam, model, number, number, config).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * optax.tree.size(model) / 10


@pytest.mark.parametrize(
    "other",
    [
        pytest.param(lambda rate: optax.adafactor(rate, 2), id="shapes unlike the weights'"),
        pytest.param(lambda rate: optax.lion(lambda count: rate / (count + 1)), id="two counts"),
        pytest.param(optax.sgd, id="no state"),
    ],
)
def test_another_optimiser_updates_and_resumes_on_another_mesh(other, tmp_path, monkeypatch):
    monkeypatch.setattr(optimiser, "transformation", lambda config, rate=0, clip=1: other(rate))
    plain = train_step.apply.__wrapped__  # compiled afresh, or an earlier optimiser would be reused
    monkeypatch.setattr(
        train_step, "apply", jax.jit(lambda *given: plain(*given), static_argnums=5)
    )
    settings = TrainConfig(algorithm="ppo", critic="head")
    model, gradient = (random_decoder(SMALL, ONE, seed) for seed in (0, 1))
    change, _ = jax.jit(other(0.1).update)(gradient, other(0.1).init(model), model)
    state = initial_state(model, settings, ONE)
    state, _ = train_step.update(state, gradient, 0.1, settings.optimiser)
    for found, expected in zip(
        *map(jax.tree.leaves, (state.model, optax.apply_updates(model, change))), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        like = initial_state(abstract_decoder(SMALL, FOUR), settings, FOUR)
        jax.tree.map(np.testing.assert_array_equal, checkpoints.state(1, like), state)
