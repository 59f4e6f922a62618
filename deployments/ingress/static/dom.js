// Small helpers for the document. All markup comes from its templates; scripts set only text.

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];

export function fromTemplate(id) {
  return $(`template#${id}`).content.firstElementChild.cloneNode(true);
}

/** Writing the same text again would drop a selection, and make a screen reader repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Says this to a screen reader, which could not keep up with a stream. */
export function announce(text) {
  $("#announcer").replaceChildren(text);
}

/** Keeps the end of `content` in sight as it grows, unless the reader has scrolled up. */
export function followEnd(scroller, content) {
  let isFollowing = true;
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < 4) isFollowing = true;
    else if (scrollTop < lastTop) isFollowing = false;
    lastTop = scrollTop;
  });
  new ResizeObserver(() => {
    if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  }).observe(content);
}

/** Calls `stop` when Escape is pressed while `view` is in front. */
export function onEscape(view, stop) {
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !view.hidden && !$("dialog[open]")) stop();
  });
}
