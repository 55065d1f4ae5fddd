// Builds the page's parts. Text only ever becomes text nodes.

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

/** @type {(element: HTMLElement, key: string) => HTMLElement} Names a row, card or button, so that focus can find it again. */
export function keyed(element, key) {
  element.dataset.key = key;
  return element;
}

/** @type {(key: string) => Element | null} */
export const byKey = (key) => document.querySelector(`[data-key="${CSS.escape(key)}"]`);

/**
 * Returns a function that puts focus back where it is now. If that control has gone, it takes the nearest
 * button that ends nothing in the same row or card, or else the section.
 * @type {() => () => void}
 */
export function markFocus() {
  const focused = /** @type {HTMLElement} */ (document.activeElement);
  const section = /** @type {HTMLElement | null} */ (focused.closest("[tabindex]:not(:focus)"));
  /** @type {string[]} */
  const keys = [];
  for (let at = /** @type {HTMLElement | null} */ (focused); at; at = at.parentElement) {
    if (at.dataset.key) keys.push(at.dataset.key);
  }
  return () => {
    const found = keys.map(byKey);
    const near = found.map((own) => (own?.matches("button") ? own : own?.querySelector("button:not(.ends)")));
    const target = keys.length === 0 && focused.isConnected ? focused : (near.find(Boolean) ?? section);
    // The last pool takes its section with it.
    const shown = !target || target.checkVisibility() ? target : section?.nextElementSibling;
    /** @type {HTMLElement | null} */ (shown)?.focus({ preventScroll: true });
  };
}

/** @type {(parent: Element, children: Node[]) => void} `update`, with focus kept on the same control when rows move. */
export function redraw(parent, children) {
  const refocus = parent.contains(document.activeElement) && markFocus();
  update(parent, children);
  if (refocus) refocus();
}

/** @type {(text: string, what: string, act: () => void, kind?: string) => HTMLElement} */
export function button(text, what, act, kind = "") {
  const label = `${text} ${what}`;
  return keyed(Object.assign(el(`button.${kind}`, text), { onclick: act, ariaLabel: label }), label);
}

/** @type {(isOpen: boolean, texts: [toOpen: string, toClose: string], what: string, act: () => void, kind?: string) => HTMLElement} */
export function toggle(isOpen, texts, what, act, kind) {
  return keyed(Object.assign(button(texts[Number(isOpen)], what, act, kind), { ariaExpanded: String(isOpen) }), `toggle ${what}`);
}

/** @type {(text: string) => Child[]} with `code` set apart */
export const prose = (text) => text.split("`").map((part, odd) => (odd % 2 ? el("code", part) : part));

/** @type {(text: string) => HTMLElement} */
export const empty = (text) => el("p.empty", prose(text));

/** @type {(error: Fields) => string} */
export const explain = ({ message, hint }) => (hint ? `${message}\n${hint}` : message);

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
