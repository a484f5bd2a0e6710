"""PPO, minibatches and epochs, against a textbook version that has a sequence for each call."""

import functools

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax
import pytest
from support import SMALL, episode, plain_hidden, random_episodes, shard_of

from whiffletree.engine.config import ObjectiveConfig, TrainConfig
from whiffletree.engine.model.hf_io import abstract_decoder, random_decoder
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.trainer import step as train_step
from whiffletree.engine.trainer.algorithms import initial_state, learn
from whiffletree.engine.trainer.critic import value_loss
from whiffletree.proxy.recorder import SamplingConfig
from whiffletree.rollout.execution.runner import RolloutConfig
from whiffletree.rollout.tree import calls_of

ONE = make_mesh("data=1")
CALLS, LENGTH = 24, 128  # the plain version is padded to these, so that it compiles once
DISCOUNTED = ObjectiveConfig(gamma=0.97, gae_lambda=0.8, value_clip=0.05)


def settings(temperature=0.7, **fields):
    sampling = SamplingConfig(temperature=temperature, max_context=128)
    rates = {"learning_rate": 0.01, "critic_learning_rate": 0.004}
    fields = {"algorithm": "ppo", "objective": DISCOUNTED} | rates | fields
    return TrainConfig(rollouts=RolloutConfig(sampling=sampling), **fields)


def start(chosen, mesh=ONE):
    """With a head that is not zero, so that values vary and the body has a gradient."""
    state = initial_state(random_decoder(SMALL, mesh, 0), chosen, mesh)
    if state.critic is None:
        return state
    critic = state.critic.model
    head = critic.head + np.linspace(-0.1, 0.1, SMALL.hidden_size, dtype=np.float32)
    return state._replace(critic=state.critic._replace(model=critic._replace(head=head)))


def update_count(state):
    return optax.tree.get(state.adam, "count")


def on_host(tree):
    return jax.tree.map(np.array, tree)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@jax.jit
def plain_logprobs(model, tokens):
    logprobs = jax.nn.log_softmax(plain_hidden(model, tokens) @ model.head.T / 0.7)
    return jnp.take_along_axis(logprobs, jnp.roll(tokens, -1, 1)[..., None], -1)[..., 0]


@jax.jit
def plain_values(critic, policy, tokens):
    body = policy if critic.body is None else critic.body
    return plain_hidden(body, tokens) @ critic.head + critic.bias


@jax.jit
@jax.value_and_grad
def plain_policy_loss(model, tokens, mask, old, sampler, advantage):
    ratio = jnp.exp(plain_logprobs(model, tokens) - old)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.28) * advantage)
    return -(jnp.minimum(jnp.exp(old - sampler), 2) * gain).mean(where=mask)


@jax.jit
@jax.value_and_grad
def plain_value_loss(critic, policy, tokens, mask, old, returns, clip):
    values = plain_values(critic, policy, tokens)
    bounded = old + jnp.clip(values - old, -clip, clip)
    return jnp.maximum((values - returns) ** 2, (bounded - returns) ** 2).mean(where=mask) / 2


def plain_step(state, episodes, chosen):
    """The weights after a step, and the loss and gradient of each update of policy and critic."""
    objective, model = chosen.objective, state.model
    tokens, owner = np.zeros((CALLS, LENGTH), int), np.full((CALLS, LENGTH), -1)
    sampler, advantage = np.zeros((2, CALLS, LENGTH), np.float32)
    owners = [index for index, each in enumerate(episodes) for _ in each.calls]
    for row, call in enumerate(calls_of(episodes)):
        ids = call.prompt_ids + call.sampled_ids
        predicting = slice(len(call.prompt_ids) - 1, len(ids) - 1)
        tokens[row, : len(ids)] = ids
        owner[row, predicting], sampler[row, predicting] = owners[row], call.logprobs
    if state.critic:
        values = np.asarray(plain_values(state.critic.model, model, tokens))
    for index, each in enumerate(episodes):
        if state.critic:
            reward, later_value, later = each.reward, 0, 0
            for place in reversed(list(zip(*np.nonzero(owner == index), strict=True))):
                td_error = reward + objective.gamma * later_value - values[place]
                later = advantage[place] = td_error + objective.gamma * objective.gae_lambda * later
                reward, later_value = 0, values[place]
        else:
            group = [other.reward for other in episodes if other.task == each.task]
            advantage[owner == index] = (each.reward - np.mean(group)) / (np.std(group) + 1e-6)
    runs = np.array_split(np.arange(len(episodes)), chosen.minibatches)
    masks = [np.isin(owner, run) for run in runs] * chosen.epochs

    def descend(weights, rate, loss):
        moments, updates = optax.adam(rate).init(weights), []
        for mask in masks:
            updates.append(loss(weights, mask))
            weights, moments = adam_step(weights, moments, updates[-1][1], rate)
        return weights, updates

    old = plain_logprobs(model, tokens)
    policy = descend(
        model,
        chosen.learning_rate,
        lambda weights, mask: plain_policy_loss(weights, tokens, mask, old, sampler, advantage),
    )
    if not state.critic:
        return policy, None
    known = values, values + advantage, objective.value_clip
    return policy, descend(
        state.critic.model,
        chosen.critic_learning_rate,
        lambda weights, mask: plain_value_loss(weights, model, tokens, mask, *known),
    )


