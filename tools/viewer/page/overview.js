// Headline metrics, learning curves, evaluations and settings.

import { curve, interval } from "./charts.js";
import { card, count, empty, decimal, html, percent, plural, points, table, words } from "./dom.js";
import { switcher } from "./filters.js";
import { harnessTip, run, sampled, shardOf, shardTitle, tally } from "./run.js";
import { signalCard } from "./signal.js";
import { NO_FILTERS, go, link, state } from "./state.js";

const FIRST = ["reward_mean", "loss", "entropy", "gradient_norm", "logprob_gap", "sampled_tokens", "tool_calls"];

const MEANS = ["source_rewards", "reward_parts"];
const IN_THE_SIGNAL_CARD = ["harness_signal", "harness_groups", "starved_harnesses"];

const episodesWith = (changes) => ({ ...NO_FILTERS, page: "episodes", at: "", ...changes });
const range = (score) => `${percent(score.low, 0)} to ${percent(score.high, 0)}`;
const onpick = (step) => go(episodesWith({ scope: "step", from: step, to: step }));

/** Counts such as `endings` are left out of a step where they are zero. */
function series(lines) {
  const found = new Map();
  for (const { step, ...metrics } of lines) {
    for (const [name, value] of Object.entries(metrics)) {
      if (typeof value === "number" || value === null) found.set(name, (each) => each[name]);
      else if (value?.constructor === Object && !IN_THE_SIGNAL_CARD.includes(name)) {
        const absent = MEANS.includes(name) ? NaN : 0;
        for (const part in value) found.set(`${name}.${part}`, (each) => each[name] && (each[name][part] ?? absent));
      }
    }
  }
  const line = (read) => lines.map((each) => ({ x: each.step, y: read(each) }))
    .filter(({ x, y }) => Number.isFinite(x) && Number.isFinite(y));
  return new Map([...found].map(([name, read]) => [name, line(read)]).filter(([, each]) => each.length));
}

function tiles(own) {
  const [last, step, all] = [run.evaluations.at(-1), run.metrics.at(-1), tally(own)];
  const tile = (name, value, note) =>
    html.div("card tile", html.span("dim", name), html.b("", value), html.span("dim", note));
  const tokens = own.reduce((sum, each) => sum + each.tokens, 0);
  const shown = run.episodes.filter((each) => each.demonstration);
  return html.div("tiles",
    last ? tile(run.verb === "evaluate" ? "pass@1" : `pass@1, ${words(last.stage)}`, percent(last.pass_at_1), range(last))
      : tile("pass@1", percent(all.rate), `over ${count(all.scored)} scored`),
    Object.entries(last?.pass_at_k ?? {}).map(([k, each]) => tile(`pass@${k}`, percent(each.mean), range(each))),
    last?.gain && tile(`gain over ${words(last.gain.over)}`, points(last.gain.mean),
      `${points(last.gain.low)} to ${points(last.gain.high)} points`),
    step && tile("step", count(step.step), `of ${run.settings.steps ?? "?"}`),
    step && tile("reward", decimal(step.reward_mean), "mean of the last step"),
    tile("episodes", count(own.length), `${count(all.broken)} not scored`),
    shown.length > 0 && tile("demonstrations", count(shown.length), `${count(tally(shown).broken)} left out`),
    tile("sampled tokens", decimal(tokens), `in ${plural(run.shards.length, "shard")}`));
}

function marks() {
  const scored = run.evaluations.filter((each) => each.pass_at_1 != null);
  return scored.map((each) => ({
    x: each.step, y: each.pass_at_1, low: each.low, high: each.high,
    label: each.stage !== "step" && words(each.stage),
    tip: `${shardTitle(shardOf(each))}\npass@1 ${percent(each.pass_at_1)} (${range(each)})`,
    href: link(episodesWith({ scope: shardOf(each) })),
  }));
}

function curves(all, smoothing) {
  const name = all.has(state.metric) ? state.metric : all.has("reward_mean") ? "reward_mean" : [...all.keys()][0];
  const shown = name === "reward_mean" ? marks() : [];
  return card(name, [
    shown.length > 0 && html.span("key", "● held-out pass@1, 95% interval"),
    switcher("smooth", [["", "raw"], ["0.6", "smooth"], ["0.9", "smoother"]]),
  ], html.div("large", curve({ line: all.get(name), marks: shown, smoothing, onpick })));
}

/** JSON holds NaN as null, which leaves no point on the line. */
const latest = (name, line) =>
  (run.metrics.at(-1)[name] === null ? html.span("missed", "not finite") : decimal(line.at(-1).y));

