// A chat request as server-sent events.

import { cutShort, request, ServerError } from "./api.js";

/** Passes on each delta. Returns `finish_reason`, `usage`, `timings` and `dropped_messages`. */
export async function overHttp(fields, signal, onDelta) {
  const body = { ...fields, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", { body, signal });
  const end = {};
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") continue; // To leave now would close a connection that can be reused.

    const { error, choices, ...rest } = JSON.parse(data);
    if (error) throw new ServerError(error);
    Object.assign(end, rest);
    for (const choice of choices) {
      onDelta(choice.delta);
      end.finish_reason ??= choice.finish_reason;
    }
  }
  if (!end.usage) throw cutShort();
  return end;
}

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const found = (unfinished + value).split("\n");
    unfinished = found.pop();
    yield* found;
  }
}