@jax.jit
def adam_step(weights, moments, gradient, rate):
    gradient, _ = optax.clip_by_global_norm(1).update(gradient, None)
    change, moments = optax.adam(rate, 0.9, 0.98).update(gradient, moments)
    return optax.apply_updates(weights, change), moments


def assert_close(ours, expected, tolerance):
    ours, expected = flat(ours), flat(expected)
    assert np.linalg.norm(ours - expected) <= tolerance * np.linalg.norm(expected)


@pytest.fixture
def gradients(monkeypatch):
    """Those of the updates, in order."""
    seen, update = [], train_step.update

    def recording(state, total, *rest):
        seen.append(on_host(total))
        return update(state, total, *rest)

    monkeypatch.setattr(train_step, "update", recording)
    return seen


@pytest.fixture
def forward_passes(monkeypatch):
    seen, outputs = [], train_step.outputs

    def recording(model, *rest):
        seen.append(type(model).__name__)
        return outputs(model, *rest)

    monkeypatch.setattr(train_step, "outputs", recording)
    return seen


@pytest.mark.parametrize(
    ("critic", "objective", "mesh"),
    [
        ("separate", DISCOUNTED, "data=1"),
        ("head", DISCOUNTED, "data=1"),
        ("head", ObjectiveConfig(), "data=1"),
        pytest.param(
            "separate", ObjectiveConfig(), "data=2,fsdp=2,tensor=2", marks=pytest.mark.slow
        ),
    ],
)
def test_ppo_on_trees_has_the_loss_and_gradients_of_sequences(critic, objective, mesh, gradients):
    chosen, mesh = settings(critic=critic, objective=objective), make_mesh(mesh)
    for seed, groups, group_size in (0, 2, 4), (1, 4, 2), (2, 8, 1):
        episodes = random_episodes(seed, groups, group_size)
        (_, [of_policy]), (_, [of_critic]) = plain_step(start(chosen), episodes, chosen)
        _, metrics = learn(start(chosen, mesh), shard_of(episodes), 1, None, chosen, mesh)
        assert metrics["packed_tokens"] > 128
        assert metrics["value_loss"] == pytest.approx(float(of_critic[0]), abs=1e-6)
        assert metrics["loss"] == pytest.approx(float(of_policy[0] + of_critic[0]), abs=1e-6)
        assert_close(gradients[-2], of_critic[1], 1e-4)
        assert_close(gradients[-1], of_policy[1], 1e-4)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_minibatches_and_epochs_are_clipped_against_the_weights_before_the_first_update(
    algorithm, gradients
):
    chosen = settings(algorithm=algorithm, minibatches=3, epochs=2)
    episodes = random_episodes(3, groups=2, group_size=4)
    (model, updates), of_critic = plain_step(start(chosen), episodes, chosen)
    state, metrics = learn(start(chosen), shard_of(episodes), 1, None, chosen, ONE)
    assert metrics["clipped"] > 0.1
    assert_close(state.model, model, 1e-3)
    if of_critic:
        assert metrics["value_clipped"] > 0.1
        assert_close(state.critic.model, of_critic[0], 1e-3)
        updates = of_critic[1] + updates
    for ours, (_, expected) in zip(gradients, updates, strict=True):
        assert_close(ours, expected, 1e-2)


