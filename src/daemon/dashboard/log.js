// Follows one job's output, with a terminal for each rank. The daemon keeps the terminals, and is asked what is new.

import { Refusal, call } from "./api.js";
import { el, explain } from "./dom.js";
import { cause, inWords } from "./states.js";
import { Terminal } from "./terminal.js";

/** @typedef {import("./api.js").Fields} Fields */

/** Between two reads: while the log changes, and once it has been still for the longer of the two. */
const [SHORT_PAUSE_MS, LONG_PAUSE_MS] = [300, 1000];

/** @type {(log: Fields) => string} */
function describe({ end, notice, terminals, ranks_left_out }) {
  const leftOut = ranks_left_out > 0 && `ranks left out: ${ranks_left_out}; choose one to see it`;
  if (end?.error) return explain(end.error);
  if (!end) return [notice || "following", leftOut].filter(Boolean).join("; ");
  const outcome = end.job ? [inWords(end.job.status), end.job.status !== "CANCELLED" && cause(end.job)].filter(Boolean).join(": ") : "ended";
  return [outcome, terminals.length === 0 && (notice || "no output"), leftOut].filter(Boolean).join("; ");
}

/** @type {import("./panel.js").Filler} */
export async function log(source, { body, state, controls, signal, choices, choose }) {
  const rank = choices.rank ?? null;
  const input = Object.assign(document.createElement("input"), { type: "number", min: 0, placeholder: "all", value: rank ?? "" });
  input.onchange = () => input.validity.valid && choose({ rank: input.value === "" ? null : Number(input.value) });
  const chooser = Object.assign(el("label.quiet", "Rank ", input), { hidden: rank === null });
  controls.append(chooser);
  /** @type {Terminal[]} */
  const terminals = [];
  /** @type {number | null} */
  let follower = null;
  let [last, changedAt] = ["", 0];

  /** Returns whether all of the log is drawn. */
  const read = async () => {
    const seen = terminals.map((own) => own.seenOf(follower));
    const reply = await call("dashboard/log", { source, rank, follower, seen });
    if (signal.aborted) return true;
    follower = reply.follower;
    const text = JSON.stringify(reply);
    if (text !== last) [last, changedAt] = [text, Date.now()];
    const words = describe(reply);
    if (state.textContent !== words) state.textContent = words;
    for (const { rank } of reply.terminals.slice(terminals.length)) {
      const added = new Terminal(rank);
      const later = terminals.filter((own) => own.rank > rank).sort((one, other) => one.rank - other.rank);
      body.insertBefore(added.element, later[0]?.element ?? null);
      terminals.push(added);
    }
    if (document.activeElement === body) body.querySelector("pre")?.focus();
    // Only a job that has ranks labels its terminals so.
    chooser.hidden &&= terminals.length < 2 || !reply.terminals.some((/** @type {Fields} */ own) => own.title.includes("rank="));
    const drawn = reply.terminals.map((/** @type {Fields} */ own, /** @type {number} */ at) => terminals[at].draw(own, reply.follower));
    return reply.end !== null && drawn.every(Boolean);
  };
  while (!signal.aborted) {
    try {
      if (!document.hidden && (await read())) return;
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refusal) return void (state.textContent = explain(error));
      state.textContent = "not following: the daemon does not answer";
    }
    const pause = Date.now() - changedAt < LONG_PAUSE_MS ? SHORT_PAUSE_MS : LONG_PAUSE_MS;
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}
