// A sweep's results: one JSON or CSV file of each job, as a table that sorts by any column.

import { call } from "./api.js";
import { button, el, empty, keyed, redraw } from "./dom.js";
import { keepFresh } from "./fresh.js";
import { badge } from "./states.js";

/** @typedef {import("./api.js").Fields} Fields */
/** @typedef {{key: string, title: string, of: (row: Fields) => any}} Column */

const PAGE = 100;
/** Each look reads every job's file. */
const REFRESH_SECONDS = 60;

/** @type {(rows: Fields[]) => Column[]} */
function columnsOf(rows) {
  /** @type {(part: string) => Column[]} */
  const among = (part) =>
    [...new Set(rows.flatMap((row) => Object.keys(row[part])))].map((title) => ({
      key: `${part}.${title}`,
      title,
      of: (row) => (Object.hasOwn(row[part], title) ? row[part][title] : null),
    }));
  return [
    { key: "id", title: "Id", of: (row) => row.job_id },
    ...among("parameters"),
    { key: "state", title: "State", of: (row) => row.status },
    ...among("values"),
  ];
}

/** @type {(rows: Fields[], column: Column, sign: number) => Fields[]} Numbers come first and gaps last, either way. */
function sorted(rows, column, sign) {
  /** @type {(value: any) => number} */
  const group = (value) => (value === null || value === "" ? 2 : Number(Number.isNaN(Number(value))));
  return [...rows].sort((one, other) => {
    const [a, b] = [column.of(one), column.of(other)];
    return group(a) - group(b) || sign * (group(a) === 0 ? a - b : String(a).localeCompare(String(b)));
  });
}

/** @type {import("./panel.js").Filler} */
export function results(source, { body, state, controls, signal, choices, choose, keep }) {
  const file = choices.file ?? localStorage.getItem("results file") ?? "";
  const input = Object.assign(document.createElement("input"), { value: file, placeholder: "metrics.json", required: true });
  const form = el("form", el("label.quiet", "File ", input), el("button", "Read"));
  form.onsubmit = (event) => {
    event.preventDefault();
    localStorage.setItem("results file", input.value);
    choose({ file: input.value });
  };
  controls.append(form);
  if (!file) {
    body.append(empty("Name a JSON or CSV file that each job writes below its workdir, such as `metrics.json`."));
    return input.focus();
  }
  /** @type {Fields[]} */
  let rows = [];
  /** @type {string[]} */
  let warnings = [];
  let { sort = "id", sign = 1 } = choices;
  let shown = PAGE;

  /** @type {(column: Column) => HTMLElement} */
  const heading = ({ key, title }) => {
    const onclick = () => {
      [sort, sign] = [key, key === sort ? -sign : 1];
      keep({ sort, sign });
      redraw(body, table());
    };
    const ariaSort = key === sort ? (sign > 0 ? "ascending" : "descending") : null;
    return Object.assign(el("th", keyed(Object.assign(el("button", title), { onclick }), `sort ${key}`)), { ariaSort });
  };
  /** @returns {Node[]} */
  const table = () => {
    const columns = columnsOf(rows);
    /** @type {(row: Fields) => HTMLElement} */
    const line = (row) =>
      el("tr", columns.map(({ key, of }) => el("td", key === "state" ? badge(row.status) : String(of(row) ?? ""))), el("td.quiet", row.error));
    const ordered = sorted(rows, columns.find(({ key }) => key === sort) ?? columns[0], sign);
    const more = () => ((shown += PAGE), redraw(body, table()));
    return [
      el("div", warnings.map((warning) => el("p.warning", warning))),
      el("table", el("thead", el("tr", columns.map(heading), el("td"))), el("tbody", ordered.slice(0, shown).map(line))),
      el("div", rows.length > shown && button("More", "results", more, "more")),
    ];
  };
  const read = async () => {
    /** @type {string[]} */
    const heard = [];
    rows = await call("jobs/results", { ...source, file }, ({ warning }) => warning && heard.push(warning));
    warnings = heard;
    if (!signal.aborted) state.textContent = `${rows.filter((row) => !row.error).length} of ${rows.length} jobs`;
    return table();
  };
  body.append(empty("Reading…"));
  keepFresh(body, read, REFRESH_SECONDS, signal);
}
