// The daemon's routes, as docs/api.md has them, and whether the daemon answers.

/** @typedef {Record<string, any>} Fields */

/** The daemon begins each answer at once, however long its work takes. It refuses a request that is older than this. */
const PATIENCE_MS = 5000;

/** The daemon's own refusal, as against a lost connection. */
export class Refusal extends Error {
  /** @param {Fields} error */
  constructor({ message, details, hint }) {
    super([message, ...details].join("\n"));
    /** @type {string | null} */
    this.hint = hint;
  }
}

/** It fires `change` when `isSilent` changes. */
export const daemon = Object.assign(new EventTarget(), { isSilent: false, heardAt: 0, clockAhead: 0 });

/** @type {(isSilent: boolean) => void} */
function setSilent(isSilent) {
  if (daemon.isSilent === isSilent) return;
  daemon.isSilent = isSilent;
  daemon.dispatchEvent(new Event("change"));
}

/** @type {(path: string, request: Fields) => Promise<ReadableStream<BufferSource>>} */
async function send(path, request) {
  const giveUp = new AbortController();
  const timer = setTimeout(() => giveUp.abort(), PATIENCE_MS + 500);
  const headers = new Headers();
  if (daemon.heardAt) headers.set("tow-deadline", String(Date.now() + daemon.clockAhead + PATIENCE_MS));
  try {
    const response = await fetch(path, { method: "POST", body: JSON.stringify(request), headers, signal: giveUp.signal });
    daemon.clockAhead = Number(response.headers.get("tow-clock")) - Date.now();
    if (!response.ok || !response.body) throw new Error("The daemon did not take the request.");
    daemon.heardAt = Date.now();
    setSilent(false);
    return response.body;
  } catch (error) {
    setSilent(true);
    throw error;
  } finally {
    clearTimeout(timer);
  }
}

/** @type {(key: string, value: any, read?: {source?: string}) => any} A long whole number, such as a seed, keeps its digits. */
const keepDigits = (_, value, read) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? (read?.source ?? value) : value;

/**
 * @param {string} route below `/v1`, unless it is one of the dashboard's own
 * @param {Fields} request
 * @param {(event: Fields) => void} hear gets every line before the result
 * @returns {Promise<any>}
 */
export async function call(route, request, hear = () => {}) {
  const body = await send(route.startsWith("dashboard/") ? route : `v1/${route}`, request);
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = piece.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop() ?? "";
    for (const event of lines.map((line) => JSON.parse(line, keepDigits))) {
      if ("result" in event) return event.result;
      if ("error" in event) throw new Refusal(event.error);
      hear(event);
    }
  }
  throw new Error("The daemon stopped.");
}
