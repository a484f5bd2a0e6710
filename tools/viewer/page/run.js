// The run as the server last told it, and the episodes that the filters leave.

import { outcomeOf, words } from "./dom.js";
import { state } from "./state.js";

export const run = { settings: {}, metrics: [], evaluations: [], shards: [], episodes: [] };
export const episodesOf = new Map();
let lastAnswer = "";

async function answer(path, options) {
  const response = await fetch(path, options);
  const text = await response.text();
  if (response.ok) return text;
  throw new Error(text.startsWith("{") ? JSON.parse(text).error : text);
}

export const ask = async (path, options) => JSON.parse(await answer(path, options));

/** Returns whether anything changed. */
export async function refresh() {
  const { fresh, ...rest } = await ask(`api/run?${new URLSearchParams({ since: run.cursor ?? "" })}`);
  const text = JSON.stringify(rest);
  if (text === lastAnswer) return false;
  lastAnswer = text;
  Object.assign(run, rest);
  for (const [shard, lines] of Object.entries(fresh)) episodesOf.set(shard, parsed(shard, lines));
  const present = new Set(run.shards);
  for (const shard of episodesOf.keys()) if (!present.has(shard)) episodesOf.delete(shard);
  const times = new Map(run.shards.map((shard) => [shard, timeOf(shard)]));
  run.shards.sort((a, b) => times.get(b) - times.get(a));
  run.episodes = run.shards.flatMap((shard) => episodesOf.get(shard));
  return true;
}

const stageOf = (shard) => shard.split("-")[0];
const stepOf = (shard) => (stageOf(shard) === "episode" ? 0 : Number(shard.split("-").at(-1)) || 0);

function timeOf(shard) {
  if (shard.startsWith("eval-base")) return -2 - 1 / (1 + stepOf(shard));
  if (stageOf(shard) === "warm_start") return -1 / (1 + stepOf(shard));
  return stepOf(shard) + (stageOf(shard) === "eval" ? 0.5 : 0);
}

export const shardOf = ({ stage, step }) => `eval-${stage}-${String(step).padStart(6, "0")}`;

export function shardTitle(shard) {
  const [stage, kind] = shard.split("-");
  const step = stepOf(shard);
  if (run.verb === "evaluate") return `evaluation${step ? ` ${step + 1}` : ""}`; // stored as stage base, whatever the model
  if (stage === "eval") return `eval: ${words(kind ?? "")}${step ? ` ${step}` : ""}`;
  return stage === "step" || stage === "warm_start" ? `${words(stage)} ${step}` : shard;
}

const SERIAL = /(-seed\d+-(train|held_out))?[-_/:#. ]?(\d+|[0-9a-f]{8,64})$/;
const familyOf = (task) => task.replace(SERIAL, "") || task;

function parsed(shard, lines) {
  const [stage, step] = [stageOf(shard), stepOf(shard)];
  return lines.map(([task, harness, reward, ending, calls, tokens, tools, forks, note], number) => ({
    key: `${shard}/${number}`, shard, stage, step, number, family: familyOf(task),
    task, harness, reward, ending, calls, tokens, tools, forks, note,
  }));
}

/** A stage, a shard's name, or `all`. */
export const scope = () =>
  state.scope || (state.page === "effects" && run.shards.find((shard) => stageOf(shard) === "eval")) ||
  (run.shards.some((shard) => stageOf(shard) === "step") ? "step" : "all");

export function inScope() {
  const { from, to, search, task, family, harness } = state;
  const [chosen, terms] = [scope(), search.toLowerCase().split(/\s+/).filter(Boolean)];
  const has = (text) => terms.every((term) => text.includes(term));
  return run.episodes.filter((each) =>
    (chosen === "all" || each.stage === chosen || each.shard === chosen) &&
    (!from || each.step >= Number(from)) && (!to || each.step <= Number(to)) &&
    (!task || each.task === task) && (!family || each.family === family) &&
    (!harness || each.harness === harness) &&
    (!terms.length || has(`${each.task} ${each.harness} ${each.note}`.toLowerCase())));
}

export function listed() {
  const { outcome, ending, sort } = state;
  const kept = inScope().filter((each) =>
    (!outcome || (outcome === "forked" ? each.forks : outcomeOf(each.reward) === outcome)) &&
    (!ending || each.ending === ending));
  if (!sort) return kept;
  const [field, sign] = sort.startsWith("-") ? [sort.slice(1), -1] : [sort, 1];
  const value = (each) => each[field] ?? -Infinity;
  return kept.sort((a, b) => sign * ((value(a) > value(b)) - (value(a) < value(b))));
}

/** The pass rate leaves out what the infrastructure broke. */
export function tally(episodes) {
  let [scored, passed] = [0, 0];
  for (const { reward } of episodes) {
    scored += reward != null;
    passed += reward >= 1;
  }
  return { scored, passed, broken: episodes.length - scored, rate: scored ? passed / scored : null };
}

export function harnessTip(harness) {
  const names = run.components ?? [];
  const isBuiltIn = /^\d+$/.test(harness) && harness.length === names.length;
  return isBuiltIn ? names.map((name, at) => `${name} ${harness[at]}`).join(" · ") : harness;
}
