// Builds the page's parts. Text only ever becomes text nodes.

import { Refusal, call } from "./api.js";

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {import("./api.js").Fields} Fields */

/** @type {(id: string) => any} */
export const byId = (id) => document.getElementById(id);

/** @type {(spec: string, ...children: (Child | Child[])[]) => HTMLElement} spec is `tag.class` */
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const child of children.flat()) {
    if (child || child === 0) element.append(child instanceof Node ? child : String(child));
  }
  return element;
}

/**
 * Leaves what is the same in place, so that focus, selections and clicks outlast a refresh.
 * @type {(parent: Element, children: Node[]) => void}
 */
export function update(parent, children) {
  children.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old instanceof HTMLElement && fresh instanceof HTMLElement && old.cloneNode().isEqualNode(fresh.cloneNode())) {
      old.onclick = fresh.onclick;
      update(old, [...fresh.childNodes]);
    } else if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
  });
  while (parent.childNodes.length > children.length) parent.lastChild?.remove();
}

/** @type {(text: string, what: string, act: () => void, kind?: string) => HTMLElement} */
export function button(text, what, act, kind = "") {
  return Object.assign(el(`button.${kind}`, text), { onclick: act, ariaLabel: `${text} ${what}` });
}

/** @type {(text: string) => Child[]} with `code` set apart */
export const prose = (text) => text.split("`").map((part, odd) => (odd % 2 ? el("code", part) : part));

/** @type {(text: string) => HTMLElement} */
export const empty = (text) => el("p.empty", prose(text));

/** @type {(error: Fields) => string} */
export const explain = ({ message, hint }) => (hint ? `${message}\n${hint}` : message);

/** @type {(state: string) => string} */
export function tone(state) {
  if (state.startsWith("FAILED")) return "bad";
  if (["UP", "SUCCEEDED"].includes(state)) return "good";
  if (["CANCELLED", "STOPPED"].includes(state)) return "over";
  return ["INIT", "PENDING", "RECOVERING"].includes(state) ? "waiting" : "busy";
}

/** @type {(state: string) => boolean} */
export const hasEnded = (state) => ["good", "bad", "over"].includes(tone(state));

/** @type {(state: string) => string} */
export const inWords = (state) => state.toLowerCase().replaceAll("_", " ");

/** @type {(state: string) => HTMLElement} */
export const badge = (state) => el(`span.badge.${tone(state)}`, inWords(state));

/** @type {(parts: [tone: string, size: number][], label: string) => HTMLElement} */
export function bar(parts, label) {
  const pieces = parts.filter(([, size]) => size > 0).map(([kind, size]) => {
    const piece = el(`span.${kind}`);
    piece.style.flexGrow = String(size);
    return piece;
  });
  return Object.assign(el("div.bar", pieces), { role: "img", ariaLabel: label });
}

/** Has the lists drawn again. */
export const changed = () => document.dispatchEvent(new Event("changed"));

export const now = () => Math.floor(Date.now() / 1000);

/** @type {(seconds: number) => string} */
export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours >= 24) return `${Math.floor(hours / 24)}d ${hours % 24}h`;
  if (hours > 0) return `${hours}h ${minutes % 60}m`;
  return minutes > 0 ? `${minutes}m` : `${Math.max(0, seconds)}s`;
}

/** @type {(job: Fields) => string} */
export const ranFor = (job) => (job.start_at ? duration((job.end_at ?? now()) - job.start_at) : "");

/**
 * A button that ends something, after asking.
 * @type {(verb: string, what: string, more: string, route: string, request: Fields) => HTMLElement}
 */
export function ending(verb, what, more, route, request) {
  const [dialog, message] = [byId("confirm"), byId("message")];
  /** @type {(text: string, kind?: string) => void} */
  const tell = (text, kind = "") => {
    message.className = kind;
    update(message, [el("span", prose(text))]);
  };
  const act = async () => {
    if (dialog.returnValue !== "yes") return;
    tell("Waiting for Slurm…");
    try {
      await call(route, request, ({ note }) => note && tell(note));
    } catch (error) {
      tell(error instanceof Refusal ? explain(error) : "The daemon did not answer.", "warning");
    }
    changed();
    document.dispatchEvent(new Event("freed"));
  };
  const ask = () => {
    byId("confirm-text").textContent = `${verb} ${what}? ${more}`;
    byId("confirm-yes").textContent = `Yes, ${verb.toLowerCase()}`;
    Object.assign(dialog, { returnValue: "", onclose: act }).showModal();
  };
  return button(verb, what, ask, "ends");
}
