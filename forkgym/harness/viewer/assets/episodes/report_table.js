// A report's answers to `episodes` and `neighbours`. It has no SQLite, so this does what
// index/selection.py and index/table.py do, on the whole table. A test compares the two.

const reportTables = new Map();

function reportTable(run) {
  if (!reportTables.has(run)) reportTables.set(run, loadReportTable(run));
  return reportTables.get(run);
}

async function loadReportTable(run) {
  const { trees, episodes, profiles, ...about } = await ask("whole_table", { run });
  const treeById = new Map(objectsOf(trees).map((tree) => [tree.id, tree]));
  const isHeldTree = (tree) => reportHolds("tree_text", { run, tree: tree.key });
  const held = new Set([...treeById.values()].filter(isHeldTree));
  const rows = objectsOf(episodes).map((episode) => {
    const tree = treeById.get(episode.tree);
    const labels = [...profiles[episode.profile], ["held", held.has(tree) ? "held" : "left out"]];
    return { tree, episode, labels, is_left_out: !held.has(tree) };
  });
  const common = { ...about, searched: 1, report: { held: held.size, all: treeById.size } };

  async function select(query) {
    const matches = query.q?.trim() ? await searchReport(run, held, query.q) : null;
    const inScope = rows
      .filter(treeFilter(query))
      .filter((row) => !matches || matches.has(row.episode.id))
      .map((row) => ({ ...row, match: matches?.get(row.episode.id) ?? null }));
    return { inScope, chosen: inScope.filter(labelFilter(query)).sort(rowOrder(query)) };
  }

  return {
    episodes: async (query) => ({ ...common, ...pageOfRows(query, await select(query)) }),
    neighbours: async (query) => {
      const { chosen } = await select(query);
      const problem = [...held].find((tree) => tree.key === query.tree)?.problem;
      return { ...common, problem, ...rowsAround(query, chosen) };
    },
  };
}

function objectsOf({ fields, rows }) {
  return rows.map((row) => Object.fromEntries(fields.map((field, index) => [field, row[index]])));
}

function treeFilter({ step, task, of }) {
  const range = step?.trim() && /^(\d+)\s*(?:[-–]\s*(\d+))?$/.exec(step.trim());
  if (range === null) throw new Error("Give a step such as 7, or a range such as 3-9.");
  const [first, last] = range ? extent([Number(range[1]), Number(range[2] ?? range[1])]) : [];
  return ({ tree }) => {
    if (range && !(tree.step != null && first <= tree.step && tree.step <= last)) return false;
    return (!task || tree.problem === task) && (!of || tree.key === of);
  };
}

// A test of a row against the filters of all kinds of label but `apartFrom`.
function labelFilter(query, apartFrom = null) {
  const filters = Object.keys(LABEL_KINDS)
    .filter((kind) => query[kind] && kind !== apartFrom)
    .map((kind) => [kind, chosenValues(query, kind)]);
  const passes = (row, [wanted, values]) => row.labels.some(
    ([kind, value]) => kind === wanted && (values.includes("*") || values.includes(value)));
  return (row) => filters.every((filter) => passes(row, filter));
}

function rowOrder({ by = "tasks", sort = "-step" }) {
  const column = sort.replace(/^-/, "");
  const sign = sort.startsWith("-") ? -1 : 1;
  const valueOf = ({ tree, episode }) => {
    if (column === "task") return tree.task_order;
    if (column === "solved") return tree.samples ? tree.solved / tree.samples : null;
    return by === "tasks" || column === "step" ? tree[column] : episode[column];
  };
  const compare = (a, b) => (a > b) - (a < b);
  return (a, b) => {
    const [first, second] = [valueOf(a), valueOf(b)];
    return compare(first == null, second == null) ||
      sign * compare(first, second) ||
      compare(b.tree.step, a.tree.step) ||
      compare(b.tree.set_name, a.tree.set_name) ||
      compare(a.tree.place, b.tree.place) ||
      compare(a.episode.id, b.episode.id);
  };
}

function pageOfRows(query, { inScope, chosen }) {
  const byTree = new Map();
  for (const row of chosen) {
    if (!byTree.has(row.tree)) byTree.set(row.tree, { ...row, matching: 0 });
    byTree.get(row.tree).matching += 1;
  }
  const listed = query.by === "episodes" ? chosen : [...byTree.values()];
  const start = Number(query.start ?? 0);
  const counts = Object.keys(LABEL_KINDS).map((kind) => [
    kind,
    labelCounts(inScope.filter(labelFilter(query, kind)), kind),
  ]);
  return {
    rows: listed.slice(start, start + query.size),
    episodes: chosen.length,
    tasks: byTree.size,
    counts: Object.fromEntries(counts),
  };
}

function labelCounts(rows, wanted) {
  const counts = new Map();
  for (const { labels } of rows) {
    for (const [kind, value] of labels) {
      if (kind === wanted) counts.set(value, (counts.get(value) ?? 0) + 1);
    }
  }
  const commonestFirst = (a, b) => b[1] - a[1] || (a[0] < b[0] ? -1 : 1);
  return [...counts].sort(commonestFirst).slice(0, VALUES_COUNTED);
}

// The keys go only through the episodes that the report holds.
function rowsAround(query, chosen) {
  const rows = chosen.filter((row) => !row.is_left_out);
  const isInTree = (row) => row.tree.key === query.tree;
  const index = rows.findIndex((row) => isInTree(row) && row.episode.last_turn === query.episode);
  const first = Math.max(0, rows.findIndex(isInTree));
  const [before, after] = index >= 0 ? [index - 1, index + 1] : [first - 1, first];
  return { position: index + 1, episodes: rows.length, previous: rows[before], next: rows[after] };
}
