// The API key, and the two forms in which it is sent.

import { load, save } from "./saved.js";

/** Fires "change", and "refused" when the server turns down the present key or the lack of one. */
export const keyEvents = new EventTarget();

export const currentKey = () => load("key") ?? "";

export function setKey(key) {
  save("key", key);
  keyEvents.dispatchEvent(new Event("change"));
}

/** With no key, the header is left to a proxy that has a login of its own. */
export const keyHeaders = (key) => (key ? { Authorization: `Bearer ${asBytes(key)}` } : {});

export function keySubprotocols(key) {
  const encoded = btoa(asBytes(key)).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return key ? ["exserve", `exserve.key.${encoded}`] : [];
}

/** UTF-8, with one character for each byte. */
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));
