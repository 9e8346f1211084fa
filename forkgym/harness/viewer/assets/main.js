// Gets the data, from the report itself or from the server, and follows a live run.
const report = JSON.parse(document.getElementById("data").textContent);
const tasks = {};
const [head, problem, board] = [el("header"), el("p", { class: "error", role: "alert" }), el("div")];
const settings = el("details");
const [runPage, treePage] = [el("main", {}, board), el("main")];
let taskList, shownRun;

async function ask(what, query = {}) {
  if (report) {
    return { run: report.run, tasks: report.tasks[query.set], tree: report.trees[`${query.set}:${query.offset}`] }[what];
  }
  const reply = await fetch(`api/${what}?${new URLSearchParams(query)}`);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

const rowsOf = (set) => [...(tasks[set]?.rows.values() ?? [])];

// Whether the rows changed. A task that was played again replaces its earlier row.
async function follow(set) {
  const known = (tasks[set] ??= { version: -1, since: 0, rows: new Map() });
  const found = await ask("tasks", { set, version: known.version, since: known.since });
  const isNew = found.version !== known.version, hasEnded = found.whole !== known.whole;
  if (isNew) known.rows.clear();
  for (const values of found.rows) {
    const row = {};
    ROW.forEach((name, index) => { row[name] = values[index]; });
    known.rows.set(row.key, row);
  }
  Object.assign(known, { version: found.version, since: found.start + found.rows.length, whole: found.whole });
  return isNew || hasEnded || found.rows.length > 0;
}

function showRun(run) {
  const state = !run.summary ? "not finished" : run.summary.complete === false ? "incomplete" : "finished";
  document.title = `${run.name} · forkgym`;
  refill(head, el("h1", {}, el("a", { href: "#" }, run.name)), el("span", { class: `state ${state.replace(" ", "-")}` }, state),
    el("span", {}, [run.config.env, run.config.model, run.config.algo].filter(Boolean).join(" · ")));
  refill(board, scoreboard(run, rowsOf("trees")));
  refill(settings, el("summary", {}, "Settings"), table(["key", "value"], Object.entries(run.config)));
  if (taskList) return;
  taskList = taskTable(run.sets, rowsOf, (set, offset) => !report || `${set}:${offset}` in report.trees,
    (set) => tasks[set]?.whole);
  runPage.append(taskList.node, settings);
}

async function update() {
  const run = await ask("run"), text = JSON.stringify(run);
  if (text !== shownRun) showRun(run);
  shownRun = text;
  for (const set of run.sets) {
    if (!(await follow(set))) continue;
    taskList.draw();
    if (run.kind === "eval" && !run.summary) showRun(run);
  }
}

async function route() {
  const hash = location.hash, [set, offset] = hash.slice(1).split(":");
  let view = null;
  try {
    if (offset) view = treeView(await ask("tree", { set, offset }));
  } catch (error) {
    view = el("p", { class: "error" }, report ? "The report does not hold that tree." : error.message);
  }
  if (hash !== location.hash) return;
  refill(treePage, view);
  [runPage.hidden, treePage.hidden] = [Boolean(view), !view];
  if (view) scrollTo(0, 0);
}

async function poll() {
  try {
    await update();
    refill(problem);
  } catch (error) {
    refill(problem, `The run cannot be read: ${error.message}`);
  }
  if (!report) setTimeout(poll, Object.values(tasks).some((known) => known.whole === false) ? 0 : 2000);
}

document.body.append(head, problem, runPage, treePage);
addEventListener("hashchange", route);
route();
poll();
