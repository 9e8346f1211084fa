// The page `compare`: several runs' scores, curves and settings, and two runs' tasks.

// The first of each list that any run has is shown until the user chooses.
const USUAL_COMPARED = [
  ["validation/success_rate"],
  ["validation/mean_reward"],
  ["train/success_rate", "train/mean_reward", "train/loss"],
];

pages.compare = () => {
  const [top, curvePart, taskPart, settingPart] = [1, 2, 3, 4].map(() => el("div"));
  const node = el("main", { class: "compare-page" },
    top,
    curvePart,
    el("div", { class: "side-by-side" }, taskPart, settingPart));
  const [drawCharts, taskSection] = [chartGrid(), taskComparison()];
  const allCurves = new Map();
  // These are asked again only when a run has ended, or was resumed or replaced.
  const askOnce = answersByVersion();

  async function update(place) {
    const names = [...new Set(place.runs?.split("\n").filter(Boolean))];
    const all = await Promise.all(names.map((run) => ask("run_line", { run })));
    const lines = all.filter((line) => line.state !== "unreadable");
    const warnings = await comparisonWarnings(lines, askOnce);
    const unreadable = all.filter((line) => !lines.includes(line));
    patch(top,
      el("div", { class: "controls" },
        el("h2", {}, `Comparing ${counted(lines.length, "run")}`),
        el("a", { href: linkTo({ page: "runs", runs: place.runs }) }, "Choose runs")),
      noticeList([...unreadable.map(({ name, note }) => `${name}: ${note}`), ...warnings.reasons]),
      lines.length > 0 && comparedScores(lines),
      warnings.notes.map((note) => el("p", { class: "faint" }, note)));

    const trained = lines.filter((line) => line.has_steps);
    for (const { name } of trained) {
      if (!allCurves.has(name)) allCurves.set(name, runCurves(name));
    }
    await Promise.all(trained.map(({ name }) => allCurves.get(name).update()));
    const runs = lines.map((line, look) => ({ ...line, look, curves: allCurves.get(line.name) }));
    patch(curvePart, await comparedCurves(runs.filter((run) => run.curves), drawCharts, place));
    patch(settingPart, await differingSettings(lines, askOnce, place));
    patch(taskPart, await taskSection(runs, place));
  }
  return { node, update };
};

// Text that changes when a run's settings or its state do.
function runVersion(line) {
  return `${line.state} ${line.config_version}`;
}

// Like `ask`, but with a `version` first: it asks again only once that has changed.
function answersByVersion() {
  const known = new Map();
  return async (version, name, query) => {
    const key = JSON.stringify([name, query]);
    if (known.get(key)?.version !== version) {
      known.set(key, { version, answer: await ask(name, query) });
    }
    return known.get(key).answer;
  };
}

// Sentences on the runs whose problem differs from the first run's, and on lesser differences.
async function comparisonWarnings([first, ...others], askOnce) {
  const found = { reasons: new Map(), notes: new Map() };
  const versionOf = (other) => `${runVersion(first)} ${runVersion(other)}`;
  const differencesOf = async (other) => {
    const query = { baseline: first.name, run: other.name };
    try {
      const { grading, tasks, notes } = await askOnce(versionOf(other), "differences", query);
      return { reasons: [...grading, ...tasks], notes };
    } catch (error) {
      return { reasons: [`this was not checked (${error.message})`], notes: [] };
    }
  };
  (await Promise.all(others.map(differencesOf))).forEach((answer, position) => {
    for (const [kind, runsByPhrase] of Object.entries(found)) {
      const phrase = answer[kind].join("; ");
      const names = runsByPhrase.get(phrase) ?? [];
      if (phrase) runsByPhrase.set(phrase, [...names, runTitle(others[position].name)]);
    }
  });
  const between = (names) => `${runTitle(first.name)} and ${names.join(", ")}`;
  return {
    reasons: [...found.reasons].map(([phrase, names]) =>
      `The scores of ${between(names)} may not measure the same thing: ${phrase}.`),
    notes: [...found.notes].map(([phrase, names]) => `Between ${between(names)}, ${phrase}.`),
  };
}

