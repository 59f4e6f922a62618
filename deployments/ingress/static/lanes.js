// Ways to run many requests at once.
//
// A browser opens at most six HTTP/1.1 connections to a host, and holds back a seventh request
// without a word. WebSockets do not count, so each request gets one. HTTP is for when none opens.

import { overHttp } from "./over-http.js";
import { openSocket, overSocket } from "./over-socket.js";

const NUM_HTTP_LANES = 4; // Leaves a connection for the status, and one for the chat.

/** Gives `send`, which is like `overHttp` and good for `count` calls, and how many run at once. */
export async function openLanes(count, signal) {
  const sockets = [];
  // One by one: Chromium delays a handshake by up to seconds while many others are pending.
  while (sockets.length < count && !signal.aborted) {
    const socket = await openSocket(signal);
    if (!socket) break;
    sockets.push(socket);
  }
  const overFreeLane = limited(overHttp, NUM_HTTP_LANES);
  return {
    width: Math.min(count, sockets.length + NUM_HTTP_LANES),
    send: (...call) =>
      sockets.length ? overSocket(sockets.shift(), ...call) : overFreeLane(...call),
  };
}

function limited(work, numFree) {
  const waiting = [];
  return async (...call) => {
    if (numFree-- <= 0) await new Promise((resolve) => waiting.push(resolve));
    try {
      return await work(...call);
    } finally {
      numFree++;
      waiting.shift()?.();
    }
  };
}
