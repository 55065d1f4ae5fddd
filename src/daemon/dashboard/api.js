// The daemon's routes, as docs/api.md has them.

/** @typedef {Record<string, any>} Fields */

/** The daemon's own refusal, as against a lost connection. */
export class Refusal extends Error {
  /** @param {Fields} error */
  constructor({ message, details, hint }) {
    super([message, ...details].join("\n"));
    /** @type {string | null} */
    this.hint = hint;
  }
}

/**
 * @param {string} route
 * @param {Fields} request
 * @param {(event: Fields) => void} hear gets every line before the result
 * @param {AbortSignal} [signal]
 * @returns {Promise<any>}
 */
export async function call(route, request, hear = () => {}, signal) {
  const body = JSON.stringify(request);
  const response = await fetch(`v1/${route}`, { method: "POST", body, signal });
  if (!response.ok || !response.body) throw new Error("The dashboard was closed.");
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = piece.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop() ?? "";
    for (const event of lines.map((line) => JSON.parse(line))) {
      if ("result" in event) return event.result;
      if ("error" in event) throw new Refusal(event.error);
      hear(event);
    }
  }
  throw new Error("The daemon stopped.");
}
