// Follows one job's output.

import { Refusal, call } from "./api.js";
import { byId, explain, inWords } from "./dom.js";

const TAIL_LINES = 1000;
const MOST_CHARACTERS = 300_000;
const TERMINAL_CODES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|[ -/]*[0-~])|[\0-\x08\x0e-\x1f]/g;

/** @type {(line: string) => string} Of a progress bar, keeps the last state and the rank's label. */
function settle(line) {
  const states = line.split("\r").filter(Boolean);
  const last = states.at(-1) ?? "";
  const label = /^\([^()]*\) /.exec(states[0] ?? "")?.[0] ?? "";
  return last.startsWith(label) ? last : label + last;
}

const [panel, state, view] = ["log", "log-state", "log-text"].map(byId);
let following = new AbortController();

function close() {
  following.abort();
  panel.hidden = true;
}

byId("log-close").onclick = close;
document.addEventListener("keydown", ({ key }) => key === "Escape" && !byId("confirm").open && close());

/** @type {(what: string, route: string, request: import("./api.js").Fields) => Promise<void>} */
export async function showLog(what, route, request) {
  close();
  const { signal } = (following = new AbortController());
  byId("log-title").textContent = `Log of ${what}`;
  [panel.hidden, state.textContent, view.textContent] = [false, "following", ""];
  const decoder = new TextDecoder();
  let [text, due] = ["", false];

  const draw = () => {
    due = false;
    if (signal.aborted) return;
    // Redrawing would end a selection, so it waits for that to go.
    if (view.contains(getSelection()?.anchorNode) && !getSelection()?.isCollapsed) return drawSoon();
    const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
    view.textContent = text.replace(TERMINAL_CODES, "").split("\n").map(settle).join("\n");
    if (atEnd) view.scrollTop = view.scrollHeight;
  };
  const drawSoon = () => {
    if (!due) setTimeout(draw, 100);
    due = true;
  };
  /** @type {(event: import("./api.js").Fields) => void} */
  const hear = ({ log, waiting, warning }) => {
    if (log === undefined) return void (state.textContent = waiting || warning || "following");
    const bytes = Uint8Array.from(atob(log), (byte) => byte.charCodeAt(0));
    text = (text + decoder.decode(bytes, { stream: true })).slice(-MOST_CHARACTERS);
    drawSoon();
  };
  try {
    const { status } = await call(route, { ...request, follow: true, tail: TAIL_LINES }, hear, signal);
    state.textContent = inWords(status) + (text ? "" : ", with no output");
  } catch (error) {
    if (!signal.aborted) state.textContent = error instanceof Refusal ? explain(error) : "the daemon stopped";
  }
}
