// The model, the system prompt and the sampling controls. A control has its field's name.

import { $, $$, setText } from "./dom.js";
import { load, save } from "./saved.js";

const panel = $("#settings-panel");
const form = $("#settings");
const { model, system, stop } = form.elements;

export function startSettings() {
  for (const [name, value] of Object.entries(load("settings") ?? {})) {
    if (form.elements[name]) form.elements[name].value = value;
  }
  form.addEventListener("input", remember);
  form.addEventListener("submit", (event) => event.preventDefault());
  $("#reset-settings").addEventListener("click", () => {
    const chosen = model.value;
    form.reset();
    model.value = chosen;
    remember();
  });

  const isWide = matchMedia("(min-width: 56rem)");
  isWide.addEventListener("change", () => (panel.open = isWide.matches));
  panel.open = isWide.matches;
}

export function offerModels(names) {
  if (JSON.stringify(names) === JSON.stringify([...model.options].map(({ value }) => value)))
    return;
  const chosen = load("settings")?.model;
  model.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  remember();
}

/** Gives a function from messages to a chat request, or null once it has shown a wrong value. */
export function readSettings() {
  if (!form.checkValidity()) {
    panel.open = true;
    form.reportValidity();
    return null;
  }
  const numbers = $$("[type=number]", form).filter((input) => input.value);
  const fields = {
    model: model.value || null,
    stop: stop.value.split("\n").filter(Boolean),
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
  };
  const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  return (messages) => ({ ...fields, messages: [...opening, ...messages] });
}

function remember() {
  save("settings", { ...load("settings"), ...Object.fromEntries(new FormData(form)) });
  setText($("#chosen-model"), model.value);
}
