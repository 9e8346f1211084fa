// The page `run`: one run's scores, curves and breakdowns.

const USUAL_CURVES = [
  "success_rate", "mean_reward", "mean_turns", "loss", "grad_norm", "kl", "logprob_gap",
];

pages.run = () => {
  const [top, middle, bottom] = [el("div"), el("div"), el("div")];
  const node = el("main", { class: "run-page" }, top, middle, bottom);
  const drawCharts = chartGrid();
  let curves = null;

  // Each part is shown as soon as it is known, so the cards wait for nothing.
  async function update(place) {
    const { run } = place;
    const scores = await ask("scores", { run });
    patch(top, runOverview(scores));
    if (scores.has_steps) {
      curves ??= runCurves(run);
      await curves.update();
      patch(middle, await curveSection(curves, drawCharts, place));
    }
    const endings = await ask("endings", { run });
    patch(bottom, runBreakdowns(scores, endings), curves && trainingTotals(run, curves, endings));
    if (endings.read < 1 && !scores.has_steps) refreshSoon();
  }
  return { node, update };
};

// What the run is, what a reader must know of it, and its cards.
function runOverview(scores) {
  const { name, state, note, counts, best_step: bestStep } = scores;
  const facts = [scores.kind, scores.algo, pathEnd(scores.env), pathEnd(scores.model)];
  const isWell = state === "finished" || state === "running";
  const inner = scores.inner_runs.map((run) => [" ", runAnchor(run)]);
  return [
    el("p", { class: "run-facts" },
      facts.filter(Boolean).map((fact) => el("span", {}, fact)),
      isWell && note && el("span", {}, note),
      inner.length > 0 && el("span", {}, "inside it:", inner)),
    noticeList([!isWell && note, ...scores.notices]),
    scores.has_steps && counts && el("div", { class: "controls run-heading", key: "heading" },
      el("h2", {}, `${scores.set === "trees" ? "Training" : "Validation"} at step ${scores.step}`),
      bestStep != null && el("span", { class: "faint" }, `best at step ${bestStep}`),
      scores.before &&
        el("a", { href: linkTo({ page: "compare", runs: name }) }, "Which tasks changed?")),
    counts ? scoreCards(scores) : el("p", { class: "faint" }, "No step has ended yet."),
  ];
}

// One figure in large type, with lines of notes below it.
function scoreCard(title, value, ...notes) {
  return el("div", { class: "card panel", key: title, "data-card": title },
    el("h3", {}, title),
    el("b", {}, value),
    notes.filter(Boolean).map((note) => el("small", {}, note)));
}

// The cards of a run's latest results.
function scoreCards(scores) {
  const { name: run, before, benchmark, counts } = scores;
  const scope = scoredScope(scores);
  const count = (name) => countLink(run, scope, counts, name);
  const range = (estimate) => intervalText(estimate) && `95%: ${intervalText(estimate)}`;
  const earlier = before?.step ? `at step ${before.step}` : "before training";
  const outcomeLink = (label, outcome) =>
    el("a", { href: rowsLink(run, { ...scope, role: "sample", outcome }) }, label);
  const failed = outcomeLink("failed", ["failed", "error"]);
  const outcomes = [outcomeLink("solved", "solved"), " · ", failed];
  const estimateCard = ([name, estimate]) => scoreCard(words(name), score(estimate.value),
    range(estimate),
    before?.[name] && `${earlier}: ${score(before[name].value)} ${intervalText(before[name])}`,
    name === "success_rate" && outcomes);
  const isPartial = !scores.has_steps && scoredSource(scores);
  return el("div", { key: "cards" },
    el("div", { class: "cards" },
      benchmark &&
        scoreCard(benchmark.name, score(benchmark.score), range(benchmark), benchmark.metric),
      Object.entries(scores.scores).map(estimateCard),
      scoreCard("episodes", count("episodes"),
        ["on ", count("tasks"), counts.tasks === 1 ? " task" : " tasks"],
        scores.mean_turns != null && `${counted(scores.mean_turns, "turn", 2)} on average`,
        counts.forks > 0 && ["with ", count("forks"), " forks, which no score counts"]),
      scoreCard("errors", count("errors"), counts.errors > 0 && "counted as failures"),
      counts.crashes > 0 && scoreCard("crashes", count("crashes"), "counted as failures"),
      scoreCard("truncated", count("truncated"), counts.truncated > 0 && "scored as they stood"),
      scores.cost > 0 && scoreCard("cost", number(scores.cost), "by your prices")),
    isPartial && el("p", { class: "faint" },
      "These are the scores so far. Short episodes end first, so they are no fair sample."));
}

// A chart for each metric, with its values in training and in validation.
async function curveSection(curves, drawCharts, place) {
  const known = [...new Set(curves.metrics.map((metric) => metric.replace(/^\w+\//, "")))].sort();
  if (!known.length) return null;
  const shown = chosenMetrics(place, known, USUAL_CURVES);
  const files = Object.keys(curves.files);
  await curves.load(shown.flatMap((name) => files.map((file) => `${file}/${name}`)));
  const { axis } = curveView(place);
  const chart = (name) => {
    const series = files.map((file) => ({
      name: file,
      run: place.run,
      file,
      ...curves.points(`${file}/${name}`, axis),
    }));
    return curveChart(words(name), series, place);
  };
  const damaged = files.reduce((sum, file) => sum + curves.files[file].damaged_lines, 0);
  return section("Curves",
    noticeList([damaged > 0 && `The curves lack ${counted(damaged, "damaged line")}.`]),
    curveControls(place, known, shown),
    drawCharts(shown.map(chart)));
}
