// The table of tasks or of episodes.

const OUTCOME_LOOKS = { solved: ["good", "✓"], failed: ["bad", "✗"], error: ["warn", "!"] };

function rowTable(place, answer) {
  if (!answer.rows.length) {
    const isFiltered = EPISODE_FILTERS.some((name) => place[name]);
    const why = isFiltered ? "No episode matches." : "The run has stored no episode yet.";
    return !isPartial(answer) && !answer.episodes && el("p", { class: "faint" }, why);
  }
  const byEpisode = place.by === "episodes";
  const columns = [
    ...leadingColumns(place, answer),
    ...(byEpisode ? episodeColumns(answer) : taskColumns(place, answer)),
    ...(place.q || byEpisode ? [textColumn(place)] : []),
  ];
  const row = (each) => {
    const key = byEpisode ? `${each.tree.key} ${each.episode.last_turn}` : each.tree.key;
    const cell = ({ name, title = name, show, shade }) => {
      const speaksForItself = ["task", "outcome", "text"].includes(name);
      const looks = { "data-title": !speaksForItself && title, "--tint": shade?.(each) };
      return el("td", { class: name, ...looks }, show(each));
    };
    return el("tr", { key }, columns.map(cell));
  };
  return el("div", { class: "scroll" },
    el("table", { class: "rows" },
      el("thead", {}, el("tr", {}, columns.map((column) => columnHeading(place, column)))),
      el("tbody", {}, answer.rows.map(row))));
}

function columnHeading(place, { name, title = name, isSortable = true }) {
  if (!isSortable) return el("th", { class: name }, title);
  const sort = place.sort ?? "-step";
  const direction = { [name]: "ascending", [`-${name}`]: "descending" }[sort];
  const onclick = () => go({ sort: sort === name ? `-${name}` : name, start: null });
  return el("th", { class: name, "aria-sort": direction }, el("button", { onclick }, title));
}

// The task, which opens the row's episode, and the step.
function leadingColumns(place, answer) {
  const task = (row) => [
    row.is_left_out
      ? [el("bdi", {}, row.tree.task), " ", el("small", {}, "(left out)")]
      : el("a", { href: episodeLink(place, row), dir: "auto" }, row.tree.task),
    row.tree.tags && el("small", { class: "tags", title: row.tree.tags }, row.tree.tags),
  ];
  const step = ({ tree }) => [
    number(tree.step),
    tree.set_name === "validation" && el("small", {}, " validation"),
  ];
  const columns = [{ name: "task", show: task }];
  return answer.has_steps ? [...columns, { name: "step", show: step }] : columns;
}

function episodeColumns(answer) {
  const outcome = ({ tree, episode }) => {
    const word = outcomeWord(episode.outcome, isJudgedTree(tree, answer));
    const [look, sign] = OUTCOME_LOOKS[word] ?? ["faint", "■"];
    const notes = [episode.role !== "sample" && LABEL_WORDS.role[episode.role], episode.ending];
    const note = notes.filter(Boolean).join(", ");
    return [
      el("span", { class: look }, `${sign} ${word}`),
      note && el("small", { class: "tags", title: note }, note),
    ];
  };
  const figure = (name) => ({ name, show: ({ episode }) => number(episode[name]) });
  return [{ name: "outcome", show: outcome }, ...["reward", "turns", "tokens"].map(figure)];
}

// A task's scores are of all its samples, whatever the filter. Each count leads to its episodes.
function taskColumns(place, answer) {
  const leading = (tree, filters, count) => {
    const href = rowsLink(place.run, { of: tree.key, ...filters });
    return count ? el("a", { href }, number(count)) : "0";
  };
  const counting = (name, filters) => ({
    name,
    show: ({ tree }) => leading(tree, filters, tree[name]),
  });
  const solvedOfAll = (tree) => [
    leading(tree, { role: "sample", outcome: "solved" }, tree.solved),
    " of ",
    leading(tree, { role: "sample" }, tree.samples),
  ];
  const solved = {
    name: "solved",
    show: ({ tree }) => (isJudgedTree(tree, answer) ? solvedOfAll(tree) : "–"),
    shade: ({ tree }) => tint(isJudgedTree(tree, answer) ? tree.solved / tree.samples - 0.5 : null),
  };
  const matching = {
    name: "matching",
    isSortable: false,
    show: (row) => {
      const href = link({ by: "episodes", of: row.tree.key, sort: null, start: null });
      return el("a", { href }, number(row.matching));
    },
  };
  const figure = (name, digits) => ({ name, show: ({ tree }) => number(tree[name], digits) });
  const occurs = (kind, value) =>
    (answer.counts[kind] ?? []).some(([each]) => value === undefined || each === value);
  const isFiltered = EPISODE_FILTERS.some((name) => place[name]);
  const title = isFiltered ? "matching" : "episodes";
  return [
    (isFiltered || !answer.is_judged) && { ...matching, title },
    answer.is_judged && solved,
    figure("reward"),
    occurs("outcome", "error") && counting("errors", { role: "sample", outcome: "error" }),
    occurs("truncated") && counting("truncated", { role: "sample", truncated: "*" }),
    occurs("role", "fork") && counting("forks", { role: "fork" }),
    figure("turns", 1),
    figure("tokens"),
  ].filter(Boolean);
}

// The words around the first match, or without a search the episode's last reply.
function textColumn(place) {
  const show = ({ match, episode }) => el("div", { dir: "auto" },
    match ? [match.before, el("mark", {}, match.text), match.after] : episode.reply);
  return { name: "text", title: place.q ? "first match" : "last reply", isSortable: false, show };
}
