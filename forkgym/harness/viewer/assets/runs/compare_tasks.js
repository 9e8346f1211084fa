// The part of the page `compare` that sets two sides against each other, task by task. A side is
// an evaluation, or a training run's validation at a step.

const TASK_PAIRS_A_PAGE = 50;
// A live side's tasks are fetched again at most so fast.
const LIVE_TASKS_A_SECOND = 200;

// Returns a function from the runs and the address to the section. It keeps what it has fetched.
function taskComparison() {
  let held = null;

  return async function taskSection(runs, place) {
    const candidates = runs
      .map((run) => ({ ...run, steps: run.curves?.validatedSteps() }))
      .filter((run) => !run.has_steps || run.steps.length);
    const sides = chosenSides(candidates, place);
    if (!sides) return null;
    const identity = JSON.stringify(sides.map(({ name, step }) => [name, step]));
    const version = JSON.stringify(sides.map(sideVersion));
    const isOutdated = held && (held.version !== version || held.read < 1);
    if (held?.identity !== identity || (isOutdated && Date.now() > held.until)) {
      held = { identity, version, ...(await comparedSides(sides)) };
    }
    const chooser = (side, position) => sideChooser("ab"[position], side, candidates);
    return section("Task by task",
      el("div", { class: "controls", key: "sides" }, sides.map(chooser)),
      noticeList(held.notices),
      held.figures && pairedFigures(held.figures),
      taskPairs(held, sides, place));
  };
}

// The two sides that an address names. By default they are the first two runs' latest scores, or
// one run's first and latest validation.
function chosenSides(runs, place) {
  if (runs.length < 2 && !(runs[0]?.steps?.length > 1)) return null;
  const named = (letter, usual) => runs.find((run) => run.name === place[letter]) ?? usual;
  const [a, b] = [named("a", runs[0]), named("b", runs[1] ?? runs[0])];
  const stepOf = (run, letter, usual) =>
    run.steps && (run.steps.find((step) => String(step) === place[`${letter}_step`]) ?? usual);
  return [
    { ...a, step: stepOf(a, "a", a === b ? a.steps?.[0] : a.step) },
    { ...b, step: stepOf(b, "b", b.step) },
  ];
}

// What changes when a side's tasks may have.
function sideVersion(side) {
  const tasks = side.curves ? side.curves.files.validation.version : [side.changed, side.counts];
  return [runVersion(side), tasks];
}

// The lists from which a side's run and step are chosen.
function sideChooser(letter, side, runs) {
  const label = letter.toUpperCase();
  const option = (value, text, chosen) =>
    el("option", { key: value, value, selected: value === chosen }, text);
  const chooseRun = ({ target }) => go({ [letter]: target.value, [`${letter}_step`]: null });
  const chooseStep = ({ target }) => go({ [`${letter}_step`]: target.value });
  return labelled(label, [
    el("select", { "aria-label": `Run ${label}`, onchange: chooseRun },
      runs.map(({ name }) => option(name, runTitle(name), side.name))),
    side.steps && el("select", { "aria-label": `Step ${label}`, onchange: chooseStep },
      side.steps.map((step) => option(step, `validation at step ${step}`, side.step))),
  ]);
}

