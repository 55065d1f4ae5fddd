// Allocations with their jobs, and those that have lately released themselves.

import { recall, remember } from "./address.js";
import { call } from "./api.js";
import { button, changed, duration, el, empty, keyed, now, prose, ranFor, toggle } from "./dom.js";
import { ending } from "./ending.js";
import { noteHoldings } from "./gpus.js";
import { panelButton } from "./panel.js";
import { badge, cause, hasEnded } from "./states.js";

/** @typedef {import("./api.js").Fields} Fields */

const JOBS_SHOWN = 4;
const JOBS_FETCHED = 200;
/** @type {Set<string>} The allocations whose older jobs are shown too. */
const opened = new Set(recall("older", []));

/** @returns {Promise<Node[]>} */
export async function allocations() {
  const limit = JOBS_FETCHED;
  /** @type {[Fields[], Fields]} */
  const [all, queues] = await Promise.all([call("status", {}), call("queue", { limit })]);
  // Asked afterwards, so that one that ends meanwhile is in either list.
  /** @type {Fields[]} */
  const gone = await call("dashboard/released", { limit });
  noteHoldings("allocations", all.map((one) => [one.name, one.status, one.node_names]));
  const isNews = (/** @type {Fields} */ one) =>
    !all.some(({ name }) => name === one.name) && localStorage.getItem(`dismissed ${one.name}`) !== String(one.released_at);
  const cards = [...all.map((one) => allocation(one, queues[one.name] ?? [])), ...gone.filter(isNews).map(released)];
  return cards.length > 0 ? cards : [empty("You hold no nodes. `tow launch -c dev --gpus H100:1` gets one.")];
}

/** @type {(allocation: Fields, jobs: Fields[]) => HTMLElement} */
function allocation(one, jobs) {
  const { name } = one;
  const card = el(
    "article",
    el(
      "div.heading",
      el("h3", name),
      badge(one.status),
      el("span.left", timeLeft(one)),
      one.status !== "STOPPED" && panelButton("plots", name, { name }),
      ending("Down", name, "Its jobs end and its nodes are released. Its files stay.", "down", { name }),
    ),
    el("p.quiet", [one.region && `${one.region}/${one.zone}`, one.resources_str, one.image, autostop(one)].filter(Boolean).join(" · ")),
    one.last_event && el("p", prose(one.last_event)),
    one.unconfirmed && el("p.warning", `This may be out of date: ${one.unconfirmed}`),
    jobs.length === 0 ? el("p.quiet", prose(`No jobs yet. \`tow exec ${name} COMMAND\` runs one.`)) : jobTable(name, jobs),
  );
  return keyed(card, `allocation ${name}`);
}

/** @type {(allocation: Fields) => HTMLElement} */
function released({ name, released_at, why, jobs }) {
  const dismiss = () => (localStorage.setItem(`dismissed ${name}`, released_at), changed());
  const card = el(
    "article",
    el("div.heading", el("h3", name), badge("RELEASED"), el("span.left", `${duration(now() - released_at)} ago`), button("Dismiss", name, dismiss)),
    el("p.quiet", `It released its nodes: ${why}.`),
    jobTable(name, jobs),
  );
  return keyed(card, `allocation ${name}`);
}

/** @type {(name: string, jobs: Fields[]) => HTMLElement} */
function jobTable(name, jobs) {
  const isOpen = opened.has(name);
  const shown = jobs.filter((own, index) => isOpen || index < JOBS_SHOWN || !hasEnded(own.status));
  const flip = () => {
    if (!opened.delete(name)) opened.add(name);
    remember("older", [...opened]);
    changed();
  };
  return el(
    "div",
    el("table.list", el("tbody", shown.map((own) => job(name, own)))),
    (isOpen || shown.length < jobs.length) && toggle(isOpen, ["Older", "Fewer"], `jobs of ${name}`, flip, "more"),
  );
}

/** @type {(allocation: Fields) => string} */
function timeLeft({ ends_at, status }) {
  if (ends_at) return `${duration(ends_at - now())} left`;
  return status === "UP" ? "no time limit" : "";
}

/** @type {(allocation: Fields) => string} */
function autostop({ autostop, idle_since }) {
  const idle = idle_since ? `idle for ${duration(now() - idle_since)}` : "";
  return [idle, autostop > 0 && `ends after ${autostop}m idle`].filter(Boolean).join(", ");
}

/** @type {(name: string, job: Fields) => HTMLElement} */
function job(name, own) {
  const { job_id } = own;
  const what = `job ${job_id} on ${name}`;
  const row = el(
    "tr",
    el("td.id", job_id),
    el("td.name", own.job_name ?? "task"),
    el("td", badge(own.status), cause(own) && el("div.cause.quiet", cause(own))),
    el("td.time", ranFor(own)),
    el(
      "td.actions",
      !hasEnded(own.status) && ending("Cancel", what, "The nodes stay held.", "cancel", { name, job_ids: [job_id] }),
      own.start_at !== null && panelButton("plots", what, { name, job_id }),
      panelButton("log", what, { job: { name, job_id } }),
    ),
  );
  return keyed(row, what);
}
