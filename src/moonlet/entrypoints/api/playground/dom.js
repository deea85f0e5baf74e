// Strings become text nodes here. Only markdown.js parses anything as HTML.
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const byId = (id) => document.getElementById(id);

export const button = (label, onclick, properties) => element("button", { type: "button", onclick, ...properties }, label);

export function form(className, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return element("form", { className, onsubmit }, ...children);
}

// Escape cancels only the innermost thing, so it goes no further.
export const onEscape = (cancel) => (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  event.stopPropagation();
  cancel();
};

// Setting the same text again would lose a selection, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const keys = new WeakMap();

// Gives `parent` a child for each [key, build, update] that is there. A child whose key is unchanged stays, and with it
// the focus, the selection and whatever is playing. So a key names all that `build` reads; `update` runs every time.
export function drawChildren(parent, parts) {
  const old = new Map([...parent.children].map((node) => [keys.get(node), node]));
  const nodes = parts.filter(Boolean).map(([data, build, update]) => {
    const key = JSON.stringify(data), node = old.get(key) ?? build();
    old.delete(key);
    keys.set(node, key);
    update?.(node);
    return node;
  });
  old.forEach((node) => node.remove());
  nodes.forEach((node, index) => parent.children[index] === node || parent.insertBefore(node, parent.children[index] ?? null));
}

// `text` may be a function that gives a promise.
export function copyButton(label, text, properties) {
  const node = button(label, async () => {
    node.textContent = await copy(text).then(() => "Copied", (error) => `Not copied: ${error.message}`);
    setTimeout(() => (node.textContent = label), 2000);
  }, properties);
  return node;
}

async function copy(source) {
  const text = typeof source === "function" ? await source() : source;
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that came over plain HTTP from another machine has only the older way.
  document.addEventListener("copy", (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }, { once: true });
  if (!document.execCommand("copy")) throw new Error("the browser refused");
}
