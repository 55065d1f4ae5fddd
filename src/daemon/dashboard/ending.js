// Buttons that end work: the question before, and the word on how it went.

import { Refusal, call, daemon } from "./api.js";
import { button, byId, changed, el, explain, markFocus, prose, update } from "./dom.js";

const NOTE_SECONDS = 8;
const ERROR_SECONDS = 30;

const [dialog, message] = [byId("confirm"), byId("message")];
let timer = 0;

const clear = () => update(message, []);

/** @type {(text: string, kind?: string, seconds?: number) => void} Without `seconds`, it stays until the next. */
function tell(text, kind = "", seconds = 0) {
  clearTimeout(timer);
  if (seconds) timer = setTimeout(clear, seconds * 1000);
  message.className = kind;
  update(message, [el("span", prose(text)), ...(kind ? [button("Dismiss", "the message", clear)] : [])]);
}

/** @type {(action: string, route: string, request: import("./api.js").Fields) => Promise<void>} */
async function send(action, route, request) {
  if (daemon.isSilent) return tell(`${action} was not sent, since the daemon does not answer.`, "warning", ERROR_SECONDS);
  /** @type {string[]} */
  const said = [];
  tell("Waiting for Slurm…");
  try {
    await call(route, request, ({ note, warning }) => (note ?? warning) && said.push(note ?? warning) && tell(said.join(" ")));
    tell(said.join(" ") || "Done.", "", NOTE_SECONDS);
  } catch (error) {
    const unanswered = `${action} got no answer. Unless the daemon took it at once, it is dropped.`;
    tell(error instanceof Refusal ? explain(error) : unanswered, "warning", ERROR_SECONDS);
  }
  changed();
}

/**
 * A button that ends something, after asking. `more` says what else that does.
 * @type {(verb: string, what: string, more: string, route: string, request: import("./api.js").Fields) => HTMLElement}
 */
export function ending(verb, what, more, route, request) {
  const ask = () => {
    const refocus = markFocus();
    const onclose = () => {
      refocus();
      if (dialog.returnValue === "yes") send(`${verb} ${what}`, route, request);
    };
    byId("confirm-text").textContent = `${verb} ${what}? ${more}`;
    byId("confirm-yes").textContent = `Yes, ${verb.toLowerCase()}`;
    Object.assign(dialog, { returnValue: "", onclose }).showModal();
  };
  return button(verb, what, ask, "ends");
}
