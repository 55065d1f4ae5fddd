// Pools, with their workers.

import { recall, remember } from "./address.js";
import { call } from "./api.js";
import { changed, el, keyed, prose, toggle } from "./dom.js";
import { ending } from "./ending.js";
import { noteHoldings } from "./gpus.js";
import { panelButton } from "./panel.js";
import { badge } from "./states.js";

/** @typedef {import("./api.js").Fields} Fields */

const WORKERS_SHOWN = 4;
const JOBS_NAMED = 4;
/** @type {Set<string>} The pools that show all their workers. */
const opened = new Set(recall("pools", []));

/** @returns {Promise<Node[]>} */
export async function pools() {
  /** @type {Fields[]} */
  const all = await call("jobs/pool/status", {});
  noteHoldings("pools", all.flatMap((one) => one.workers.map((/** @type {Fields} */ own) => own.node_name)));
  return all.map(pool);
}

/** @type {(pool: Fields) => HTMLElement} */
function pool({ name, status, version, min_workers, max_workers, running_jobs, pending_jobs, workers }) {
  const isOpen = opened.has(name);
  /** @type {Fields[]} */
  const shown = workers.filter((/** @type {Fields} */ own, /** @type {number} */ index) => isOpen || index < WORKERS_SHOWN || own.status === "FAILED");
  const ready = workers.filter((/** @type {Fields} */ own) => own.status === "READY").length;
  const wanted = min_workers === max_workers ? max_workers : `${min_workers} to ${max_workers}`;
  const flip = () => {
    if (!opened.delete(name)) opened.add(name);
    remember("pools", [...opened]);
    changed();
  };
  const more = "Its workers end, and its unfinished jobs fail. Their files stay.";
  const card = el(
    "article",
    el(
      "div.heading",
      el("h3", name),
      badge(status),
      el("span.left", `${running_jobs} running, ${pending_jobs} waiting`),
      status !== "SHUTTING_DOWN" && ending("Down", `pool ${name}`, more, "jobs/pool/down", { names: [name] }),
    ),
    el("p.quiet", [`workers: ${ready} ready of ${wanted}`, workers[0]?.resources, `version ${version}`].filter(Boolean).join(" · ")),
    el("table.list", el("tbody", shown.map((own) => worker(name, own)))),
    (isOpen || shown.length < workers.length) && toggle(isOpen, ["All", "Fewer"], `workers of ${name}`, flip, "more"),
  );
  return keyed(card, `pool ${name}`);
}

/** @type {(pool: string, worker: Fields) => HTMLElement} */
function worker(pool, { worker_id, status, details, job_ids, node_name, region, start_at }) {
  const what = `worker ${worker_id} of ${pool}`;
  const ids = job_ids.length > JOBS_NAMED ? `${job_ids.length} jobs` : job_ids.map((/** @type {number} */ id) => `job ${id}`).join(", ");
  const row = el(
    "tr",
    el("td.id", worker_id),
    el("td.name", node_name ?? region),
    el("td", badge(status)),
    el("td.cause.quiet", prose(details ?? (ids || (status === "READY" ? "idle" : "")))),
    el(
      "td.actions",
      start_at !== null && panelButton("plots", what, { pool, worker_id }),
      status !== "PENDING" && panelButton("log", what, { worker: { pool, worker_id } }),
    ),
  );
  return keyed(row, what);
}
