// Managed jobs: a row for each launch, and a page at a time of an opened sweep.

import { recall, remember } from "./address.js";
import { call } from "./api.js";
import { bar, button, byId, changed, duration, el, empty, keyed, now, ranFor, toggle, update } from "./dom.js";
import { ending } from "./ending.js";
import { noteHoldings } from "./gpus.js";
import { panelButton } from "./panel.js";
import { badge, cause, hasEnded, inWords, tone } from "./states.js";

/** @typedef {import("./api.js").Fields} Fields */

const PAGE = 50;
const TONES = ["good", "bad", "over", "busy", "waiting"];
let launchesShown = recall("launches", PAGE);
/** @type {Record<string, number[]>} For each opened sweep, the first id of every page so far. */
const opened = recall("open", {});

/** @type {(ids: string, pages: number[]) => void} No pages close the sweep. */
function turnTo(ids, pages) {
  if (pages.length > 0) opened[ids] = pages;
  else delete opened[ids];
  remember("open", opened);
  changed();
}

for (const id of ["search", "state"]) {
  byId(id).value = recall(id, "");
  byId(id).addEventListener("input", () => {
    for (const pages of Object.values(opened)) pages.length = 1;
    remember("open", opened);
    remember(id, byId(id).value);
    changed();
  });
}

/** @type {(sweep: string) => number[]} */
const range = (sweep) => sweep.split("-").map(Number);

/** @type {(row: Fields) => number} how many runs its summary counts */
const size = ({ summary }) => Object.values(summary.counts).reduce((sum, count) => sum + count, 0);

/** @returns {Promise<Node[]>} */
export async function jobs() {
  const words = byId("search").value.trim();
  const states = byId("state").value.split(" ").filter(Boolean);
  const [filter, isFiltered] = [{ search: words || null, states }, words !== "" || states.length > 0];
  /** @type {string[]} */
  const heard = [];
  const request = { ...filter, summarize: true, limit: launchesShown };
  const listing = await call("jobs/queue", request, ({ warning }) => warning && heard.push(warning));
  // Old states must not pass for current ones, however far the page is scrolled.
  const doubts = heard.filter((warning) => warning.includes("what was last known"));
  update(byId("doubts"), doubts.map((doubt) => el("div", doubt)));
  const warnings = heard.filter((warning) => !doubts.includes(warning)).map((warning) => el("p.warning", warning));
  /** @type {Fields[]} */
  const found = listing.jobs;
  await noteRunning();
  if (listing.held_back > 0) {
    warnings.push(el("p.warning", `Held back on this computer: ${listing.held_back}. The daemon must run to submit them.`));
  }
  if (found.length === 0) {
    const none = "No managed jobs yet. `tow jobs launch task.yaml` submits one that needs no open laptop.";
    return [el("div", warnings), empty(isFiltered ? "No job matches." : none)];
  }
  // A filter chooses the rows, but a sweep's row tells of the whole sweep.
  const sweeps = found.filter((one) => one.summary);
  /** @type {Fields[]} */
  const wholes = isFiltered && sweeps.length > 0 ? await summaries({ jobs: sweeps.map((one) => range(one.sweep)) }) : sweeps;
  const rowsOf = async (/** @type {Fields} */ one) => {
    if (!one.sweep) return [job(one, "")];
    const whole = one.summary && wholes.find((own) => own.sweep === one.sweep);
    return whole ? sweep(whole, isFiltered ? size(one) : 0, filter) : [];
  };
  const rows = await Promise.all(found.map(rowsOf));
  const header = ["Id", "Name", "State", "Progress", "Resources", "Site", "Submitted", "Ran", ""];
  const more = () => (remember("launches", (launchesShown += PAGE)), changed());
  return [
    el("div", warnings),
    el(
      "article.scrolls",
      el("table.list", el("thead", el("tr", header.map((name) => el("th", name)))), el("tbody", rows.flat())),
      new Set(found.map((one) => one.job_id)).size >= launchesShown && button("Older", "managed jobs", more, "more"),
    ),
  ];
}

/** @type {(filter: Fields) => Promise<Fields[]>} */
const summaries = async (filter) => (await call("jobs/queue", { ...filter, summarize: true })).jobs;

/** Whatever the filter shows. A pool's jobs take no more GPUs than its workers hold. */
async function noteRunning() {
  const running = await summaries({ states: ["STARTING", "RUNNING", "WINDING_DOWN"], skip_finished: true });
  const own = running.filter((one) => !one.pool && (one.summary || !one.sweep));
  noteHoldings("jobs", own.map((one) => (one.summary ? [one.sweep, size(one)] : [one.job_id, one.node_names])));
}

/** @type {(job: Fields) => HTMLElement[]} */
const place = (one) => [
  el("td.quiet.extra", one.summary?.sites.length > 1 ? "by site" : one.resources),
  el("td.quiet.extra", one.summary?.sites.join(", ") ?? one.region),
  el("td.time.extra", `${duration(now() - one.submitted_at)} ago`),
];

