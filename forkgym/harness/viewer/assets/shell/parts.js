// Small pieces that several pages show.

// A number with at most `digits` decimals, or a dash if there is none.
function number(value, digits = 3) {
  if (value == null) return "–";
  const isTiny = value !== 0 && Math.abs(value) < 10 ** -digits;
  if (isTiny) return value.toExponential(1);
  return value.toLocaleString("en", { maximumFractionDigits: digits });
}

// A score with exactly three decimals, as on the terminal.
function score(value) {
  if (value == null) return "–";
  // Only an odd number of sixteenths is an exact tie, which Python rounds to the even digit.
  const isTie = Math.abs(value * 16) % 2 === 1;
  return (isTie ? (2 * Math.round(value * 500)) / 1000 : value).toFixed(3);
}

// A count with its noun: "1 task", "1,200 tasks".
function counted(count, noun, digits = 3) {
  return `${number(count, digits)} ${noun}${count === 1 ? "" : "s"}`;
}

// A key such as `mean_reward` as words.
function words(name) {
  return name.replaceAll("_", " ");
}

function section(title, ...children) {
  return el("section", { key: title }, el("h2", {}, title), children);
}

// A table that scrolls sideways where it is too wide. A cell is a text, a number or nodes.
function table(header, rows) {
  const cell = (value) =>
    el("td", {}, typeof value === "number" ? number(value) : (value ?? "–"));
  const head = el("thead", {}, el("tr", {}, header.map((name) => el("th", {}, name))));
  const body = el("tbody", {}, rows.map((row) => el("tr", {}, row.map(cell))));
  return el("div", { class: "scroll" }, el("table", {}, head, body));
}

// Buttons of which one is chosen. `options` maps each value to its label.
function choice(options, chosen, choose) {
  const button = ([value, label]) =>
    el("button", { "aria-pressed": String(value === chosen), onclick: () => choose(value) }, label);
  return el("span", { class: "choice", role: "group" }, Object.entries(options).map(button));
}

// A background from orange at -1, through no colour, to blue at 1. Text stays legible on it.
function tint(share) {
  if (share == null || !Number.isFinite(share)) return "var(--panel)";
  const strength = Math.round(45 * Math.min(1, Math.abs(share)) ** 0.6);  // so small values show
  return `color-mix(in srgb, var(${share < 0 ? "--low" : "--high"}) ${strength}%, var(--panel))`;
}

// The least and the greatest of any number of values.
function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}
