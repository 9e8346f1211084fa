// Updating the page in place, so that focus, selection, scrolling and typed text stay.

// Make the children of `node` look like `children`.
//
// A child takes the place of the old one with its `key` attribute, or else of the next old one of
// its tag. The old node stays, and gets the new one's attributes, handlers and content. So a handler
// should use `event.currentTarget`, and not the node that it was built with.
//
// A `kept` node is left alone, at any depth.
function patch(node, ...children) {
  const wanted = childList(children).map((child) => child.standsFor ?? child);
  const spare = spareChildren(node, new Set(wanted));
  const shown = wanted.map((child) => {
    const old = isReusable(child, node) && spare.get(identityOf(child))?.pop();
    if (old) return updated(old, child);
    replaceStandIns(child);
    return child;
  });
  const staying = new Set(shown);
  for (const old of [...node.childNodes]) {
    if (!staying.has(old) && !isHeld(old)) old.remove();
  }
  arrange(node, shown, staying);
  return node;
}

function identityOf(node) {
  return `${node.nodeName} ${node.built?.attributes.key ?? ""}`;
}

function isReusable(child, parent) {
  const isBuilt = child.built || child.nodeType === Node.TEXT_NODE;
  return isBuilt && !child.isKept && child.parentNode !== parent;
}

// The old children that may be reused, by their identity, with the first of each last.
function spareChildren(node, wanted) {
  const spare = new Map();
  for (const old of [...node.childNodes].reverse()) {
    if (wanted.has(old) || !isReusable(old, null)) continue;
    const identity = identityOf(old);
    if (!spare.has(identity)) spare.set(identity, []);
    spare.get(identity).push(old);
  }
  return spare;
}

function updated(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data && !isHeld(old)) old.data = fresh.data;
    return old;
  }
  // Only what differs from the last build is set, so what the user did since then stays.
  const [before, after] = [old.built.attributes, fresh.built.attributes];
  for (const name of Object.keys({ ...before, ...after })) {
    if (before[name] === after[name]) continue;
    setAttribute(old, name, after[name]);
    if (name === "checked" || name === "selected") old[name] = Boolean(after[name]);
    if (name === "value" && old !== document.activeElement) old.value = after.value ?? "";
  }
  old.built = fresh.built;
  const patchChildren = old instanceof HTMLSelectElement ? patchOptions : patch;
  return patchChildren(old, [...fresh.childNodes]);
}

// Moving options from one <select> to another makes the browser choose among them, in both.
function patchOptions(select, children) {
  const before = new Set(select.options);
  patch(select, children);
  const options = [...select.options];
  if (options.every((option) => before.has(option))) return select;
  const chosen = options.find((option) => option.built.attributes.selected);
  if (chosen) chosen.selected = true;
  return select;
}

// Put the nodes in order. One that is in its place already is not touched, which would blur it.
function arrange(node, shown, staying) {
  let next = node.firstChild;
  for (const child of shown) {
    while (next && !staying.has(next)) next = next.nextSibling;
    if (child === next) next = next.nextSibling;
    else node.insertBefore(child, next);
  }
}

// Whether a node must stay as it is for now: the user has selected text in it, and has not asked
// for a change.
function isHeld(node) {
  if (!isTimedRefresh()) return false;
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}