/** @type {(job: Fields) => string} What else ends when it is cancelled. */
function consequences({ task_id, task_count, in_pipeline, is_primary }) {
  const later = task_count - task_id - 1;
  if (in_pipeline && later > 0) return `The ${later > 1 ? `${later} later tasks` : "later task"} of its pipeline will be cancelled too.`;
  if (task_count > 1 && !in_pipeline && is_primary) return "Tasks that only serve the group's primary ones end with those.";
  return "Jobs that depend on it will be cancelled too.";
}

/** @type {(job: Fields, kind: string) => HTMLElement} */
function job(one, kind) {
  const task = one.task_count > 1 ? String(one.task_id) : null;
  const what = task ? `task ${task} of job ${one.job_id}` : `job ${one.job_id}`;
  const name = kind ? one.label || one.job_name : `${one.job_name} ${one.label}`.trim();
  const recoveries = one.recovery_count > 0 && `recoveries: ${one.recovery_count}`;
  const named = `It is ${task && one.task_name ? one.task_name : name}.`;
  const row = el(
    `tr.${kind}`,
    el("td.id", one.job_id),
    el("td.name", name, task && el("span.quiet", ` / ${one.task_name ?? task}`)),
    el("td", badge(one.status)),
    el("td.progress.quiet", [cause(one), recoveries].filter(Boolean).join("; ")),
    place(one),
    el("td.time.extra", ranFor(one)),
    el(
      "td.actions",
      !hasEnded(one.status) && ending("Cancel", what, `${named} ${consequences(one)} Its files stay.`, "jobs/cancel", { jobs: [one.job_id], task }),
      one.start_at !== null && panelButton("plots", what, { job: one.job_id, task }),
      panelButton("log", what, { managed: { job: one.job_id, task } }),
    ),
  );
  return keyed(row, what);
}

/** @type {(first: Fields, matches: number, filter: Fields) => Promise<HTMLElement[]>} `matches` is 0 with no filter. */
async function sweep(first, matches, filter) {
  /** @type {[string, number][]} */
  const counts = Object.entries(first.summary.counts);
  const ids = first.sweep;
  const what = `sweep ${ids}`;
  const words = counts.map(([state, count]) => `${count} ${inWords(state)}`).join(", ");
  // A sweep is ending only when all its jobs are.
  const order = ["RUNNING", "STARTING", "RECOVERING", "PENDING", "CANCELLING", "WINDING_DOWN"];
  const going = order.filter((own) => own in first.summary.counts);
  const state = going[0] ?? counts[counts.length - 1][0];
  const parts = counts.map(([own, count]) => /** @type {[string, number]} */ ([tone(own), count]));
  parts.sort(([one], [other]) => TONES.indexOf(one) - TONES.indexOf(other));
  const firstPage = [range(ids)[0]];
  const pages = matches === 1 ? firstPage : opened[ids];
  const row = el(
    "tr",
    el("td.id", ids),
    el("td.name", first.job_name),
    el("td", badge(state)),
    el("td.progress", bar(parts, words), el("span.quiet", words), matches > 0 && el("div", `The filter matches ${matches} of ${size(first)}.`)),
    place(first),
    el("td.extra"),
    el(
      "td.actions",
      going.length > 0 && ending("Cancel", what, "All its unfinished jobs end, whatever the filter shows, and so do jobs that depend on them.", "jobs/cancel", { jobs: [range(ids)] }),
      panelButton("results", what, { jobs: [range(ids)] }),
      matches !== 1 && toggle(Boolean(pages), ["Jobs", "Hide"], `of ${what}`, () => turnTo(ids, pages ? [] : firstPage)),
    ),
  );
  return [keyed(row, what), ...(pages ? await members(ids, pages, filter) : [])];
}

/** @type {(ids: string, pages: number[], filter: Fields) => Promise<HTMLElement[]>} */
async function members(ids, pages, filter) {
  const request = { ...filter, jobs: [[pages.at(-1), range(ids)[1]]], limit: PAGE + 1 };
  /** @type {Fields[]} */
  const found = (await call("jobs/queue", request)).jobs;
  const next = [...new Set(found.map((one) => one.job_id))][PAGE];
  const rows = found.filter((one) => one.job_id !== next).map((one) => job(one, "member"));
  const turns = [
    pages.length > 1 && button("Previous", `jobs of sweep ${ids}`, () => turnTo(ids, pages.slice(0, -1))),
    next && button("Next", `jobs of sweep ${ids}`, () => turnTo(ids, [...pages, next])),
  ];
  if (turns.some(Boolean)) rows.push(keyed(el("tr.member", el("td"), Object.assign(el("td", turns), { colSpan: 8 })), `pages of ${ids}`));
  return rows;
}
