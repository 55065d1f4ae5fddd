// Keeps a part of the page fresh while it can be seen, and marks it when it is not.

import { Refusal, daemon } from "./api.js";
import { empty, explain, redraw } from "./dom.js";

/** A look that takes longer leaves its part out of date. */
const SLOW_SECONDS = 8;

/**
 * @param {HTMLElement} part
 * @param {() => Promise<Node[]>} build
 * @param {number} seconds between two looks
 * @param {AbortSignal} [signal] ends the looks
 * @returns {() => void} asks for a look now
 */
export function keepFresh(part, build, seconds, signal) {
  let [timer, busy, again, drawnAt] = [0, false, false, 0];
  const markStale = () => {
    if (drawnAt && !signal?.aborted) part.dataset.stale = `As of ${new Date(drawnAt).toLocaleTimeString()}`;
  };
  const look = async () => {
    if (busy) return void (again = true);
    clearTimeout(timer);
    if (document.hidden || signal?.aborted) return;
    [busy, again] = [true, false];
    // As after the tab was hidden, or the computer slept.
    if (Date.now() - drawnAt > (seconds + SLOW_SECONDS) * 1000) markStale();
    const slow = setTimeout(markStale, SLOW_SECONDS * 1000);
    const children = await build().catch((error) => {
      if (error instanceof Refusal) return [empty(explain(error))];
      markStale();
    });
    clearTimeout(slow);
    if (children && !signal?.aborted) {
      redraw(part, children);
      drawnAt = Date.now();
      delete part.dataset.stale;
    }
    busy = false;
    timer = setTimeout(look, again ? 0 : seconds * 1000);
  };
  daemon.addEventListener("change", () => (daemon.isSilent ? markStale() : look()), { signal });
  document.addEventListener("visibilitychange", look, { signal });
  look();
  return look;
}
