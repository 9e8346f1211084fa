// Buttons and scrolling that the parts of the page `tree` share.

// A button that changes the address, and shows whether its setting is the current one.
function addressButton(label, isOn, changes, title) {
  return el("button", { "aria-pressed": String(isOn), title, onclick: () => go(changes) }, label);
}

// A button that turns a parameter of the address on and off.
function switchButton(label, name, address, title) {
  const isOn = Boolean(address[name]);
  return addressButton(label, isOn, { [name]: isOn ? null : "1" }, title);
}

// Scrolls a pane, and nothing around it, until a node is in sight.
function scrollPaneTo(pane, node, roomAfter = 0) {
  const outer = pane.getBoundingClientRect();
  const inner = node.getBoundingClientRect();
  if (inner.top < outer.top || inner.bottom > outer.top + pane.clientHeight) {
    pane.scrollTop += inner.top - outer.top - (pane.clientHeight - inner.height) / 2;
  }
  const overhang = inner.right + roomAfter - outer.left - pane.clientWidth;
  if (inner.left < outer.left) pane.scrollLeft += inner.left - outer.left - roomAfter;
  else if (overhang > 0) pane.scrollLeft += Math.min(overhang, inner.left - outer.left);
}
