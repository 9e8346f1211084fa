// The page `runs`: the runs below the folder.

const RUN_NAME_ORDER = new Intl.Collator("en", { numeric: true });
const CHANGE_TIME = new Intl.DateTimeFormat("en", {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23",
});
// Each column's value for sorting, by its heading.
const RUN_COLUMNS = {
  run: (line) => line.name,
  state: (line) => line.state,
  progress: ({ progress }) => (progress?.planned ? progress.done / progress.planned : null),
  "success rate": (line) => line.scores.success_rate?.value,
  "mean reward": (line) => line.scores.mean_reward?.value,
  errors: (line) => line.counts?.errors,
  environment: (line) => line.env,
  model: (line) => line.model,
  changed: (line) => line.changed,
};

pages.runs = () => {
  const node = el("main", {}, el("p", { class: "faint" }, "Reading the runs…"));
  let listing = null;
  onKey("/", "Filter the runs", () => node.querySelector("input[type=search]").focus());
  onKey("c", "Compare the ticked runs", () => node.querySelector("a.compare")?.click());

  async function update(place) {
    // Typing and ticking need no new answer.
    if (!listing || isTimedRefresh()) listing = await ask("runs");
    const lines = sortedRuns(listing.runs.filter((line) => passesRunFilters(line, place)), place);
    const ticked = place.runs?.split("\n") ?? [];
    patch(node,
      noticeList(listing.notices),
      runListControls(listing.runs, lines, ticked, place),
      lines.length ? runTable(lines, ticked, place) : el("p", {}, "No run passes these filters."),
      el("p", { class: "faint" }, "Intervals are of 95%. Errors and crashes count as failures."));
  }
  return { node, update };
};

// Whether a run has the state and the words that the address asks for.
function passesRunFilters(line, place) {
  if (place.state && line.state !== place.state) return false;
  return hasAllWords(place.q, [line.name, line.kind, line.state, line.env, line.model, line.algo]);
}

// The address has a column's heading as `sort`, after a minus for the falling order.
function runOrder(place) {
  const column = place.sort?.replace(/^-/, "");
  if (!Object.hasOwn(RUN_COLUMNS, column)) return { column: "run", sign: 1 };
  return { column, sign: place.sort.startsWith("-") ? -1 : 1 };
}

// The runs in the order of the address. Those without a value come last in both directions.
function sortedRuns(lines, place) {
  const { column, sign } = runOrder(place);
  return lines.toSorted((a, b) => {
    const [first, second] = [a, b].map(RUN_COLUMNS[column]);
    if (first == null || second == null) return (first == null) - (second == null);
    if (typeof first === "string") return sign * RUN_NAME_ORDER.compare(first, second);
    return sign * (first - second);
  });
}

// The filters, and the way to the comparison of the ticked runs.
function runListControls(all, shown, ticked, place) {
  const states = { "": `all ${all.length}` };
  for (const state of [...new Set(all.map((line) => line.state))].sort()) {
    states[state] = `${state} ${all.filter((line) => line.state === state).length}`;
  }
  const compare = linkTo({ page: "compare", runs: ticked.join("\n") });
  return el("div", { class: "controls", key: "controls" },
    filterBox(place, "q", "Filter the runs"),
    choice(states, place.state ?? "", (state) => go({ state })),
    shown.length < all.length && el("span", { class: "faint" }, `${shown.length} shown`),
    el("span", { class: "to-compare", key: "compare" },
      ticked.length
        ? [
          el("button", { onclick: () => go({ runs: null }) }, "Untick all"),
          el("a", { class: "compare", href: compare }, `Compare ${counted(ticked.length, "run")}`),
        ]
        : el("span", { class: "faint" }, "Tick runs to compare them")));
}

// The table, with headings that sort it and boxes to tick.
function runTable(lines, ticked, place) {
  const { column, sign } = runOrder(place);
  const hasRates = lines.some((line) => line.scores.success_rate);
  const headings = Object.keys(RUN_COLUMNS).filter((name) => hasRates || name !== "success rate");
  const heading = (name) => {
    const isNumber = lines.some((line) => typeof RUN_COLUMNS[name](line) === "number");
    const isFallingNext = name === column ? sign > 0 : isNumber;
    const order = name === column && (sign > 0 ? "ascending" : "descending");
    const sort = () => go({ sort: isFallingNext ? `-${name}` : name });
    return el("th", { "aria-sort": order, key: name }, el("button", { onclick: sort }, name));
  };
  const tickBox = (names, label) => {
    const others = ticked.filter((name) => !names.includes(name));
    const tick = ({ target }) => (target.checked ? [...others, ...names] : others);
    return el("input", {
      type: "checkbox",
      "aria-label": label,
      checked: names.length > 0 && names.every((name) => ticked.includes(name)),
      onchange: (event) => go({ runs: tick(event).join("\n") }, { replace: true }),
    });
  };
  const readable = lines.filter((line) => line.state !== "unreadable").map((line) => line.name);
  const row = (line) => el("tr", { key: line.name },
    el("td", {}, readable.includes(line.name) && tickBox([line.name], `Tick ${line.name}`)),
    runCells(line, headings));
  return el("div", { class: "scroll", key: "table" },
    el("table", { class: "run-list" },
      el("thead", {},
        el("tr", {}, el("th", {}, tickBox(readable, "Tick all")), headings.map(heading))),
      el("tbody", {}, lines.map(row))));
}

// A run's cells under these headings, or why it cannot be read.
function runCells(line, headings) {
  const cell = (name, ...children) => el("td", { "data-column": name, key: name }, children);
  if (line.state === "unreadable") {
    const cause = { class: "bad", colspan: headings.length - 2, "data-column": "cause" };
    const known = [cell("run", runAnchor(line.name)), cell("state", statePill(line))];
    return [known, el("td", cause, line.note)];
  }
  const below = (text) => text && el("div", {}, el("small", {}, text));
  const { done, planned } = line.progress;
  const contents = {
    run: [runAnchor(line.name), below([line.kind, line.algo].filter(Boolean).join(" · "))],
    state: statePill(line),
    progress: [
      progressText(line),
      planned > 0 && el("i", { class: "progress-bar", "--share": `${(100 * done) / planned}%` }),
    ],
    "success rate": scoreWithInterval(line.scores.success_rate),
    "mean reward": [scoreWithInterval(line.scores.mean_reward), below(scoredSource(line))],
    errors: countLink(line.name, scoredScope(line), line.counts, "errors"),
    environment: pathEnd(line.env),
    model: pathEnd(line.model),
    changed: changeTime(line.changed),
  };
  return headings.map((name) => cell(name, contents[name]));
}

// A long path without its beginning, which the tooltip has.
function pathEnd(text) {
  const parts = text.split("/");
  const shown = text.includes("/checkpoints/") ? 3 : 1;
  const isCut = text.startsWith("/") && parts.length > shown + 1;
  return el("span", { title: text }, wrappable(isCut ? parts.slice(-shown).join("/") : text));
}

// When a run's files last changed, in the reader's time zone.
function changeTime(seconds) {
  const time = new Date(1000 * seconds);
  return el("time", { title: time.toString() }, CHANGE_TIME.format(time));
}
