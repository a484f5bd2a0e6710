"""Each objective against its paper's formula, on a sequence for each call and with no tree."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient
from msgspec.structs import replace
from support import (
    ATTENTION,
    DENSE_MLP,
    SMALL,
    call,
    episode,
    plain_logprobs,
    random_episodes,
    shard_of,
    small,
)

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.model.hf_io import random_decoder
from whiffletree.engine.parallel.mesh import make_mesh
from whiffletree.engine.trainer import step as train_step
from whiffletree.engine.trainer.advantages import group_advantages, trained_rows
from whiffletree.engine.trainer.algorithms import check_step, initial_state, learn, loss_inputs
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.tree import calls_of
from whiffletree.tools.flags import parse

ONE = make_mesh("data=1")
EXAMPLE = Path(__file__).parents[3] / "docs/examples/loss.py"
EPISODES = [*random_episodes(0, 3, 4), *[episode(1, call([5], [6, 7]), task="tied")] * 2]
OWNER = np.repeat(np.arange(len(EPISODES)), [each.sampled_tokens for each in EPISODES])
SAMPLER = np.concatenate([each.logprobs for each in calls_of(EPISODES)])
TEACHER = small((ATTENTION, DENSE_MLP))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checked(*flags, mesh=ONE):
    settings = parse(TrainConfig, ["--max_context=128", "--temperature=0.7", *flags])
    check_step(settings, mesh)
    return settings


@jax.jit
def logprobs(model):
    return plain_logprobs(model, calls_of(EPISODES), 0.7)


@jax.jit
def pulled_back(model, slopes):
    return jax.vjp(logprobs, model)[1](slopes)[0]


def advantages(baseline, reward=lambda each: each.reward):
    """`baseline` maps a reward and the others of its group to an advantage."""
    others = [
        [reward(e) for at, e in enumerate(EPISODES) if e.task == each.task and at != index]
        for index, each in enumerate(EPISODES)
    ]
    return np.array(list(map(baseline, map(reward, EPISODES), others)))


def ppo_clip(new, old, advantage):
    ratio = jnp.exp(new - old)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.28) * advantage)
    return -np.minimum(np.exp(old - SAMPLER), 2) * gain


def rloo_with_overlong_penalty(new, old, chosen):
    def shaped(each):  # DAPO's equation 13, where L_max = 12 and L_cache = 6
        longest = max(len(one.sampled_ids) for one in each.calls)
        return each.reward + 0.5 * min(0, (12 - 6 - longest) / 6)

    advantage = advantages(lambda own, others: own - np.mean(others), shaped)[OWNER]
    return ppo_clip(new, old, advantage)[np.isin(OWNER, chosen)].mean()


def unnormalised_cispo_with_mask(new, old, chosen):
    advantage = advantages(lambda own, others: own - np.mean([own, *others]))[OWNER]
    kept = (np.exp(old - SAMPLER) >= 0.5) & (np.exp(old - SAMPLER) <= 3)
    weight = stop_gradient(jnp.minimum(jnp.exp(new - SAMPLER), 2))
    return -(kept * weight * advantage * new)[np.isin(OWNER, chosen)].mean()


def gspo_with_mask(new, old, chosen):
    """The paper's equation 5, with a ratio of whole sequences that carries the gradient."""
    advantage = advantages(
        lambda r, others: (r - np.mean([r, *others])) / (np.std([r, *others]) + 1e-6)
    )
    total = 0
    for index in chosen:
        own = index == OWNER
        if np.exp((old - SAMPLER)[own].mean()) >= 0.5:
            # The cap below is so low that every token's importance weight is at it.
            ratio, gain = jnp.exp((new - old)[own].mean()), advantage[index] * 1e-3
            total += jnp.minimum(ratio * gain, jnp.clip(ratio, 0.97, 1.05) * gain)
    return -total / len(chosen)


@functools.cache
def teachers_logprobs():
    return np.asarray(logprobs(random_decoder(TEACHER, ONE, 1)))


def distillation(new, old, chosen):
    advantage = teachers_logprobs() - old
    return ppo_clip(new, old, advantage)[np.isin(OWNER, chosen)].mean()


def the_example(new, old, chosen):
    advantage = advantages(lambda own, others: own - np.median([own, *others]))[OWNER]
    tau = np.where(advantage > 0, 1, 1.05)
    gate = 4 / tau / (1 + jnp.exp(-tau * (jnp.exp(new - SAMPLER) - 1)))
    return -(gate * advantage)[np.isin(OWNER, chosen)].mean()