// A table of the runs' latest scores, which is also the legend of their curves.
function comparedScores(lines) {
  const names = scoreNamesOf(lines);
  const cells = (line, look) => [
    [line.has_steps && seriesSwatch(look), runAnchor(line.name)],
    ...names.map((name) => scoreWithInterval(line.scores[name])),
    scoredSource(line) || "evaluation",
    countLink(line.name, scoredScope(line), line.counts, "tasks"),
    countLink(line.name, scoredScope(line), line.counts, "errors"),
    [statePill(line), " ", el("small", {}, progressText(line))],
  ];
  const header = ["run", ...names.map(words), "from", "tasks", "errors", "state"];
  return el("div", { class: "compared-scores" }, wideTable(header, lines.map(cells)));
}

// A chart for each metric with a line for each run, or with `together` one chart of all.
async function comparedCurves(runs, drawCharts, place) {
  const known = [...new Set(runs.flatMap((run) => run.curves.metrics))].sort();
  if (!known.length) return null;
  const usual = USUAL_COMPARED.map((names) => names.find((name) => known.includes(name)));
  const shown = chosenMetrics(place, known, usual);
  await Promise.all(runs.map((run) => run.curves.load(shown)));
  const byMetric = shown.map((metric) => comparedSeries(runs, metric, curveView(place).axis));
  let charts = shown.map((metric, position) => curveChart(metric, byMetric[position], place));
  if (place.together && shown.length) {
    const renamed = (each, look) => ({ ...each, look, name: `${each.name}: ${each.metric}` });
    charts = [curveChart(shown.join(", "), byMetric.flat().map(renamed), place)];
  }
  const layouts = { "": "a chart for each metric", yes: "all in one chart" };
  const edited = runs.filter((run) => run.curves.edited_after).map(({ name, curves }) =>
    `${runTitle(name)} lacks its first ${counted(curves.edited_after, "step")}, which an ` +
    "earlier version of its environment graded.");
  const hasTraining = runs.length > 1 && shown.some((metric) => metric.startsWith("train/"));
  return section("Curves",
    curveControls(place, known, shown,
      choice(layouts, place.together ?? "", (together) => go({ together }))),
    drawCharts(charts),
    el("p", { class: "faint" },
      hasTraining && "Growth rules sample differently, so only validation compares them fairly. ",
      edited.join(" ")));
}

// Each run's series of a metric, by the rules of `forkgym compare`.
function comparedSeries(runs, metric, axis) {
  const { file } = metricParts(metric);
  const lowest = Math.min(...runs.map((run) => run.curves.files[file].lowest_reward));
  return runs.map(({ name, look, curves }) => {
    const { points, notFinite } = curves.points(metric, axis, lowest);
    const isCurrent = (point) => file !== "train" || point.step > curves.edited_after;
    const series = { name: runTitle(name), run: name, file, metric, look, notFinite };
    return { ...series, points: points.filter(isCurrent) };
  });
}

// The settings that differ. What forkgym recorded, such as hashes, is shown on request.
async function differingSettings(lines, askOnce, place) {
  if (lines.length < 2) return null;
  const asked = lines.map((line) => askOnce(runVersion(line), "settings", { run: line.name }));
  const settings = (await Promise.all(asked)).map((pairs) => new Map(pairs));
  const differing = [...new Set(settings.flatMap((each) => [...each.keys()]))]
    .filter((key) => new Set(settings.map((each) => each.get(key))).size > 1)
    .sort();
  const own = differing.filter((key) => !key.startsWith("record."));
  const row = (key) => [settingName(key), ...settings.map((each) => settingText(each.get(key)))];
  const shown = place.record ? differing : own;
  const toggle = el("button", {
    "aria-pressed": String(Boolean(place.record)),
    onclick: () => go({ record: place.record ? null : 1 }),
  }, `With ${differing.length - own.length} recorded hashes and versions`);
  return section("Settings that differ",
    differing.length > own.length && el("div", { class: "controls", key: "record" }, toggle),
    shown.length
      ? wideTable(["setting", ...lines.map((line) => runTitle(line.name))], shown.map(row))
      : el("p", {}, "They have the same settings."));
}
