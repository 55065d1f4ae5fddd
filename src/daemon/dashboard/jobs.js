// Managed jobs: a row for each launch, and a page at a time of an opened sweep.

import { call } from "./api.js";
import { badge, bar, button, byId, changed, duration, el, empty, ending, hasEnded, inWords, now, ranFor, tone } from "./dom.js";
import { showLog } from "./log.js";

/** @typedef {import("./api.js").Fields} Fields */

const PAGE = 50;
const TONES = ["good", "bad", "over", "busy", "waiting"];
let launchesShown = PAGE;
/** @type {Map<string, number[]>} For each opened sweep, the first id of every page so far. */
const opened = new Map();

for (const id of ["search", "state"]) {
  byId(id).addEventListener("input", () => {
    launchesShown = PAGE;
    opened.clear();
    changed();
  });
}

/** @type {(sweep: string) => number[]} */
const range = (sweep) => sweep.split("-").map(Number);

/** @type {(row: Fields) => number} how many of its jobs pass the filter */
const size = ({ summary }) => Object.values(summary?.counts ?? {}).reduce((sum, count) => sum + count, 0);

/** @returns {Promise<Node[]>} */
export async function jobs() {
  const words = byId("search").value.trim();
  const states = byId("state").value.split(" ").filter(Boolean);
  const filter = { search: words || null, states };
  const request = { ...filter, summarize: true, limit: launchesShown };
  /** @type {Node[]} */
  const warnings = [];
  const listing = await call("jobs/queue", request, ({ warning }) => warning && warnings.push(el("p.warning", warning)));
  /** @type {Fields[]} */
  const found = listing.jobs;
  if (listing.held_back > 0) {
    warnings.push(el("p.warning", `Held back on this computer: ${listing.held_back}. The daemon must run to submit them.`));
  }
  if (found.length === 0) {
    const none = "No managed jobs yet. `tow jobs launch task.yaml` submits one that needs no open laptop.";
    return [el("div", warnings), empty(words || states.length ? "No job matches." : none)];
  }
  const rows = await Promise.all(found.map((one) => (size(one) > 1 ? sweep(one, filter) : [job(one, "")])));
  const header = ["Id", "Name", "State", "Progress", "Resources", "Site", "Submitted", "Ran", ""];
  const more = () => ((launchesShown += PAGE), changed());
  return [
    el("div", warnings),
    el(
      "article.scrolls",
      el("table", el("thead", el("tr", header.map((name, at) => el(at > 3 && name ? "th.extra" : "th", name)))), el("tbody", rows.flat())),
      new Set(found.map((one) => one.job_id)).size >= launchesShown && button("Older", "managed jobs", more, "more"),
    ),
  ];
}

/** @type {(job: Fields) => HTMLElement[]} */
const place = (one) => [
  el("td.quiet.extra", one.summary?.sites.length > 1 ? "by site" : one.resources),
  el("td.quiet.extra", one.summary?.sites.join(", ") ?? one.region),
  el("td.time.extra", `${duration(now() - one.submitted_at)} ago`),
];

/** @type {(job: Fields, kind: string) => HTMLElement} */
function job(one, kind) {
  const task = one.task_count > 1 ? String(one.task_id) : null;
  const what = task ? `task ${task} of job ${one.job_id}` : `job ${one.job_id}`;
  const name = kind ? one.label || one.job_name : `${one.job_name} ${one.label}`.trim();
  const recoveries = one.recovery_count > 0 && `recoveries: ${one.recovery_count}`;
  return el(
    `tr.${kind}`,
    el("td.id", one.job_id),
    el("td.name", name, task && el("span.quiet", ` / ${one.task_name ?? task}`)),
    el("td", badge(one.status)),
    el("td.progress.quiet", [one.details, recoveries].filter(Boolean).join("; ")),
    place(one),
    el("td.time.extra", ranFor(one)),
    el(
      "td.actions",
      !hasEnded(one.status) && ending("Cancel", what, "Its files stay.", "jobs/cancel", { jobs: [one.job_id], task }),
      button("Log", `of ${what}`, () => showLog(what, "jobs/logs", { job: one.job_id, task })),
    ),
  );
}

/** @type {(first: Fields, filter: Fields) => Promise<HTMLElement[]>} */
async function sweep(first, filter) {
  /** @type {[string, number][]} */
  const counts = Object.entries(first.summary.counts);
  const ids = first.sweep;
  const words = counts.map(([state, count]) => `${count} ${inWords(state)}`).join(", ");
  // A sweep is ending only when all its jobs are.
  const order = ["RUNNING", "STARTING", "RECOVERING", "PENDING", "CANCELLING", "WINDING_DOWN"];
  const going = order.filter((own) => own in first.summary.counts);
  const state = going[0] ?? counts[counts.length - 1][0];
  const parts = counts.map(([own, count]) => /** @type {[string, number]} */ ([tone(own), count]));
  parts.sort(([one], [other]) => TONES.indexOf(one) - TONES.indexOf(other));
  const pages = opened.get(ids);
  const toggle = () => (opened.delete(ids) || opened.set(ids, [range(ids)[0]]), changed());
  const row = el(
    "tr",
    el("td.id", ids),
    el("td.name", first.job_name),
    el("td", badge(state)),
    el("td.progress", bar(parts, words), el("span.quiet", words)),
    place(first),
    el("td.extra"),
    el(
      "td.actions",
      going.length > 0 &&
        ending("Cancel", `sweep ${ids}`, "All its unfinished jobs end, whatever the filter shows.", "jobs/cancel", { jobs: [range(ids)] }),
      button(pages ? "Hide" : "Jobs", `of sweep ${ids}`, toggle),
    ),
  );
  return pages ? [row, ...(await members(ids, pages, filter))] : [row];
}

/** @type {(ids: string, pages: number[], filter: Fields) => Promise<HTMLElement[]>} */
async function members(ids, pages, filter) {
  const request = { ...filter, jobs: [[pages.at(-1), range(ids)[1]]], limit: PAGE + 1 };
  /** @type {Fields[]} */
  const found = (await call("jobs/queue", request)).jobs;
  const next = [...new Set(found.map((one) => one.job_id))][PAGE];
  const rows = found.filter((one) => one.job_id !== next).map((one) => job(one, "member"));
  const turns = [
    pages.length > 1 && button("Previous", `jobs of sweep ${ids}`, () => (pages.pop(), changed())),
    next && button("Next", `jobs of sweep ${ids}`, () => (pages.push(next), changed())),
  ];
  if (turns.some(Boolean)) rows.push(el("tr.member", el("td"), Object.assign(el("td", turns), { colSpan: 8 })));
  return rows;
}