OBJECTIVES = {
    gspo_with_mask: "--loss=gspo --mask_low=0.5 --mask_by=episode --importance_cap=1e-3 "
    "--gspo_clip_low=0.03 --gspo_clip_high=0.05",
    rloo_with_overlong_penalty: "--advantage=leave_one_out --overlong_penalty=0.5 "
    "--overlong_share=0.5 --max_reply_tokens=12",
    unnormalised_cispo_with_mask: "--advantage=unnormalised --loss=cispo --mask_low=0.5 "
    "--mask_high=3",
    distillation: "--algorithm=distill --teacher=given",
    the_example: f"--loss={EXAMPLE}:soft_gate --advantage={EXAMPLE}:above_median",
}
LAYOUTS = ("data=1", 128), ("fsdp=2,sequence=2,tensor=2", 256)
CASES = [(plain, *layout) for plain in OBJECTIVES for layout in LAYOUTS]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize(
    ("plain", "mesh", "length"),
    [CASES[0], *(pytest.param(*each, marks=pytest.mark.slow) for each in CASES[1:])],
)
def test_each_update_has_the_loss_and_gradient_of_sequences(plain, mesh, length, monkeypatch):
    updates, spans_packs, gradient = [], [], train_step.gradient

    def recording(model, batches, *rest):
        found = gradient(model, batches, *rest)
        updates.append(jax.tree.map(np.array, (model, found.total, found.metrics["loss"])))
        packs = [set(OWNER[r[u]]) for b in batches for r, u in zip(b.row, b.row_used, strict=True)]
        spans_packs.append(sum(map(len, packs)) > len(set().union(*packs)))
        return found

    monkeypatch.setattr(train_step, "gradient", recording)
    flags = "--minibatches=2", "--epochs=2", "--learning_rate=3e-4", f"--pack_tokens={length}"
    settings = checked(*OBJECTIVES[plain].split(), *flags, mesh=(mesh := make_mesh(mesh)))
    teacher = random_decoder(TEACHER, mesh, 1) if settings.teacher else None
    if teacher:
        assert np.isfinite(teachers_logprobs()).all()  # which also keeps them out of the trace
    state = initial_state(random_decoder(SMALL, mesh, 0), settings, mesh)
    _, metrics = learn(state, shard_of(EPISODES), 1, teacher, settings, mesh)

    old, halves = np.asarray(logprobs(updates[0][0])), np.array_split(range(len(EPISODES)), 2)
    for (model, total, loss), chosen in zip(updates, halves * 2, strict=True):
        expected, slopes = jax.jit(jax.value_and_grad(lambda x, c=chosen: plain(x, old, c)))(
            logprobs(model)
        )
        wanted = flat(pulled_back(model, slopes))
        assert loss == pytest.approx(float(expected), rel=1e-3, abs=1e-8)
        assert np.linalg.norm(flat(total) - wanted) < 1e-3 * np.linalg.norm(wanted)
    assert any(spans_packs) or length > 128
    assert 0 < metrics.get("masked", 0.5) < 1
    assert 0 < metrics["ratio" if plain is the_example else "clipped"] != 1


def written(source):
    Path("mine.py").write_text(f"import jax.numpy as jnp, numpy as np\n{source}\n")


@pytest.mark.slow
def test_an_own_loss_is_trained_on_tied_groups_too_and_an_edit_is_seen_by_the_next_run():
    shard, losses = shard_of([episode(1, call([5], [6, 7]))] * 2), []
    for factor in "1", "2.0":
        written(f"def bonus(rows, objective):\n    return -{factor} * rows.logprob")
        settings = checked("--loss=mine.py:bonus")
        state = initial_state(random_decoder(SMALL, ONE, 0), settings, ONE)
        losses.append(learn(state, shard, 1, None, settings, ONE)[1]["loss"])
    assert losses[1] == pytest.approx(2 * losses[0]) and losses[0] > 1


def test_a_loss_is_given_the_costly_inputs_only_if_it_reads_them():
    costly = {"reference_logprob", "episode_log_ratio", "episode_log_weight"}
    written("f = lambda rows, objective: (rows.logprob - rows.reference_logprob) ** 2")
    for flags, expected in {
        "--loss=cispo --mask_low=0.5": set(),
        "--loss=gspo --kl_weight=1": {"episode_log_ratio", "reference_logprob"},
        "--mask_high=2 --mask_by=episode": {"episode_log_weight"},
        "--loss=mine.py:f": {"reference_logprob"},
    }.items():
        assert loss_inputs(checked(*flags.split())) & costly == expected


