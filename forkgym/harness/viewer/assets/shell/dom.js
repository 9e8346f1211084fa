// Building nodes. Text only ever enters the page as a text node.

// Give a node its attributes and children. `onclick` and the like are handlers, and `--name` is a
// CSS variable. An attribute or a child that is null or false is left out.
function fill(node, attributes, children) {
  node.built = { attributes };  // what `patch` compares
  for (const [name, value] of Object.entries(attributes)) setAttribute(node, name, value);
  for (const child of childList(children)) node.append(standInIfShown(child));
  return node;
}

// Mark a node that you make once and fill yourself. `patch` leaves it alone wherever it is passed.
function kept(node) {
  node.isKept = true;
  return node;
}

// Building around a kept node would take it off the page, and with that its focus. So it has a
// stand-in until `patch` or `refill` puts the new nodes on the page.
function standInIfShown(child) {
  if (!child.isKept || !child.isConnected) return child;
  return Object.assign(document.createElement("template"), { standsFor: child });
}

function replaceStandIns(node) {
  for (const standIn of node.querySelectorAll?.("template") ?? []) {
    standIn.replaceWith(standIn.standsFor);
  }
}

function setAttribute(node, name, value) {
  const isAbsent = value === false || value == null;
  if (name.startsWith("on")) node[name] = isAbsent ? null : value;
  else if (name.startsWith("--")) node.style.setProperty(name, isAbsent ? "" : value);
  else if (isAbsent) node.removeAttribute(name);
  else node.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
}

// Nested lists of nodes and texts as one list of nodes.
function childList(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

function el(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Replace all children of a node. `patch` is for a node in which the user may be at work.
function refill(node, ...children) {
  node.replaceChildren();
  for (const child of childList(children)) node.append(child);
  replaceStandIns(node);
  return node;
}
