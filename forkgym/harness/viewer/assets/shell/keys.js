// Keys. Each page binds its own, and `?` lists them.

const boundKeys = new Map();
const keyHelp = kept(el("dialog", { class: "keys", onclick: () => keyHelp.close() }));

// Bind a key, named as by `KeyboardEvent.key`, until another page is made.
function onKey(key, label, action) {
  boundKeys.set(key, { label, action });
}

function showKeys() {
  const rows = [...boundKeys].map(([key, { label }]) => [el("kbd", {}, key), label]);
  refill(keyHelp, rows.length ? table(["key", "action"], rows) : "This page has no keys.");
  keyHelp.showModal();
}

addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("textarea, select, input:not([type=checkbox])");
  const isShortcut = event.ctrlKey || event.metaKey || event.altKey;
  if (isTyping || isShortcut || event.defaultPrevented || keyHelp.open) return;
  const action = event.key === "?" ? showKeys : boundKeys.get(event.key)?.action;
  if (!action) return;
  event.preventDefault();
  action(event);
});
