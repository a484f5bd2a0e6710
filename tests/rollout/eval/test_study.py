"""A study's metrics, its file and its plot."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec.structs import replace

from whiffletree.engine.jobs.study_plan import StudyConfig
from whiffletree.proxy.errors import InputError
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.eval.study.plot import plot
from whiffletree.rollout.eval.study.results import (
    MODELS,
    metric,
    outcome,
    outcomes,
    read_study,
    rests_on,
    write_study,
)
from whiffletree.rollout.eval.study.summaries import (
    Summary,
    read_summaries,
    summaries_file,
    summarise,
    write_summaries,
)
from whiffletree.rollout.store.run_folder import flattened
from whiffletree.tools.flags import parse
from whiffletree.tools.study import _print_study

DOCS = Path(__file__).parents[3] / "docs"
SAMPLE = Path(__file__).parents[2] / "data/study"


def seeds(*rewards):
    return [
        [Episode(f"t{n}", "h", (), r, "broke" if r is None else None) for n, r in enumerate(each)]
        for each in rewards
    ]


def outcome_of(episodes):
    by_seed = zip(*episodes.values(), strict=True)
    return outcome(
        [
            [summarise("base", m, e) for m, own in zip(episodes, seed, strict=True) for e in own]
            for seed in by_seed
        ]
    )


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


def test_the_cli_study_is_large_enough_to_tell_a_difference_of_15_points():
    preset, rng, told = parse(StudyConfig, ["--config=study_cli"]), np.random.default_rng(0), 0
    seeds, tasks = shape = preset.seeds, preset.eval_episodes
    for _ in range(400):
        gain = 0.15 + rng.normal(0, 0.08, (seeds, 1)) + rng.normal(0, 0.1, tasks)
        multi, single = rng.random(shape) < 0.6 + gain, rng.random(shape) < 0.6
        told += metric(multi.astype(float) - single, least=-1).low > 0
    assert told / 400 >= 0.85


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
    found = outcome_of(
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
    nothing = outcome_of(dict.fromkeys(("warm_start", "single", "multi"), seeds([None])))
    rows = {"<b>&": study.outcomes["base"], "broken": nothing}
    svg = ElementTree.fromstring(plot(replace(study, planned_seeds=[0, 1, 2], outcomes=rows)))
    assert "<b>&" in list(svg.itertext())
    assert "Partial study: 2 of 3 seeds" in "".join(svg.itertext())
    assert len(svg.findall("{*}circle")) == (3 + 1) * (2 + 1)


def test_episodes_of_a_task_that_was_edited_between_parts_are_not_paired():
    def ran(*digests):
        made = ([[Episode("t", "h", (), 1.0, task_digest=each)]] for each in digests)
        return outcome_of(dict(zip(("warm_start", "single", "multi"), made, strict=True)))

    assert ran("", "a", "a").tasks == 1
    with pytest.raises(InputError, match="task t: was edited"):
        ran("a", "a", "b")


def test_a_study_shows_rewards_short_of_a_pass_and_verifiers_that_broke(capsys):
    def seed(reward):
        broken = Episode("b", "h", (), 0.0, verifier_error=True)
        return [*(Episode("a", "h", (), each) for each in (reward, reward)), broken]

    found = outcome_of(
        {model: [seed(0.2), seed(0.8)] for model in ("warm_start", "single", "multi")}
    )
    _print_study(replace(read_study(SAMPLE), outcomes={"base": found}))
    printed = " ".join(capsys.readouterr().out.split())
    assert "(2 tasks, 6 verifier errors) warm_start 0.00 0.00 0.00" in printed
    assert "(mean reward of multi) 0.10 0.40 0.25" in printed


def in_the_mix(extra_calls):
    """`single` solves only the tasks of harness a; `multi` solves all, with more calls in b."""
    solves = {"warm_start": "", "single": "a", "multi": "ab"}
    calls = {("single", "a"): 3, ("multi", "a"): 1 + extra_calls, ("multi", "b"): 9}
    return [
        Summary("mix", m, h + n, "", h, float(h in solves[m]), made, made, int(m == "single"))
        for m in MODELS
        for h in "ab"
        for n in "12"
        for made in [calls.get((m, h), 0)]
    ]


def test_the_mix_has_a_row_for_each_harness_and_calls_count_only_where_both_solved(capsys):
    found = outcomes([in_the_mix(0), in_the_mix(1)])
    gaps = {where: each.differences["multi - single"].mean for where, each in found.items()}
    assert list(gaps.items()) == [("mix", 0.5), ("a", 0), ("b", 1)]
    [(name, calls)] = found["mix"].tool_calls.items()
    assert (name, calls.tasks, calls.before, calls.after) == ("multi - single", 4, 3, 1.5)
    assert calls.change.high == pytest.approx(-1.5 + 12.706 * 0.5, abs=1e-3)
    shares = {"warm_start": [None, None], "single": [0.4, 0.4], "multi": [0, 0]}
    assert (found["mix"].invalid_calls, found["b"].tool_calls) == (shares, {})
    _print_study(replace(read_study(SAMPLE), outcomes=found))
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.count("primary") == 1 and printed.index("primary") < printed.index("a (2 tasks)")
    assert "(invalid calls of warm_start) - - - (invalid calls of single) 0.40 0.40 0.40" in printed
    assert "mix multi - single 4 1.50 - 3.00" in printed


def test_a_seeds_file_survives_a_checkout_on_windows_and_damage_is_named(tmp_path):
    write_summaries(path := tmp_path / "seed-0.jsonl", in_the_mix(0))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_summaries(path) == in_the_mix(0)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"seed-0\.jsonl: .*truncated"):
        read_summaries(path)


def test_the_stored_cli_study_follows_from_its_seeds_and_from_no_fewer_lines():
    study = read_study(folder := DOCS / "study_cli")
    seeds = [read_summaries(summaries_file(folder, seed)) for seed in study.finished_seeds]
    assert rests_on(study, seeds)
    assert plot(replace(study, outcomes=outcomes(seeds))) == (folder / "study.svg").read_text()
    for kept in seeds[0][:-1], seeds[0][1:], seeds[0][:100], []:
        assert not rests_on(study, [kept, *seeds[1:]])
    preset = flattened(parse(StudyConfig, ["--config=study_cli"]))
    assert {name: preset[name] for name in study.protocol} == study.protocol
