// The view of a whole run.
const ROW = ["key", "offset", "task", "step", "tags", "reward", "success", "episodes", "errors",
  "truncated", "turns", "tokens"];
const ALWAYS_SHOWN = ["task", "reward", "success", "errors"];
const PAGE = 50;
const FILTERS = {
  all: () => true,
  failed: (row) => row.success != null && row.success < 1,
  solved: (row) => row.success === 1,
  errors: (row) => row.errors > 0,
  truncated: (row) => row.truncated > 0,
};
const CURVES = ["mean_turns", "loss", "grad_norm", "kl", "logprob_gap"];

const card = (title, value, note) =>
  el("div", { class: "card" }, el("h3", {}, title), el("b", {}, value), el("small", {}, note));

function bounds(estimate) {
  return estimate?.low == null ? "" : `[${score(estimate.low)}, ${score(estimate.high)}]`;
}

// As on the terminal, errors count against the model.
const countingErrors = (figures) => figures && { ...figures, ...figures.with_errors };

function cards(stored, storedBefore) {
  const [figures, before] = [stored, storedBefore].map(countingErrors);
  const estimates = figures.estimates ?? {};
  const largest = (sign) => Object.keys(estimates).filter((n) => n.startsWith(sign) && n.slice(5) > 1).at(-1);
  const scores = ["success_rate", "mean_reward", largest("pass@"), largest("pass^")]
    .filter((name) => figures[name] != null).map((name) => card(words(name), score(figures[name]), [
      bounds(estimates[name]) && `95%: ${bounds(estimates[name])}`,
      before?.[name] != null && el("div", {}, `before training: ${score(before[name])}`),
    ]));
  const reasons = Object.entries(figures.truncated_by ?? {}).map(([why, count]) => `${count} by ${words(why)}`);
  return el("div", { class: "cards" }, scores,
    card("episodes", number(figures.episodes), `on ${number(figures.tasks)} tasks`),
    card("errors", number(figures.errors),
      figures.errors ? (figures.with_errors ? "counted as failures" : "left out of the scores") : ""),
    figures.crashes > 0 && card("crashes", number(figures.crashes), "counted as failures"),
    card("truncated", number(figures.truncated), reasons.join(", ")),
    figures.mean_turns != null && card("turns", number(figures.mean_turns, 2), "per episode"),
    figures.cost > 0 && card("cost", number(figures.cost), "by your prices"));
}

// An evaluation has no summary until it ends.
function figuresSoFar(rows) {
  const sum = (of) => rows.reduce((total, row) => total + of(row), 0);
  const mean = (name) => {
    const count = sum((row) => (row[name] == null ? 0 : row.episodes));
    return count ? sum((row) => row[name] * row.episodes) / count : null;
  };
  return {
    success_rate: mean("success"), mean_reward: mean("reward"), mean_turns: mean("turns"),
    tasks: rows.length, episodes: sum((row) => row.episodes + row.errors),
    errors: sum((row) => row.errors), truncated: sum((row) => row.truncated),
  };
}

function curves(run) {
  const points = (rows, name) => rows.filter((row) => row[name] != null)
    .map(countingErrors).map((row) => [row.step, row[name], row.estimates?.[name]?.low, row.estimates?.[name]?.high]);
  return el("div", { class: "charts" }, ["success_rate", "mean_reward", ...CURVES].map((name) =>
    chart(words(name), { train: points(run.train, name), validation: points(run.validation, name) })));
}

function breakdowns(figures) {
  const scored = (own, name) => [score(own[name]), " ", el("small", {}, bounds(own.estimates?.[name]))];
  const groups = Object.entries({ environment: figures.by_env, ...figures.by_tag }).filter(([, own]) => own);
  const attempts = figures.by_attempt;
  const listed = (title, header, values, least = 1) => Object.keys(values ?? {}).length >= least &&
    section(title, table(header, Object.entries(values)));
  return el("div", { class: "breakdowns" },
    groups.map(([title, own]) => section(`By ${title}`, table(
      [title, "success rate", "mean reward", "tasks"],
      Object.entries(own).map(([name, f]) => [name, ...["success_rate", "mean_reward"].map((key) => scored(countingErrors(f), key)), f.tasks])))),
    attempts && section("By attempt", table(["attempt", ...Object.keys(attempts[0]).map(words)],
      attempts.map((row, index) => [index + 1, ...Object.values(row)]))),
    listed("Reward parts", ["part", "mean"], figures.mean_rewards, 2),
    listed("Errors", ["cause", "episodes"], figures.errors_by));
}

