"""A study's metrics, its file and its plot."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec.structs import replace
from support import episode

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.study.plot import plot
from whiffletree.rollout.eval.study.results import metric, outcome, read_study, write_study
from whiffletree.tools.study import _print_study

SAMPLE = Path(__file__).parents[2] / "data/study"


def seeds(*rewards):
    return [[episode(r, task=f"t{n}") for n, r in enumerate(each)] for each in rewards]


@pytest.mark.parametrize(
    ("of_seeds", "of_tasks", "tasks"), [(0, 0, 126), (0.1, 0, 126), (0.05, 0.3, 42), (0, 0.4, 7)]
)
def test_the_interval_covers_whether_seeds_or_tasks_vary(of_seeds, of_tasks, tasks):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(600):
        gain = rng.uniform(-of_seeds, of_seeds, (3, 1)) + rng.uniform(-of_tasks, of_tasks, tasks)
        multi, single = rng.random((3, tasks)) < 0.55 + gain, rng.random((3, tasks)) < 0.4
        found = metric(multi.astype(float) - single, least=-1)
        covered += found.low <= 0.15 <= found.high
    assert covered / 600 >= 0.94


def test_with_tasks_that_agree_the_interval_is_students_over_seeds():
    found = metric(np.repeat([[0.1], [0.2], [0.3]], 100, axis=1), least=-1)
    assert (found.mean, found.high - found.mean) == pytest.approx(
        (0.2, 4.3027 * 0.1 / 3**0.5), 1e-4
    )


def test_no_spread_is_not_certainty_and_one_seed_gives_no_interval():
    assert metric(np.zeros((3, 10)), least=0).high == pytest.approx(0.3)
    assert metric(np.eye(1, 30).reshape(3, 10), least=0).high > 0.3
    assert metric(np.ones((1, 10)), least=0).low is None


def test_a_task_that_broke_anywhere_is_left_out_everywhere():
    found = outcome(
        {
            "warm_start": seeds([0, 0, 1], [0, 0, 1]),
            "single": seeds([1, 0.9, 1], [0, 0, None]),
            "multi": seeds([1, 1, 0], [1, 1, 0]),
        }
    )
    assert (found.tasks, found.failed_episodes) == (2, 1)
    assert found.pass_at_1["single"].by_seed == [0.5, 0]
    assert found.differences["multi - single"].by_seed == [0.5, 1]


def test_the_stored_sample_opens_and_a_newer_format_is_refused(tmp_path):
    study = read_study(SAMPLE)
    assert study.standing == "2 of 2 seeds finished"
    assert len(study.outcomes["held_out"].differences["multi - single"].by_seed) == 2
    write_study(tmp_path, replace(study, format_version=2))
    with pytest.raises(InputError, match=r"study\.json: format version 2"):
        read_study(tmp_path)


def test_the_plot_marks_each_seed_says_what_is_missing_and_keeps_names_as_text():
    study = read_study(SAMPLE)
    nothing = outcome(dict.fromkeys(("warm_start", "single", "multi"), seeds([None])))
    outcomes = {"<b>&": study.outcomes["base"], "broken": nothing}
    svg = ElementTree.fromstring(plot(replace(study, planned_seeds=[0, 1, 2], outcomes=outcomes)))
    assert "<b>&" in list(svg.itertext())
    assert "Partial study: 2 of 3 seeds" in "".join(svg.itertext())
    assert len(svg.findall("{*}circle")) == (3 + 1) * (2 + 1)


def test_episodes_of_a_task_that_was_edited_between_parts_are_not_paired():
    def ran(*digests):
        made = ([[Episode("t", "h", (), 1.0, task_digest=each)]] for each in digests)
        return outcome(dict(zip(("warm_start", "single", "multi"), made, strict=True)))

    assert ran("", "a", "a").tasks == 1
    with pytest.raises(InputError, match="task t: was edited"):
        ran("a", "a", "b")


def test_a_study_shows_rewards_short_of_a_pass_and_verifiers_that_broke(capsys):
    def seed(reward):
        broken = Episode("b", "h", (), 0.0, verifier_error=True)
        return [*(Episode("a", "h", (), each) for each in (reward, reward)), broken]

    found = outcome({model: [seed(0.2), seed(0.8)] for model in ("warm_start", "single", "multi")})
    _print_study(replace(read_study(SAMPLE), outcomes={"base": found}))
    printed = " ".join(capsys.readouterr().out.split())
    assert "(2 tasks, 6 verifier errors) warm_start 0.00 0.00 0.00" in printed
    assert "(mean reward of multi) 0.10 0.40 0.25" in printed