// Fetch two sides, and return their tasks in `groups`, with the paired `figures` and any `notices`.
async function comparedSides(sides) {
  const [a, b] = sides;
  const names = { baseline: a.name, run: b.name };
  const orMissing = (error) => ({ missing: error.message });
  const [first, second, paired, differences] = await Promise.all([
    ...sides.map(({ name, step }) => ask("task_scores", { run: name, step })),
    ask("paired_figures", { ...names, baseline_step: a.step, run_step: b.step }).catch(orMissing),
    a.name === b.name ? {} : ask("differences", names).catch(orMissing),
  ]);
  const read = Math.min(first.read, second.read, paired.read ?? 1);
  const isJudged = first.is_judged && second.is_judged;
  const groups = groupedTasks(first, second, paired.same_replies ? "played" : "problem", isJudged);
  const grading = differences.grading?.join("; ");
  const isUnfinished = (side) =>
    !side.has_steps && ["running", "stopped", "copied"].includes(side.state);
  const notices = [
    grading && `A and B may not be graded alike: ${grading}.`,
    read === 1 && paired.reason && `A and B are on different data: ${paired.reason}.`,
    paired.missing && `The intervals are missing. ${paired.missing}`,
    read < 1 && `${Math.floor(100 * read)}% has been read, so tasks or links may be missing.`,
    ...sides.filter(isUnfinished).map(({ name }) =>
      `${runTitle(name)} has not ended, so only the tasks that it has played are compared.`),
  ];
  const seconds = (first.tasks.length + second.tasks.length) / LIVE_TASKS_A_SECOND;
  const until = Date.now() + 1000 * (read < 1 ? Math.min(5, seconds) : seconds);
  return { groups, isJudged, figures: paired.figures, notices, read, until };
}

// Match two sides' tasks by the hash in `field`, and sort the pairs by which side did better.
function groupedTasks(first, second, field, isJudged) {
  const lowest = Math.min(first.lowest_reward, second.lowest_reward);
  const valueOf = (task) =>
    (isJudged ? task.solved : task.rewards + task.lost * lowest) / task.episodes;
  const [inFirst, inSecond] = [first, second].map((side) => tasksByContent(side.tasks, field));
  // A run that max_cost stopped has lost the tasks that it did not reach.
  const unplayed = ({ is_complete: isComplete, samples }) =>
    !isComplete && { episodes: samples, solved: 0, lost: samples, rewards: 0, isUnplayed: true };
  const groups = { lost: [], gained: [], same: [], onlyA: [], onlyB: [] };
  for (const key of new Set([...inFirst.keys(), ...inSecond.keys()])) {
    const found = [inFirst.get(key) ?? unplayed(first), inSecond.get(key) ?? unplayed(second)];
    const [a, b] = found.map((task) => (task ? { ...task, value: valueOf(task) } : null));
    const change = a && b ? b.value - a.value : 0;
    groups[taskGroupOf(a, b, change)].push({ key, a, b, change });
  }
  for (const pairs of Object.values(groups)) {
    pairs.sort((one, other) => Math.abs(other.change) - Math.abs(one.change));
  }
  return groups;
}

// The group of a task, given its result on each side and the change from A to B.
function taskGroupOf(a, b, change) {
  if (!a) return "onlyB";
  if (!b) return "onlyA";
  if (Math.abs(change) < 1e-12) return "same";  // sums in another order differ by less
  return change > 0 ? "gained" : "lost";
}

// Tasks by their hash, and by which copy of that task each one is.
function tasksByContent(tasks, field) {
  const copies = new Map();
  return new Map(tasks.map((task) => {
    copies.set(task[field], (copies.get(task[field]) ?? 0) + 1);
    return [`${task[field]} ${copies.get(task[field])}`, task];
  }));
}

// The table that `forkgym compare` prints.
function pairedFigures(figures) {
  const signed = (value) => (value >= 0 ? "+" : "") + score(value);
  const cells = (found) => [
    score(found.baseline),
    score(found.run),
    el("span", { class: "estimate" },
      el("b", {}, signed(found.difference)), " ", el("small", {}, intervalText(found, signed))),
  ];
  const hasErrors = figures.errors.baseline + figures.errors.run > 0;
  const tones = { higher: "good", lower: "bad" };
  const rows = Object.entries(figures.verdicts).flatMap(([name, verdict]) => [
    [
      words(name),
      ...cells(figures[`${name}_with_errors`]),
      el("span", { class: tones[verdict] }, tones[verdict] ? `B is ${verdict}` : verdict),
    ],
    hasErrors && [el("span", { class: "faint" }, "without errors"), ...cells(figures[name]), ""],
  ]);
  const header = [`on ${counted(figures.tasks, "common task")}`, "A", "B", "B − A [95%]", ""];
  return el("div", { class: "paired-figures", key: "figures" },
    wideTable(header, rows.filter(Boolean)),
    hasErrors && el("p", { class: "faint" },
      "Episodes in error, crashed or not played count as failures: ",
      `${number(figures.errors.baseline)} in A and ${number(figures.errors.run)} in B.`));
}