function scoreboard(run, rows) {
  if (run.kind === "eval") {
    const figures = run.summary ?? figuresSoFar(rows);
    return [cards(figures), breakdowns(figures)];
  }
  const last = run.validation.at(-1);
  return [
    last && section(`Validation at step ${last.step}`, cards(last, last.step ? run.validation[0] : null)),
    section("Curves, by step", curves(run)),
    last && breakdowns(last),
  ];
}

// The controls are made once, so that an update never takes the focus from the search box.
function taskTable(sets, rowsOf, hasTree, isWhole) {
  const state = { set: sets[0], text: "", filter: "all", sort: "key", sign: sets.length > 1 ? -1 : 1, page: 0 };
  const [holder, pager] = [el("div", { class: "scroll" }), el("span", { class: "pager" })];
  const change = (changes) => { Object.assign(state, { page: 0 }, changes); draw(); };

  function order(a, b) {
    const [first, second] = [a[state.sort], b[state.sort]];
    if (first == null || second == null) return (first == null) - (second == null);
    return state.sign * (typeof first === "string" ? names.compare(first, second) : first - second);
  }

  function draw() {
    const all = rowsOf(state.set);
    const rows = all.filter((row) => FILTERS[state.filter](row) &&
      (!state.text || `${row.task} ${row.tags}`.toLowerCase().includes(state.text))).sort(order);
    const columns = ROW.slice(2).filter((name) => ALWAYS_SHOWN.includes(name) || all.some((row) => row[name]));
    const heading = (name) => el("th",
      { "aria-sort": name === state.sort && (state.sign > 0 ? "ascending" : "descending"), class: name },
      el("button", { onclick: () => change({ sort: name, sign: name === state.sort ? -state.sign : 1 }) }, name));
    const cell = (row, name) => {
      if (name === "task" && hasTree(state.set, row.offset)) {
        return el("td", { class: name }, el("a", { href: `#${state.set}:${row.offset}` }, row.task));
      }
      const shade = name === "success" && row.success != null ? tint(row.success - 0.5) : "none";
      return el("td", { class: name, "--tint": shade }, typeof row[name] === "string" ? row[name] : number(row[name], 2));
    };
    const start = state.page * PAGE, shown = rows.slice(start, start + PAGE);
    refill(holder, el("table", { id: "tasks" },
      el("thead", {}, el("tr", {}, columns.map(heading))),
      el("tbody", {}, shown.map((row) => el("tr", {}, columns.map((name) => cell(row, name)))))));
    refill(pager, rows.length ? `${number(start + 1)} to ${number(start + shown.length)} of ${number(rows.length)}` : "No tasks",
      !isWhole(state.set) && " so far",
      el("button", { disabled: !start, onclick: () => change({ page: state.page - 1 }) }, "Previous"),
      el("button", { disabled: start + PAGE >= rows.length, onclick: () => change({ page: state.page + 1 }) }, "Next"));
  }

  const names = new Intl.Collator("en", { numeric: true });
  const node = section("Tasks", el("div", { class: "controls" },
    sets.length > 1 && choice({ trees: "training", validation: "validation" }, state.set, (set) => change({ set })),
    el("input", { type: "search", placeholder: "Filter by id or tag", "aria-label": "Filter",
      oninput: ({ target }) => change({ text: target.value.toLowerCase() }) }),
    choice(Object.fromEntries(Object.keys(FILTERS).map((name) => [name, name])), "all", (filter) => change({ filter })),
    pager), holder);
  return { node, draw };
}
