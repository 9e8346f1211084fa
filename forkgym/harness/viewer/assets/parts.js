// Building blocks. Text only ever enters the page as a text node.
"use strict";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function refill(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

function number(value, digits = 3) {
  if (value == null) return "–";
  const isTiny = value !== 0 && Math.abs(value) < 10 ** -digits;
  return isTiny ? value.toExponential(1) : value.toLocaleString("en", { maximumFractionDigits: digits });
}

const score = (value) => (value == null ? "–" : value.toFixed(3));
const words = (name) => name.replaceAll("_", " ");
const section = (title, ...children) => el("section", {}, el("h2", {}, title), children);

function table(header, rows) {
  const cell = (value) => (typeof value === "number" ? number(value) : value ?? "–");
  return el("table", {},
    el("thead", {}, el("tr", {}, header.map((name) => el("th", {}, name)))),
    el("tbody", {}, rows.map((row) => el("tr", {}, row.map((value) => el("td", {}, cell(value)))))));
}

// Buttons of which one is chosen. `options` maps each value to its label.
function choice(options, chosen, choose) {
  const buttons = Object.entries(options).map(([value, label]) =>
    el("button", { "aria-pressed": String(value === chosen), onclick: ({ target }) => {
      for (const button of buttons) button.setAttribute("aria-pressed", String(button === target));
      choose(value);
    } }, label));
  return el("span", { class: "choice" }, buttons);
}

// From orange at -1, through no colour, to blue at 1.
function tint(share) {
  if (share == null || !Number.isFinite(share)) return "var(--panel)";
  const strength = Math.round(60 * Math.min(1, Math.abs(share)) ** 0.6);  // so that small values show
  return `color-mix(in srgb, var(${share < 0 ? "--low" : "--high"}) ${strength}%, var(--panel))`;
}

const extent = (values) => values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);

function legend(low, high, shares = [-1, 0, 1]) {
  const colours = `linear-gradient(to right, ${shares.map(tint).join(", ")})`;
  return el("span", { class: "legend" }, number(low, 2), el("i", { "--colours": colours }), number(high, 2));
}
