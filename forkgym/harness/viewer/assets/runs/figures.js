// How the pages of runs show a state, a progress, a score and a count.

const headerBadge = { run: null, node: null };

// The state and the progress of a run, for the header. It fills in once the server has answered.
function runBadge(run) {
  if (headerBadge.run !== run) {
    Object.assign(headerBadge, { run, node: kept(el("span", { class: "run-badge" })) });
  }
  const { node } = headerBadge;
  ask("run_line", { run }).then(
    (line) => patch(node, statePill(line), el("span", { class: "faint" }, progressText(line))),
    () => patch(node),  // the page itself says what is wrong
  );
  return node;
}

// A run's state as one coloured word.
function statePill({ state, note }) {
  return el("span", { class: `state state-${state}`, title: note || null }, state);
}

// "step 7 of 100" or "412 of 1,000 tasks". An evaluation of the first release may lack its total.
function progressText({ progress, has_steps: hasSteps }) {
  if (!progress) return "";
  const { done, planned } = progress;
  if (hasSteps) return `step ${number(done)}${planned == null ? "" : ` of ${number(planned)}`}`;
  const least = progress.is_reading ? "at least " : "";
  if (planned == null) return least + counted(done, "task");
  return `${least}${number(done)} of ${counted(planned, "task")}`;
}

// "[0.318, 0.529]", or nothing for a score without an interval.
function intervalText(estimate, format = score) {
  return estimate?.low == null ? "" : `[${format(estimate.low)}, ${format(estimate.high)}]`;
}

// A score in bold, and its interval after it.
function scoreWithInterval(estimate) {
  if (estimate?.value == null) return "–";
  const interval = intervalText(estimate);
  return el("span", { class: "estimate" },
    el("b", {}, score(estimate.value)),
    interval && [" ", el("small", {}, interval)]);
}

// The href of the episodes that a summary counts, which leaves out earlier attempts and copies.
function countedRows(run, filters) {
  return rowsLink(run, { role: ["sample", "fork"], ...filters });
}

const COUNT_FILTERS = {
  tasks: { by: "tasks" },
  episodes: {},
  forks: { role: "fork" },
  errors: { outcome: "error" },
  crashes: { crash: "*" },
  truncated: { truncated: "*" },
};

// A count as a link to its rows. `scope` has the filters of what was counted, such as a step.
function countLink(run, scope, counts, name) {
  if (!counts) return "–";
  if (!counts[name]) return "0";
  const href = countedRows(run, { ...scope, ...COUNT_FILTERS[name] });
  return el("a", { href, class: "count", "data-count": name }, number(counts[name]));
}

// The filters of the episodes behind the scores in a run's line.
function scoredScope({ set, step }) {
  return step == null ? { set } : { set, step };
}

// Where the scores in a run's line come from, unless that is a whole evaluation.
function scoredSource(line) {
  if (!line.counts) return "";
  const source = line.set === "trees" ? "training" : "validation";
  if (line.has_steps) return `${source}, step ${line.step}`;
  return line.state === "finished" || line.state === "superseded" ? "" : "so far";
}

// A run's name. The folder that is being viewed has the path ".".
function runTitle(run) {
  return run === "." ? viewedFolder.name : run;
}

// A run's name as a link to its scores.
function runAnchor(run) {
  return el("a", { href: linkTo({ page: "run", run }) }, wrappable(runTitle(run)));
}

// A path or a dotted name, which may wrap after each of its parts.
function wrappable(name) {
  return name.split(/(?<=[._/:])/).map((part) => [part, el("wbr")]);
}

// A control with a word before it.
function labelled(label, control) {
  return el("span", { class: "labelled" }, el("span", { class: "faint" }, label), control);
}

// A box whose text goes to the address as `name`, letter by letter.
function filterBox(place, name, label, alsoChanging = {}) {
  return el("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    value: place[name] ?? "",
    oninput: ({ target }) => go({ [name]: target.value, ...alsoChanging }, { replace: true }),
  });
}

// Whether every word of a filter stands somewhere in these texts.
function hasAllWords(filter, texts) {
  const whole = texts.join(" ").toLowerCase();
  return (filter ?? "").toLowerCase().split(/\s+/).every((word) => whole.includes(word));
}

// A table of many columns. In a narrow window, each row becomes a list of its headings and cells.
function wideTable(header, rows) {
  const cell = (value, column) => [
    column > 0 && el("span", { class: "heading-in-cell" }, header[column]),
    el("div", {}, typeof value === "number" ? number(value) : value),
  ];
  return el("div", { class: "wide-table" }, table(header, rows.map((row) => row.map(cell))));
}

// Warnings, of which the empty ones are left out.
function noticeList(sentences) {
  const notice = (text) => el("p", { class: "notice" }, text);
  return el("div", { key: "notices" }, sentences.filter(Boolean).map(notice));
}
