"""An evaluation as tables and sentences."""

from whiffletree.rollout.eval.behaviours import Behaviours
from whiffletree.rollout.eval.comparison import Comparison, Paired
from whiffletree.rollout.eval.effects import Effect
from whiffletree.rollout.eval.intervals import Estimate
from whiffletree.rollout.eval.invalid_calls import CallCounts
from whiffletree.rollout.eval.scores import Evaluation, Score, Spread
from whiffletree.tools.display import SCORE_COLUMNS, print_table, score_cells, tasks_tried


def print_findings(result: Evaluation) -> None:
    k = max(result.pass_at_k, default=0)
    columns = [*SCORE_COLUMNS, *[f"pass@{k}"] * bool(k), "invalid calls"]
    apart = [("trained in", result.trained_in)] if result.trained_in else []
    rows = [*result.harnesses.items(), *apart, ("all", result)]
    print_table(["harness", *columns], ([name, *_cells(each, k)] for name, each in rows))
    if result.sources:
        print()
        print_table(["source", *columns], ([n, *_cells(s, k)] for n, s in result.sources.items()))
    print(f"\nScored on {tasks_tried(result)}.")
    if result.verifier_errors:
        print(
            f"The verifier broke in {result.verifier_errors} episodes, which count as not passed."
        )
    if len(result.pass_at_k) > 1:
        print(", ".join(f"pass@{k} {_ranged(each)}" for k, each in result.pass_at_k.items()))
    if result.spread:
        print(_spread(result.spread))
    if result.calls:
        print(_invalid(result.calls))
    if not result.trainable:
        print("An endpoint gave these replies, so the episodes are not trainable.")
    if result.effects:
        _print_effects(result.effects)
    if result.comparison:
        _print_comparison(result.comparison)
    if result.behaviours:
        _print_behaviours(result.behaviours)


def _cells(score: Score, k: int) -> list[str]:
    calls = score.calls
    at_k = _ranged(score.pass_at_k[k]) if k in score.pass_at_k else "-"
    invalid = f"{calls.invalid} of {calls.invalid + calls.valid}" if calls else "-"
    return [*score_cells(score), *[at_k] * bool(k), invalid]


def _ranged(estimate: Estimate) -> str:
    return f"{estimate.mean:.2f} ({estimate.low:.2f} to {estimate.high:.2f})"


def _points(share: float) -> str:
    count = round(abs(100 * share))
    return f"{count} point{'s' * (count != 1)}"


def _spread(spread: Spread) -> str:
    if not spread.gap:
        return "Every harness has the same pass@1."
    return (
        f"The worst harness is {spread.worst}, {_points(spread.gap)} below {spread.best}. "
        f"Chance alone gives a spread of up to {_points(spread.by_chance)}."
    )


def _invalid(calls: CallCounts) -> str:
    return (
        f"Invalid calls: {calls.malformed} malformed, {calls.unknown_tool} to an unknown tool, "
        f"{calls.bad_arguments} with bad arguments."
    )


def _print_effects(effects: list[Effect]) -> None:
    print("\nAgainst each component's level 0, with 95% intervals, this model")
    for each in sorted(effects, key=lambda each: (each.low <= 0 <= each.high, each.mean)):
        if each.low <= 0 <= each.high:
            change = f"shows no clear change with {each.name}: {100 * each.mean:+z.0f}"
        else:
            change = (
                f"{'loses' if each.mean < 0 else 'gains'} {_points(each.mean)} with {each.name}"
            )
        print(f"  {change} ({100 * each.low:+z.0f} to {100 * each.high:+z.0f})")
    print("Of effects that are really nil, about one in twenty looks clear by chance.")


def _print_comparison(comparison: Comparison) -> None:
    if not comparison.pass_at_1:
        print(f"\nNo task was scored both here and in {comparison.against}.")
        return
    paired_by = "task and harness" if comparison.same_harnesses else "task, across other harnesses"
    print(f"\nAgainst {comparison.against}, paired by {paired_by}:")
    rows = [
        ("pass@1", comparison.pass_at_1),
        ("mean reward", comparison.reward),
        ("tool calls, both solved", comparison.tool_calls),
        ("sampled tokens, both solved", comparison.sampled_tokens),
    ]
    print_table(
        ["", "tasks", "there", "here", "change (95%)", "p"],
        ([name, *_paired_cells(each)] for name, each in rows if each),
    )
    if comparison.by_ids:
        print("The comparison went by ids: one side holds no digests of its tasks' content.")


def _paired_cells(paired: Paired) -> list[str]:
    cells, test = [str(paired.tasks), f"{paired.before:.2f}", f"{paired.after:.2f}"], paired.change
    if not test:
        return [*cells, f"{paired.after - paired.before:+z.2f} (no interval)", "-"]
    change = f"{test.mean:+z.2f} ({test.low:+z.2f} to {test.high:+z.2f})"
    return [*cells, change, f"{test.p_value:.2g}"]


def _print_behaviours(found: Behaviours) -> None:
    failed = found.unlabelled_episodes
    print(
        f"\nBehaviours in {found.episodes} episodes, model-labelled by {found.model_labelled_by}"
        + f"; the judge failed on {failed} more" * bool(failed)
    )
    if found.scores:
        print_table(
            ["behaviour", "0.2 to 1 (95%)"],
            ([name.replace("_", " "), _ranged(each)] for name, each in found.scores.items()),
        )
