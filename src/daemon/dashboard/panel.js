// The panel at the foot of the page, which shows one log, set of plots or table of results.

import { recall, remember } from "./address.js";
import { button, byId, byKey, el, markFocus } from "./dom.js";

/** @typedef {import("./api.js").Fields} Fields */
/**
 * @typedef {object} Panel
 * @property {HTMLElement} body
 * @property {HTMLElement} state a few words beside the title
 * @property {HTMLElement} controls
 * @property {AbortSignal} signal fires when the panel closes or shows something else
 * @property {Fields} choices what the user has chosen in it
 * @property {(choices: Fields) => void} keep keeps more choices for a reload
 * @property {(choices: Fields) => void} choose keeps them, and fills the panel anew
 */
/** @typedef {(source: Fields, panel: Panel) => void} Filler */

/** @type {Record<string, string>} */
const TITLES = { log: "Log", plots: "Plots", results: "Results" };
const [panel, state, controls] = ["panel", "panel-state", "panel-controls"].map(byId);
/** @type {Record<string, Filler>} */
let fillers = {};
let showing = new AbortController();
let refocus = () => {};

/** @type {(shown: Fields) => void} */
function show(shown) {
  const { kind, what, source, choices = {} } = shown;
  showing.abort();
  showing = new AbortController();
  remember("panel", shown);
  const body = Object.assign(el(`div.${kind}`), { id: "panel-body", tabIndex: 0 });
  byId("panel-body").replaceWith(body);
  byId("panel-title").textContent = `${TITLES[kind]} of ${what}`;
  state.replaceChildren();
  controls.replaceChildren();
  panel.hidden = false;
  body.focus();
  const keep = (/** @type {Fields} */ more) => remember("panel", { ...shown, choices: Object.assign(choices, more) });
  const choose = (/** @type {Fields} */ more) => show({ ...shown, choices: { ...choices, ...more } });
  fillers[kind](source, { body, state, controls, signal: showing.signal, choices, keep, choose });
}

function close() {
  showing.abort();
  remember("panel", {});
  panel.hidden = true;
  refocus();
}

/** @type {(kind: string, what: string, source: Fields) => HTMLElement} */
export function panelButton(kind, what, source) {
  return button(TITLES[kind], `of ${what}`, () => {
    refocus = markFocus();
    show({ kind, what, source });
  });
}

/** @type {(all: Record<string, Filler>) => void} Opens what was open before a reload. */
export function startPanel(all) {
  fillers = all;
  byId("panel-close").onclick = close;
  document.addEventListener("keydown", ({ key }) => key === "Escape" && !panel.hidden && !byId("confirm").open && close());
  /** @type {Fields} */
  const shown = recall("panel", {});
  if (!Object.hasOwn(fillers, shown.kind)) return;
  refocus = () => /** @type {HTMLElement | null} */ (byKey(`${TITLES[shown.kind]} of ${shown.what}`))?.focus();
  show(shown);
}
