// Draws the rows of one rank's terminal. It stands still for a reader who has scrolled up or selected text.

import { button, el, prose, update } from "./dom.js";

/** @typedef {import("./api.js").Fields} Fields */

const ROWS_KEPT = 2000;

/** @type {(color: number | number[]) => string} The first 16 are the page's, to suit light and dark. */
function css(color) {
  if (Array.isArray(color)) return `rgb(${color.join(" ")})`;
  if (color < 16) return `var(--ansi-${color % 8})`;
  if (color >= 232) return css(Array(3).fill(8 + 10 * (color - 232)));
  return css([36, 6, 1].map((step) => Math.floor((color - 16) / step) % 6).map((level) => level && 55 + 40 * level));
}

/** @type {(span: Fields) => HTMLElement | string} */
function styled({ text, color, background, effects = [] }) {
  if (color === undefined && background === undefined && effects.length === 0) return text;
  const span = el(["span", ...effects].join("."), text);
  if (color !== undefined) span.style.setProperty("--ink", css(color));
  // A script chooses exact colours for its author's terminal, which may be dark where the panel is light.
  if (background === undefined && (color >= 16 || Array.isArray(color))) {
    span.style.setProperty("--ink", `oklch(from ${css(color)} clamp(var(--darkest), l, var(--lightest)) c h)`);
  }
  if (background !== undefined) {
    span.style.setProperty("--paper", css(background));
    // The first 16 are made to be read on the panel, not on one another.
    if (!(color >= 16 || Array.isArray(color))) span.style.setProperty("--ink", "var(--card)");
  }
  return span;
}

/** @type {(spans: Fields[]) => HTMLElement} */
const row = (spans) => el("span", spans.map(styled));

export class Terminal {
  #title = el("h3");
  #leftOut = Object.assign(el("span.quiet", prose("Earlier output is left out; `--tail 0` on the command line shows all.")), { hidden: true });
  #resume = Object.assign(button("Follow", "this log again", () => this.#toEnd()), { hidden: true });
  #settled = el("span");
  #screen = el("span");
  text = Object.assign(el("pre", this.#settled, this.#screen), { tabIndex: 0 });
  element = el("div.terminal", el("div.heading", this.#title, this.#leftOut, this.#resume), this.text);
  /** @type {number | null} The daemon's follower that the rows came from. */
  #follower = null;
  /** The number of the row after the settled ones. */
  #seen = 0;
  /** How far down the text was last scrolled for the reader. */
  #scrolledTo = 0;

  /** @param {number} rank */
  constructor(rank) {
    this.rank = rank;
  }

  /** @type {(follower: number | null) => number} */
  seenOf = (follower) => (follower === this.#follower ? this.#seen : 0);

  #isHeld() {
    const { scrollHeight, scrollTop, clientHeight } = this.text;
    // A panel that shrinks takes the end out of view too, but leaves scrollTop.
    const isUp = scrollTop < this.#scrolledTo && scrollHeight - scrollTop - clientHeight > 4;
    const selection = getSelection();
    return isUp || (selection?.isCollapsed === false && this.text.contains(selection.anchorNode));
  }

  #scrollDown() {
    this.text.scrollTop = this.text.scrollHeight;
    this.#scrolledTo = this.text.scrollTop;
  }

  #toEnd() {
    getSelection()?.removeAllRanges();
    this.#scrollDown();
    this.#resume.hidden = true;
    this.text.focus();
  }

  /** @type {(view: Fields, follower: number) => boolean} Returns whether it was drawn. */
  draw({ title, starts_late, first, settled, screen }, follower) {
    this.#resume.hidden = !this.#isHeld();
    if (!this.#resume.hidden) return false;
    if (follower !== this.#follower || first !== this.#seen) this.#settled.replaceChildren();
    [this.#follower, this.#seen] = [follower, first + settled.length];
    this.#title.textContent = this.text.ariaLabel = title;
    this.#settled.append(...settled.map(row));
    while (this.#settled.childNodes.length > ROWS_KEPT) this.#settled.firstChild?.remove();
    this.#leftOut.hidden = !starts_late && this.#settled.childNodes.length === this.#seen;
    update(this.#screen, screen.map(row));
    this.#scrollDown();
    return true;
  }
}
