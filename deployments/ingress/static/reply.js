// One reply as it is shown: its reasoning, its answer, and how it ended.

import { $, fromTemplate, setText } from "./dom.js";
import { count, joined, percent, rate, seconds } from "./format.js";

export class Reply {
  node = fromTemplate("reply");
  figures = $(".figures", this.node);
  /** Once it has ended, at most one of these is set: neither, if it was stopped. */
  usage = null;
  error = null;

  #reasoning = $(".reasoning", this.node);
  #thought = $("p", this.#reasoning).appendChild(new Text());
  #answer = $(".answer", this.node).appendChild(new Text());
  #firstTokenAt = null;

  constructor() {
    this.node.ariaBusy = "true";
    setText(this.figures, "Waiting");
  }

  get text() {
    return this.#answer.data;
  }

  /** `send` is like `overHttp`. This never throws: a failure is shown. */
  async run(send, fields, signal) {
    const sentAt = performance.now();
    try {
      const end = await send(fields, signal, (delta) => this.#add(delta));
      this.usage = end.usage;
      setText(this.figures, describe(end, this.#firstTokenAt && this.#firstTokenAt - sentAt));
    } catch (error) {
      this.error = signal.aborted ? null : error;
      setText($(".error", this.node), this.error?.message ?? "");
      setText(this.figures, this.error ? "Failed" : "Stopped");
    }
    this.node.ariaBusy = "false";
  }

  #add({ content, reasoning_content: reasoning }) {
    if (!content && !reasoning) return;
    this.#firstTokenAt ??= performance.now();
    setText(this.figures, "Writing");
    if (reasoning) {
      if (this.#reasoning.hidden) Object.assign(this.#reasoning, { hidden: false, open: true });
      this.#thought.appendData(reasoning);
    }
    if (content) {
      if (!this.text) this.#reasoning.open = false;
      this.#answer.appendData(content);
    }
  }
}

/** A chunk may hold many tokens, so only `usage` can count them. */
function describe({ usage, timings, finish_reason, dropped_messages }, firstTokenMs) {
  const numTokens = usage.completion_tokens;
  const numCached = usage.prompt_tokens_details.cached_tokens;
  // `generation_s` starts at the first token.
  const speed = timings.generation_s > 0 && (numTokens - 1) / timings.generation_s;
  return joined(
    speed && `${rate(speed)} tokens/s`,
    count(numTokens, "token"),
    firstTokenMs && `first after ${seconds(firstTokenMs / 1000)}`,
    numCached && `prompt ${percent(numCached / usage.prompt_tokens)} cached`,
    finish_reason === "length" && "cut off by Max tokens or the context",
    dropped_messages?.length && `${count(dropped_messages.length, "old message")} left out to fit`,
  );
}
