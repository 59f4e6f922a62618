// What outlasts a reload, but not the tab. Servers behind one proxy are kept apart by their path.

const held = new Map();
const slot = (name) => `exserve:${location.pathname}:${name}`;

export function load(name) {
  try {
    return held.has(name) ? held.get(name) : JSON.parse(sessionStorage.getItem(slot(name)));
  } catch {
    return null;
  }
}

export function save(name, value) {
  held.set(name, value);
  try {
    sessionStorage.setItem(slot(name), JSON.stringify(value));
  } catch {
    // Storage is blocked or full, so the value lasts only until a reload.
  }
}
