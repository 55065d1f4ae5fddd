// Free GPUs, and allocations with their jobs.

import { call } from "./api.js";
import { badge, bar, button, changed, duration, el, empty, ending, explain, hasEnded, now, prose, ranFor } from "./dom.js";
import { showLog } from "./log.js";

/** @typedef {import("./api.js").Fields} Fields */

const JOBS_SHOWN = 4;
const JOBS_FETCHED = 200;
/** @type {Set<string>} The allocations whose older jobs are shown too. */
const opened = new Set();

/** @returns {Promise<Node[]>} */
export async function gpus() {
  return (await call("gpus", {})).map(site);
}

/** @type {(site: Fields) => HTMLElement} */
function site({ site, simulated, gpus, error }) {
  /** @type {(gpu: Fields) => HTMLElement} */
  const row = ({ accelerator_name: name, free, total }) =>
    el(
      "div.gpu",
      el("span", name),
      bar([["good", free], ["rest", total - free]], `${name} on ${site}: ${free} of ${total} free`),
      el("span.count", el("b", free), ` of ${total}`),
    );
  return el(
    "article",
    el("div.heading", el("h3", site), simulated && el("span.quiet", "simulated")),
    error ? el("p.warning", prose(explain(error))) : gpus.map(row),
    gpus?.length === 0 && el("p.quiet", "This site has no GPUs."),
  );
}

/** @returns {Promise<Node[]>} */
export async function allocations() {
  const [all, queues] = await Promise.all([call("status", {}), call("queue", { limit: JOBS_FETCHED })]);
  if (all.length === 0) return [empty("You hold no nodes. `tow launch -c dev --gpus H100:1` gets one.")];
  return all.map((/** @type {Fields} */ one) => allocation(one, queues[one.name] ?? []));
}

/** @type {(allocation: Fields, jobs: Fields[]) => HTMLElement} */
function allocation(one, jobs) {
  const { name } = one;
  const shown = jobs.filter((job, index) => opened.has(name) || index < JOBS_SHOWN || !hasEnded(job.status));
  const toggle = () => {
    if (!opened.delete(name)) opened.add(name);
    changed();
  };
  return el(
    "article",
    el(
      "div.heading",
      el("h3", name),
      badge(one.status),
      el("span.left", timeLeft(one)),
      ending("Down", name, "Its jobs end and its nodes are released. Its files stay.", "down", { name }),
    ),
    el("p.quiet", [one.region && `${one.region}/${one.zone}`, one.resources_str, one.image, autostop(one)].filter(Boolean).join(" · ")),
    one.last_event && el("p", one.last_event),
    one.unconfirmed && el("p.warning", `This may be out of date: ${one.unconfirmed}`),
    jobs.length === 0
      ? el("p.quiet", prose(`No jobs yet. \`tow exec ${name} COMMAND\` runs one.`))
      : el("table", el("tbody", shown.map((own) => job(name, own)))),
    (opened.has(name) || shown.length < jobs.length) &&
      button(opened.has(name) ? "Fewer" : "Older", `jobs of ${name}`, toggle, "more"),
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
  const what = `job ${own.job_id} on ${name}`;
  return el(
    "tr",
    el("td.id", own.job_id),
    el("td.name", own.job_name ?? "task"),
    el("td", badge(own.status)),
    el("td.time", ranFor(own)),
    el(
      "td.actions",
      !hasEnded(own.status) && ending("Cancel", what, "The nodes stay held.", "cancel", { name, job_ids: [own.job_id] }),
      button("Log", `of ${what}`, () => showLog(what, "logs", { name, job_id: own.job_id })),
    ),
  );
}
