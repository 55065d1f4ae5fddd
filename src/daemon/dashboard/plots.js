// What some work has used of its nodes over time, against what it asked for.

import { call } from "./api.js";
import { el, empty } from "./dom.js";
import { keepFresh } from "./fresh.js";

/** @typedef {import("./api.js").Fields} Fields */
/**
 * @typedef {object} Measure
 * @property {string} title
 * @property {string} unit
 * @property {(reading: Fields) => (number | null)[]} of one value for each line of a node
 * @property {number | null} limit what the work has or asked for
 * @property {string} summary
 */

/** As often as a node takes a reading. */
const REFRESH_SECONDS = 10;
const [WIDTH, HEIGHT] = [1000, 100];
const COLORS = ["--busy", "--waiting", "--good", "--ansi-5", "--ansi-6", "--bad"];
const NODES_NAMED = 12;
/** Times are whole seconds, so readings that follow one another can seem this far apart. */
const SLACK_SECONDS = 2;

/** @type {(value: number) => string} */
const rounded = (value) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(2)));

/** @type {(node: number) => string} */
const colorOf = (node) => `var(${COLORS[node % COLORS.length]})`;

/** @type {(tag: string, attributes: Record<string, string>, ...children: Element[]) => SVGElement} */
function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** @type {(metrics: Fields) => Measure[]} */
function measures({ requested, used, nodes }) {
  /** @type {Fields[]} */
  const gpus = nodes.flat().flatMap((/** @type {Fields} */ reading) => reading.gpus);
  const gpuMemory = gpus.reduce((most, gpu) => Math.max(most, gpu.total_memory ?? 0), 0) || null;
  /** @type {(words: string, value: number | null | undefined, limit: number | null, unit: string) => string} */
  const against = (words, value, limit, unit) =>
    typeof value === "number" ? `${words} ${rounded(value)}${limit ? ` of ${rounded(limit)}` : ""}${unit}` : "";
  /** @type {(field: string) => Measure["of"]} */
  const ofGpus = (field) => (reading) => reading.gpus.map((/** @type {Fields} */ gpu) => gpu[field]);
  /** @type {Measure[]} */
  const all = [
    { title: "GPU use", unit: "%", of: ofGpus("utilization"), limit: 100, summary: against("mean", used?.gpu_utilization, null, "%") },
    { title: "GPU memory", unit: " GiB", of: ofGpus("memory"), limit: gpuMemory, summary: against("peak", used?.peak_gpu_memory, gpuMemory, " GiB") },
    { title: "Busy CPUs", unit: "", of: (own) => [own.cpus], limit: requested.cpus, summary: against("mean", used?.cpus, requested.cpus, "") },
    { title: "Memory", unit: " GiB", of: (own) => [own.memory], limit: requested.memory, summary: against("peak", used?.peak_memory, requested.memory, " GiB") },
  ];
  return all.slice(gpus.length > 0 || requested.gpus > 0 ? 0 : 2);
}

/**
 * A level stretch for each reading. What could not be read, and time with no reading, are gaps.
 * @type {(readings: Fields[], of: Measure["of"], x: (time: number) => string, y: (value: number) => string) => string}
 */
function outline(readings, of, x, y) {
  /** @type {{steps: string, end: number}[]} */
  const lines = [];
  for (const reading of readings) {
    const start = reading.at - reading.seconds;
    of(reading).forEach((value, index) => {
      if (value === null) return;
      const { steps, end } = lines[index] ?? { steps: "", end: -Infinity };
      const move = start <= end + SLACK_SECONDS ? `V${y(value)}` : `M${x(start)} ${y(value)}`;
      lines[index] = { steps: `${steps}${move}H${x(reading.at)}`, end: reading.at };
    });
  }
  return lines.map((line) => line.steps).join("");
}

/** @type {(measure: Measure, nodes: Fields[][]) => HTMLElement} */
function plot({ title, unit, of, limit, summary }, nodes) {
  const readings = nodes.flat();
  const known = readings.flatMap(of).filter((value) => value !== null);
  const unread = [...new Set(readings.filter((own) => of(own).includes(null)).map((own) => own.node))];
  const gaps = unread.length > 0 && `some could not be read on ${unread.length > 2 ? `${unread.length} nodes` : unread.join(" and ")}`;
  if (known.length === 0) return el("figure", el("figcaption", el("h3", title)), empty("Unknown: it could not be read."));
  const from = readings.reduce((first, own) => Math.min(first, own.at - own.seconds), Infinity);
  const to = readings.reduce((last, own) => Math.max(last, own.at), from + 1);
  const top = known.reduce((most, value) => Math.max(most, value), limit ?? 0) || 1;
  const x = (/** @type {number} */ time) => (((time - from) / (to - from)) * WIDTH).toFixed(1);
  const y = (/** @type {number} */ value) => ((1 - value / top) * HEIGHT).toFixed(1);
  const paths = nodes.map((own, node) => {
    const path = svg("path", { d: outline(own, of, x, y) });
    path.style.stroke = colorOf(node);
    return path;
  });
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": `${title}: ${summary}` };
  const day = to - from > 86400 ? { month: "short", day: "numeric" } : { second: "2-digit" };
  const format = /** @type {Intl.DateTimeFormatOptions} */ ({ ...day, hour: "2-digit", minute: "2-digit" });
  return el(
    "figure",
    el("figcaption", el("h3", title), el("span.quiet", [summary, gaps].filter(Boolean).join("; "))),
    el("div.scale", el("span", rounded(top) + unit), el("span", 0)),
    svg("svg", frame, ...paths),
    el("div.times", [from, to].map((time) => el("span", new Date(time * 1000).toLocaleString([], format)))),
  );
}

/** @type {(nodes: Fields[][]) => HTMLElement} */
function legend(nodes) {
  const entry = (/** @type {Fields[]} */ readings, /** @type {number} */ node) => {
    /** @type {Fields[]} */
    const gpus = readings.at(-1)?.gpus ?? [];
    const uses = gpus.map(({ utilization }) => (utilization === null ? "unknown" : `${rounded(utilization)}%`));
    const names = [...new Set(readings.map((own) => own.node))].join(", then ");
    const name = el("span.node", names || "a node with no reading", uses.length > 0 && `, last GPU use: ${uses.join(", ")}`);
    name.style.setProperty("--tone", colorOf(node));
    return name;
  };
  return el("p.legend.quiet", nodes.slice(0, NODES_NAMED).map(entry), nodes.length > NODES_NAMED && `and ${nodes.length - NODES_NAMED} more`);
}

/** @type {import("./panel.js").Filler} */
export function plots(source, { body, state, signal }) {
  const read = async () => {
    /** @type {Node[]} */
    const warnings = [];
    const metrics = await call("metrics", source, ({ warning }) => warning && warnings.push(el("p.warning", warning)));
    if (!signal.aborted) state.textContent = metrics.is_shared ? "any other job on its nodes counts too" : "";
    if (metrics.nodes.flat().length === 0) return [...warnings, empty("No readings. The first is taken a few seconds after the start, so work that ends sooner has none.")];
    return [...warnings, ...measures(metrics).map((measure) => plot(measure, metrics.nodes)), legend(metrics.nodes)];
  };
  body.append(empty("Reading…"));
  keepFresh(body, read, REFRESH_SECONDS, signal);
}
