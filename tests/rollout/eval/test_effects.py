import numpy as np
import pytest
from scipy import stats

from whiffletree.harness_space.part import Part
from whiffletree.harness_space.selection import select_harnesses
from whiffletree.harness_space.space import STANDARD, Space
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.effects import component_effects
from whiffletree.rollout.execution.assignment import evaluation_jobs

HELD_OUT = select_harnesses("held_out")


def outcome(task, harness, reward):
    return Episode(str(task), harness, (), reward, "broken" if reward is None else None)


def evaluated(rng, jobs):
    """Tasks are easy or hard, and half of them lose 30 points with opaque names."""
    chance, loss = rng.choice([0.35, 0.95], 999), rng.choice([0, 0.3], 999)
    return [
        outcome(
            job.task,
            job.harness.id,
            float(luck < chance[job.task] - loss[job.task] * (job.harness.id[1] == "2")),
        )
        for job, luck in zip(jobs, rng.random(len(jobs)), strict=True)
    ]


@pytest.mark.parametrize(
    ("tasks", "count", "attempts"), [(144, 144, 1), (54, 54, 3), (48, 144, 1), (8, 144, 1)]
)
def test_intervals_cover_about_95_percent_in_the_held_out_harnesses(tasks, count, attempts):
    rng, covered, opaque = np.random.default_rng(0), [], []
    jobs = evaluation_jobs(range(tasks), HELD_OUT, count, 0, attempts)
    for _ in range(150):
        effects = {e.name: e for e in component_effects(evaluated(rng, jobs), STANDARD)}
        assert len(effects) == 10
        opaque.append(effects["opaque tool names"].mean)
        covered += [e.low <= -0.15 * ("opaque" in e.name) <= e.high for e in effects.values()]
    assert 0.935 <= np.mean(covered) <= 0.97
    assert np.mean(opaque) == pytest.approx(-0.15, abs=0.03)


def test_a_level_gets_no_blame_for_the_company_that_it_keeps():
    """The held-out harnesses are not orthogonal, so plain means by level would be wrong."""
    outcomes = [outcome(t, h.id, float(h.id[1] != "2")) for t in range(3) for h in HELD_OUT]
    means = {(e.component, e.level): e.mean for e in component_effects(outcomes, STANDARD)}
    assert means.pop(("tools", 2)) == pytest.approx(-1)
    assert list(means.values()) == pytest.approx([0] * 9)


def test_with_two_harnesses_of_a_users_space_it_is_the_paired_t_interval():
    class Rude(Part):
        pass

    plain, rude = np.random.default_rng(0).integers(2, size=(2, 20)).astype(float)
    outcomes = [
        outcome(t, h, r) for h, own in (("0", plain), ("1", rude)) for t, r in enumerate(own)
    ]
    others = [outcome(0, "codex", 1), outcome(0, "2", 1), outcome(0, "1", None)]
    [effect] = component_effects(outcomes + others, Space({"tone": (Part(), Rude())}))
    assert effect.name == "tone level 1 (Rude)"
    expected = stats.ttest_rel(rude, plain).confidence_interval()
    assert (effect.low, effect.high) == pytest.approx(expected)


def test_what_the_data_cannot_tell_is_left_out():
    def found(harnesses, tasks=6):
        outcomes = [outcome(t, h, 1.0) for t in range(tasks) for h in harnesses.split()]
        return [(e.component, e.level, e.high > 0.1) for e in component_effects(outcomes, STANDARD)]

    assert found("00000 11000 00200") == [("observation", 2, True)]
    assert found("10000 20000") == found("00000 10000", tasks=1) == found("codex") == []
