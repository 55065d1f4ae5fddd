// What the user has chosen and opened. It is kept in the address, so a reload or a copy of the tab shows the same.

const kept = new URLSearchParams(location.hash.slice(1));

/** @type {<T>(key: string, otherwise: T) => T} */
export function recall(key, otherwise) {
  try {
    const value = JSON.parse(kept.get(key) ?? "");
    return value.constructor === Object(otherwise).constructor ? value : otherwise;
  } catch {
    return otherwise;
  }
}

/** @type {(key: string, value: unknown) => void} */
export function remember(key, value) {
  const text = JSON.stringify(value);
  if (['""', "[]", "{}"].includes(text)) kept.delete(key);
  else kept.set(key, text);
  const hash = kept.toString();
  history.replaceState(null, "", hash ? `#${hash}` : location.pathname);
}

// Only an address that was typed or pasted fires this.
addEventListener("hashchange", () => location.reload());