def test_more_minibatches_than_episodes_gives_an_update_for_each_episode():
    chosen = settings(algorithm="grpo", minibatches=9)
    state, _ = learn(start(chosen), shard_of(random_episodes(0, 1, 2)), 1, None, chosen, ONE)
    assert update_count(state) == 2


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"algorithm": "grpo", "epochs": 2}, []),
        ({"algorithm": "grpo", "minibatches": 3}, ["Decoder"] * 2),
        ({"critic": "head", "objective": ObjectiveConfig()}, []),
        ({"critic": "head"}, ["Critic"]),
    ],
)
def test_a_forward_pass_is_made_only_for_what_no_gradient_yields(fields, expected, forward_passes):
    chosen = settings(**fields)
    learn(start(chosen), shard_of(random_episodes(0)), 1, None, chosen, ONE)
    assert forward_passes == expected


def test_a_new_critic_is_the_policy_with_values_of_zero_and_warms_up_alone():
    chosen, shard = settings(critic_warmup_steps=2), shard_of(random_episodes(0))
    state = initial_state(random_decoder(SMALL, ONE, 0), chosen, ONE)
    policy, history = flat(state.model), []
    np.testing.assert_equal(flat(state.critic.model.body), policy)
    for step in 1, 2, 3:
        np.testing.assert_equal(flat(state.model), policy)
        state, metrics = learn(state, shard, step, None, chosen, ONE)
        history.append(metrics)
    assert (flat(state.model) != policy).any()
    assert (update_count(state), update_count(state.critic)) == (1, 3)
    assert history[0]["value_mean"] == 0 < history[1]["value_mean"]
    assert history[0]["loss"] == history[0]["value_loss"] > history[1]["loss"]
    assert history[0]["logprob_gap"] > 0


def test_the_temperature_never_scales_values():
    shard, found = shard_of(random_episodes(0)), []
    for chosen in settings(0.7, critic="head"), settings(1.0, critic="head"):
        found.append(learn(start(chosen), shard, 1, None, chosen, ONE)[1])
    assert found[0]["value_mean"] == found[1]["value_mean"] != 0
    assert found[0]["logprob_gap"] != found[1]["logprob_gap"]


@pytest.mark.parametrize(
    ("value", "wanted", "loss", "slope"),
    [(0.4, 1, 0.18, -0.6), (0.8, 1, 0.125, 0), (-0.8, 1, 1.62, -1.8), (0.8, 0.6, 0.02, 0.2)],
)
def test_the_value_clip_stops_only_a_value_that_has_gained_enough(value, wanted, loss, slope):
    def of(value):
        return value_loss(value, 0.0, wanted, 0.5)[0]

    assert jax.value_and_grad(of)(value) == pytest.approx((loss, slope), abs=1e-6)


def test_updates_whose_gradient_is_not_finite_are_skipped_and_counted():
    chosen, episodes = settings(minibatches=2), random_episodes(0, 2, 2)
    episodes[0] = msgspec.structs.replace(episodes[0], reward=float("inf"))
    with np.errstate(invalid="ignore"):
        state, metrics = learn(start(chosen), shard_of(episodes), 1, None, chosen, ONE)
    assert metrics["skipped_updates"] == 2
    assert (update_count(state), update_count(state.critic)) == (1, 1)
    assert np.isfinite(flat(state)).all()


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "sft"])
def test_a_batch_with_nothing_to_train_on_changes_nothing(algorithm):
    chosen = settings(algorithm=algorithm)
    state, metrics = learn(start(chosen), shard_of([episode(None)]), 1, None, chosen, ONE)
    np.testing.assert_equal(flat(state), flat(start(chosen)))
    assert metrics["packed_tokens"] == 0


@pytest.mark.parametrize("critic", ["separate", "head"])
def test_the_abstract_state_describes_the_real_one(critic):
    chosen, mesh = settings(critic=critic), make_mesh("fsdp=2,tensor=2")
    describe = functools.partial(jax.tree.map, lambda x: (x.shape, x.dtype, x.sharding))
    real, abstract = (
        jax.tree.leaves(describe(initial_state(model, chosen, mesh)))
        for model in (random_decoder(SMALL, mesh, 0), abstract_decoder(SMALL, mesh))
    )
    assert real == abstract