// A page of one group of tasks, each with links to its two trees.
function taskPairs({ groups, isJudged }, sides, place) {
  const better = isJudged ? "solves more" : "earns more";
  const titles = { lost: `A ${better}`, gained: `B ${better}`, same: "the same" };
  Object.assign(titles, { onlyA: "only in A", onlyB: "only in B" });
  const options = Object.entries(titles).map(([name, title]) =>
    [name, `${title}: ${number(groups[name].length)}`]);
  const usual = Object.keys(groups).find((name) => groups[name].length) ?? "lost";
  const group = Object.hasOwn(groups, place.tasks) ? place.tasks : usual;
  const pairs = groups[group];
  const asked = Number(place.from);
  const start = asked > 0 && asked < pairs.length ? asked : 0;
  const shown = pairs.slice(start, start + TASK_PAIRS_A_PAGE);
  const turn = (label, from, disabled) =>
    el("button", { disabled, onclick: () => go({ from }, { replace: true }) }, label);
  const cells = ({ a, b }) => [
    [...new Set([a?.id, b?.id])].filter((id) => id != null).join(" / "),
    taskResult(a, sides[0], isJudged),
    taskResult(b, sides[1], isJudged),
  ];
  const byErrors = pairs.filter(({ a, b, change }) => change && (change > 0 ? a : b).lost).length;
  const heading = ({ name, step }, position) =>
    `${"AB"[position]}: ${runTitle(name)}${step == null ? "" : `, step ${step}`}`;
  return el("div", { class: "task-pairs", key: "pairs" },
    el("div", { class: "controls" },
      choice(Object.fromEntries(options), group, (tasks) => go({ tasks, from: null })),
      pairs.length > TASK_PAIRS_A_PAGE && el("span", { class: "labelled" },
        `${number(start + 1)} to ${number(start + shown.length)}`,
        turn("Previous", start - TASK_PAIRS_A_PAGE, !start),
        turn("Next", start + TASK_PAIRS_A_PAGE, start + TASK_PAIRS_A_PAGE >= pairs.length))),
    el("p", { class: "warn" }, byErrors > 0 &&
      `In ${number(byErrors)} of these, the lower side has errors, crashes or unplayed episodes.`),
    shown.length > 0 && table(["task", ...sides.map(heading)], shown.map(cells)));
}

// How one side did on a task, as a link to its tree.
function taskResult(task, side, isJudged) {
  if (!task) return el("span", { class: "faint" }, "not among its tasks");
  if (task.isUnplayed) return el("span", { class: "warn" }, "not played");
  const failed = task.episodes - task.lost - task.solved;
  const parts = isJudged
    ? [task.solved > 0 && `${task.solved} solved`, failed > 0 && `${failed} failed`]
    : [`reward ${score(task.value)}`];
  const errors = task.lost - task.crashes;
  parts.push(task.crashes > 0 && `${task.crashes} crashed`, errors > 0 && counted(errors, "error"));
  const shown = parts.filter(Boolean).join(", ");
  if (!task.tree) return shown;
  const isLeftOut = isReport && !reportHolds("tree_text", { run: side.name, tree: task.tree });
  if (isLeftOut) return [shown, " ", el("small", {}, "(left out)")];
  const href = linkTo({ page: "tree", run: side.name, tree: task.tree });
  return el("a", { href, class: task.lost > 0 && "warn" }, shown);
}