function warmStart() {
  const line = series(run.warm_start_metrics).get("loss");
  const pick = (step) => go(episodesWith({ scope: "warm_start", from: step, to: step }));
  return line && card("The warm start's loss", decimal(run.warm_start_metrics.at(-1).loss), curve({ line, onpick: pick }));
}

function small([name, line], smoothing) {
  const title = html.a({ href: link({ metric: name }), onclick: () => document.querySelector("main").scrollTo(0, 0) }, name);
  return card(title, latest(name, line), curve({ line, smoothing, onpick }));
}

function evaluations() {
  const chosen = run.evaluations.find((each) => shardOf(each) === state.evaluation) ?? run.evaluations.at(-1);
  const cells = (score, origin) => [
    interval({ mean: score.pass_at_1, low: score.low, high: score.high, origin }),
    percent(score.pass_at_1), html.span("dim", range(score)), decimal(score.reward_mean),
    html.span("dim", count(score.episodes))];
  const heads = ["", "pass@1", "95% interval", "reward", "n"];
  const stages = run.evaluations.map((each) => [
    html.a({ href: link({ evaluation: shardOf(each) }), "aria-current": each === chosen && "true" },
      shardTitle(shardOf(each)).replace("eval: ", "")),
    ...cells(each)]);
  const harnesses = Object.entries(chosen.harnesses ?? {}).sort(([, a], [, b]) => a.pass_at_1 - b.pass_at_1)
    .map(([harness, score]) => [
      html.a({ class: "mono", tip: harnessTip(harness), href: link(episodesWith({ scope: shardOf(chosen), harness })) }, harness),
      ...cells(score, chosen.pass_at_1)]);
  const sources = Object.entries(chosen.sources ?? {}).map(([source, score]) => [
    html.a({ href: link(episodesWith({ scope: shardOf(chosen), source })) }, source),
    ...cells(score, chosen.pass_at_1)]);
  const tried = chosen.held_out_tasks ? `${count(chosen.tasks)} of ${count(chosen.held_out_tasks)} ` : "";
  return [
    card("Evaluations", `on ${tried}held-out tasks`, table([run.verb === "evaluate" ? "" : "stage", ...heads], stages)),
    sources.length > 0 && card("By source", shardTitle(shardOf(chosen)), table(["source", ...heads], sources)),
    card("By harness", `${shardTitle(shardOf(chosen))}, worst first`, table(["harness", ...heads], harnesses))];
}

function breakdown(title, field, episodes, label = String) {
  const groups = [...Map.groupBy(episodes, (each) => each[field])].sort(([, a], [, b]) => b.length - a.length);
  return episodes.some((each) => each[field]) && card(title, "", table([field, "episodes", "pass@1"], groups.map(([name, some]) => [
    html.a({ href: link(episodesWith({ scope: "all", [field]: name })) }, label(name)),
    count(some.length), percent(tally(some).rate)])));
}

const pairs = (entries) =>
  html.div("pairs mono", entries.map(([name, value]) => html.div("", html.span("dim", name), value)));

const settings = () =>
  card("Settings", "", pairs(Object.entries(run.settings).map(([name, value]) => [`--${name}=`, String(value)])));

export function overview() {
  const [all, smoothing] = [series(run.metrics), Math.min(0.99, Math.max(0, Number(state.smooth) || 0))];
  const own = sampled();
  const side = [run.evaluations.length > 0 && evaluations(), warmStart(),
    breakdown("All episodes by source", "source", own), breakdown("How episodes ended", "ending", own, words)];
  const rank = ([name]) => (FIRST.includes(name) ? FIRST.indexOf(name) : FIRST.length);
  const { moving = [], flat } = Object.groupBy([...all].sort((a, b) => rank(a) - rank(b)),
    ([, line]) => (line.every(({ y }) => y === line[0].y) ? "flat" : "moving"));
  const charts = all.size > 0 && [
    curves(all, smoothing),
    signalCard(episodesWith),
    moving.length > 0 && html.div("multiples", moving.map((each) => small(each, smoothing))),
    flat && card("Unchanged so far", "", pairs(flat.map(([name, line]) => [`${name} `, latest(name, line)])))];
  return html.div("page stack", tiles(own),
    !run.episodes.length && !charts && empty("Nothing is stored yet. It will appear here as it comes."),
    charts ? html.div("columns", html.div("stack", charts), html.div("stack", side)) : html.div("cards", side),
    settings());
}
