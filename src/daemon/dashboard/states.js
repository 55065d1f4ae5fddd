// States and outcomes, in words and colours.

import { el } from "./dom.js";

/** @type {(state: string) => string} */
export function tone(state) {
  if (state.startsWith("FAILED")) return "bad";
  if (["UP", "READY", "SUCCEEDED"].includes(state)) return "good";
  if (["CANCELLED", "STOPPED", "RELEASED", "NO_REPLICA"].includes(state)) return "over";
  return ["INIT", "PENDING", "PROVISIONING", "PREEMPTED", "RECOVERING"].includes(state) ? "waiting" : "busy";
}

/** @type {(state: string) => boolean} of a job */
export const hasEnded = (state) => ["good", "bad", "over"].includes(tone(state));

/** @type {Record<string, string>} */
const PLAINER = { REPLICA_INIT: "starting", NO_REPLICA: "no workers" };

/** @type {(state: string) => string} */
export const inWords = (state) => PLAINER[state] ?? state.toLowerCase().replaceAll("_", " ");

/** @type {(state: string) => HTMLElement} */
export const badge = (state) => el(`span.badge.${tone(state)}`, inWords(state));

/** @type {Record<string, string>} For an allocation's job, which has no `details`. */
const REASONS = {
  timeout: "it reached the time limit",
  out_of_memory: "it ran out of memory",
  preempted: "it was preempted",
  node_failure: "a node failed",
  cancelled: "its allocation was cancelled",
  bucket: "a bucket's mount or upload failed",
  hang: "it hung",
  gpu_fault: "a GPU failed",
  idle_gpus: "a GPU stayed below its utilization_policy",
  no_workers: "a node's worker was lost",
};

/** @type {(job: import("./api.js").Fields) => string} Why a job of either kind waits or has failed. */
export function cause({ status, details, end_reason, exit_code, failed_rank }) {
  if (tone(status) !== "bad") return details ?? "";
  // `details` may go on to name the nodes that it was kept off.
  const [words, ...more] = (details ?? REASONS[end_reason] ?? "").split("; ");
  const code = exit_code && !words.includes("exit code") ? `exit code ${exit_code}` : "";
  const told = [words, code].filter(Boolean).join(", ");
  const rank = told && Number.isInteger(failed_rank) ? ` on rank ${failed_rank}` : "";
  return [told + rank, ...more].join("; ");
}
