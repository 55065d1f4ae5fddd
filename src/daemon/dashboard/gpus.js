// Each site's free GPUs.

import { call } from "./api.js";
import { bar, el, explain, prose } from "./dom.js";

/** @typedef {import("./api.js").Fields} Fields */

/** Slurm frees a job's GPUs some time after its end, so they are counted now and twice more. */
const RECOUNT_SECONDS = [0, 4, 12];

/** @type {Map<string, string>} */
const holdings = new Map();
/** @type {number[]} */
let timers = [];

/** @type {(part: string, held: unknown) => void} Has the GPUs counted again if what that part of the page holds has changed. */
export function noteHoldings(part, held) {
  const [before, text] = [holdings.get(part), JSON.stringify(held)];
  holdings.set(part, text);
  if (before === undefined || before === text) return;
  const count = () => document.dispatchEvent(new Event("holdings"));
  timers.forEach(clearTimeout);
  timers = RECOUNT_SECONDS.map((seconds) => setTimeout(count, seconds * 1000));
}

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