def test_an_own_estimator_gets_the_episodes_of_untied_groups_and_is_named_if_it_fails():
    written("f = lambda group, objective: [1 / int(each.detail or 4) for each in group.episodes]")
    objective = checked("--advantage=mine.py:f").objective
    episodes = [episode(1), episode(0), episode(None), episode(1, task="alone")]
    shard = shard_of(episodes)
    found = group_advantages(shard, trained_rows(shard, objective), objective)
    assert found.tolist() == [0.25, 0.25, 0, 0]
    shard = shard_of([replace(episodes[0], detail="0"), episodes[1]])
    with pytest.raises(InputError, match=r"mine\.py:2: ZeroDivisionError"):
        group_advantages(shard, trained_rows(shard, objective), objective)


def test_a_reply_that_is_cut_gets_the_whole_overlong_penalty_unless_it_is_not_trained():
    objective = checked("--overlong_penalty=3", "--advantage=leave_one_out").objective
    cut, title = (call([1], [2], stop_reason="length", role=role) for role in ("main", "title"))
    shard = shard_of([episode(1, cut, cut), episode(1, call([1], [3] * 80), title)])
    found = group_advantages(shard, trained_rows(shard, objective), objective, 100)
    assert found.tolist() == [-3, 3]


@pytest.mark.parametrize(
    ("flag", "source", "message"),
    [
        ("loss", "f = 3", "of type int, and not a function"),
        ("loss", "f = lambda rows: 0", "TypeError: .* takes 1 positional argument"),
        ("loss", "f = lambda r, o: r.logprobs", r"mine\.py:2: AttributeError: .*'logprobs'"),
        ("loss", "f = lambda r, o: np.exp(r.logprob)", r"mine\.py:2: TracerArrayConversionError"),
        ("loss", "f = lambda r, o: r.logprob.mean()", "its loss must be an array with a number"),
        ("loss", "f = lambda r, o: (r.logprob, {'m': 1})", "m must be an array"),
        ("loss", "f = lambda r, o: (r.logprob, {'step': r.logprob})", "a metric named 'step'"),
        ("loss", "f = lambda r, o: r.logprob / r.advantage.std()", "depends on other rows"),
        ("loss", "f = lambda r, o: r.old_logprob * 2", "so it has no gradient"),
        ("advantage", "f = lambda g, o: g.rewards.mean()", "a finite number for each reward"),
        ("advantage", "f = lambda g, o: g.rewards * np.nan", "a finite number for each reward"),
        ("advantage", "f = lambda g, o: g.reward", r"mine\.py:2: AttributeError"),
        ("advantage", "import absent", r"mine\.py:2: ModuleNotFoundError"),
        ("optimiser", "f = lambda rate: rate", "Error"),
    ],
)
def test_a_bad_function_is_refused_by_name(flag, source, message):
    written(source)
    with pytest.raises(InputError, match=rf"^--{flag}=mine\.py:f: .*{message}"):
        checked(f"--{flag}=mine.py:f")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss=cliped", "--loss=cliped: not a choice.*; did you mean 'clipped'"),
        ("--loss=mine.py", "--loss=mine.py: write it as file.py:name"),
        ("--advantage=x", "--advantage=x: not a choice.*; choose from standardised, "),
        ("--optimiser=loin", "--optimiser=loin: .*did you mean 'lion'"),
        ("--optimiser=lbfgs", "--optimiser=lbfgs: TypeError"),
        ("--loss=gspo --algorithm=sft", "--loss=gspo: needs --algorithm=grpo, ppo or"),
        ("--advantage=leave_one_out --algorithm=ppo", "leave_one_out: needs --algorithm=grpo"),
        ("--loss=gspo --clip_low=3e-4", "--clip_low=0.0003: needs --loss=clipped"),
        ("--optimiser=lion --adam_beta2=0.9", "--adam_beta2=0.9: needs --optimiser=adamw"),
        ("--optimiser=sgd --weight_decay=0.1", "--weight_decay=0.1: needs"),
        ("--teacher=big", "--teacher=big: needs --algorithm=distill"),
        ("--algorithm=distill", "name the model to learn from in --teacher"),
        ("--mask_high=0.5", "--mask_high above it"),
        ("--decay_floor=0.1", "needs --decay="),
    ],
)
def test_a_name_that_is_unknown_or_a_flag_that_would_be_ignored_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        checked(*flags.split())
