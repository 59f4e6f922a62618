// A chat request as the one turn of a session.

import { cutShort, ServerError } from "./api.js";
import { currentKey, keySubprotocols } from "./key.js";

const HANDSHAKE_MS = 10_000;

/** Gives null if it does not open; a browser never says why. `signal` closes it at any time. */
export function openSocket(signal) {
  const url = new URL("v1/session", location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const socket = new WebSocket(url, keySubprotocols(currentKey()));
  const timer = setTimeout(() => socket.close(), HANDSHAKE_MS);
  signal.addEventListener("abort", () => socket.close());
  return new Promise((resolve) => {
    socket.onopen = () => resolve(socket);
    socket.onclose = () => resolve(null);
  }).finally(() => clearTimeout(timer));
}

/** As `overHttp`. It closes the socket, which cancels a reply that has not ended. */
export function overSocket(socket, fields, signal, onDelta) {
  return new Promise((resolve, reject) => {
    if (socket.readyState !== WebSocket.OPEN) throw cutShort();
    signal.addEventListener("abort", () => reject(signal.reason));
    socket.onclose = () => reject(cutShort());
    socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (event.type === "delta") onDelta(event);
      if (event.type === "done") resolve(event);
      if (event.type === "error") reject(new ServerError(event.error));
    };
    socket.send(JSON.stringify({ type: "chat", ...fields }));
  }).finally(() => socket.close());
}
