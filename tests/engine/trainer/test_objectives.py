"""A loss or an advantage estimator that is added to its table is chosen by its flag."""

import jax
import numpy as np
import pytest
from support import SMALL, call, episode, plain_logprobs, random_episodes, shard_of

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.model.hf_io import random_decoder
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.trainer.advantages import ESTIMATORS, group_advantages, trained_rows
from whiffletree.engine.trainer.algorithms import check_step, initial_state, learn
from whiffletree.engine.trainer.losses import LOSSES
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.tree import calls_of
from whiffletree.tools.flags import parse

ONE = make_mesh("data=1")


def leave_one_out(group, objective):
    others = (group.rewards.sum() - group.rewards) / (len(group.rewards) - 1)
    return group.rewards - others


def reinforce_with_bonus(rows, objective):
    """The bonus has a gradient even where the advantage is 0."""
    return -(rows.advantage + 0.5) * rows.logprob, {"surprise": -rows.logprob}


@pytest.fixture(autouse=True)
def added(monkeypatch):
    monkeypatch.setitem(ESTIMATORS, "leave_one_out", leave_one_out)
    monkeypatch.setitem(LOSSES, "bonus", reinforce_with_bonus)


def checked(*flags):
    settings = parse(TrainConfig, ["--max_context=128", "--temperature=1", *flags])
    check_step(settings, ONE)
    return settings


def test_an_added_estimator_gets_penalised_rewards_and_no_tied_group_or_failure():
    objective = checked("--advantage=leave_one_out", "--length_penalty=0.25").objective
    group = [episode(1, call([1], [2] * length)) for length in (1, 3, 5)]
    shard = shard_of([*group, episode(None), episode(1, task="alone")])
    found = group_advantages(shard, trained_rows(shard, objective), objective)
    assert found.tolist() == [0.75, 0, -0.75, 0, 0]


def test_an_added_loss_is_trained_on_every_row_and_logs_its_metrics():
    settings = checked("--loss=bonus", "--advantage=leave_one_out")
    episodes = [*random_episodes(0), *[episode(1, call([5], [6, 7]), task="tied")] * 2]
    advantages = []
    for each in episodes:
        others = [e.reward for e in episodes if e.task == each.task]
        others.remove(each.reward)
        advantages += [each.reward - np.mean(others)] * each.sampled_tokens

    def plain(model):
        logprobs = plain_logprobs(model, calls_of(episodes), 1.0)
        return -((np.array(advantages) + 0.5) * logprobs).mean(), -logprobs.mean()

    model = random_decoder(SMALL, ONE, 0)
    (loss, surprise), gradient = jax.jit(jax.value_and_grad(plain, has_aux=True))(model)
    norm = np.linalg.norm([np.linalg.norm(leaf) for leaf in jax.tree.leaves(gradient)])
    state = initial_state(model, settings, ONE)
    _, metrics = learn(state, shard_of(episodes), 1, None, settings, ONE)
    found = [metrics[name] for name in ("loss", "surprise", "gradient_norm")]
    np.testing.assert_allclose(found, [loss, surprise, norm], 1e-4)
    assert metrics["clipped"] == 0 < metrics["logprob_gap"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss=cliped", "--loss=cliped: no such loss; did you mean 'clipped'"),
        ("--advantage=x", "--advantage=x: no such estimator; choose from standardised, "),
        ("--loss=bonus --algorithm=sft", "--loss=bonus: needs --algorithm=grpo or"),
        ("--advantage=leave_one_out --algorithm=ppo", "leave_one_out: needs --algorithm=grpo"),
    ],
)
def test_a_name_that_is_unknown_or_would_be_ignored_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        checked(*flags.split())
