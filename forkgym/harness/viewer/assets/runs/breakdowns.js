// The tables of the page `run`.

const ENDING_TITLES = { error: "Errors", crash: "Crashes", truncated: "Truncated" };

// The tables for a run's latest results.
function runBreakdowns(scores, endings) {
  const { name: run, attempts, searches, requirements, benchmark } = scores;
  const scope = scoredScope(scores);
  const means = (title, heading, rows) => section(title, table([heading, "mean"], rows));
  const attemptRow = (row, position) => [position + 1, ...Object.values(row).map(score)];
  const verdict = ({ rule, value, met }) =>
    [rule, value, el("span", { class: met ? "good" : "bad" }, met ? "met" : "missed")];
  const isReading = endings.read < 1;
  return el("div", { key: "latest" },
    el("div", { class: "breakdowns" },
      scores.breakdowns.map((breakdown) => groupTable(run, scope, breakdown)),
      endingTables(run, scope, endings.latest),
      attempts.length > 0 && section("By attempt",
        wideTable(["attempt", ...Object.keys(attempts[0]).map(words)], attempts.map(attemptRow))),
      searches.length > 0 && searchTable(searches),
      scores.reward_parts.length > 1 && means("Reward parts", "part", scores.reward_parts),
      scores.details.length > 0 && means("Details", "detail", scores.details),
      requirements.length > 0 &&
        section("Requirements", table(["rule", "value", ""], requirements.map(verdict))),
      benchmark?.differences.length > 0 && section(`Unlike the protocol of ${benchmark.protocol}`,
        el("ul", {}, benchmark.differences.map((difference) => el("li", {}, difference))))),
    isReading && el("p", { class: "faint" },
      `Counting causes: ${Math.floor(100 * endings.read)}% of the episodes have been read.`),
    noticeList(endings.problems));
}

// The main scores that any of these rows has. A run without a notion of success has no such column.
function scoreNamesOf(rows) {
  return ["success_rate", "mean_reward"].filter((name) => rows.some((row) => row.scores[name]));
}

// The scores of each member of a mix, or of each value of a tag.
function groupTable(run, scope, { title, rows }) {
  const scoreNames = scoreNamesOf(rows);
  const isUsed = (name) => rows.some((row) => row.counts[name]);
  const countNames = ["tasks", "episodes", "errors", "crashes", "truncated"].filter(isUsed);
  const cells = (row) => [
    row.name,
    ...scoreNames.map((name) => scoreWithInterval(row.scores[name])),
    ...countNames.map((name) => countLink(run, { ...scope, ...row.filter }, row.counts, name)),
  ];
  const header = [title, ...scoreNames.map(words), ...countNames];
  return section(`By ${title}`, wideTable(header, rows.map(cells)));
}

// The scores of an evaluation's search, by its number of draws.
function searchTable(searches) {
  const names = scoreNamesOf(searches);
  const cells = (row) =>
    [row.draws, ...names.map((name) => scoreWithInterval(row.scores[name])), row.mean_tokens];
  const header = ["draws", ...names.map(words), "tokens"];
  return section(`Search by ${searches[0].choose}`, wideTable(header, searches.map(cells)));
}

// A table of causes for each kind of ending that has occurred.
function endingTables(run, scope, causes) {
  const endingTable = ([kind, title]) => {
    const { commonest, more } = causes[kind];
    if (!commonest.length) return null;
    const href = (cause) => countedRows(run, { ...scope, [kind]: cause });
    const row = ([cause, count]) => [
      kind === "truncated" ? words(cause) : cause,
      el("a", { href: href(cause), class: "count" }, number(count)),
    ];
    return section(title,
      table(["cause", "episodes"], commonest.map(row)),
      more > 0 && el("a", { href: href("*") }, `All, with ${counted(more, "rarer cause")}`));
  };
  return Object.entries(ENDING_TITLES).map(endingTable);
}

// The counts of all training steps.
function trainingTotals(run, curves, endings) {
  const { totals, last_step: last } = curves.files.train;
  if (!last || !endings.training) return null;
  const scope = { set: "trees", step: `1-${last}` };
  const names = Object.keys(COUNT_FILTERS).filter((name) => name === "errors" || totals[name]);
  const card = (name) => scoreCard(name, countLink(run, scope, totals, name));
  return section(`All training, to step ${number(last)}`,
    el("div", { class: "cards totals" },
      names.map(card),
      scoreCard("sampled tokens", number(totals.tokens))),
    el("div", { class: "breakdowns" }, endingTables(run, scope, endings.training)));
}
