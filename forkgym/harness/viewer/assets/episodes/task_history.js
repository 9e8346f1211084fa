// One task through the course of training: its reward and its share of solved samples, by step.

const HISTORY_TREES_AT_ONCE = 5000;  // as many rows as the server gives

function taskHistory() {
  const node = kept(el("div", { class: "task-history" }));
  const charts = { reward: lineChart(), solved: lineChart() };

  async function update({ run, task }) {
    const answer = await treesOfTask(run, task);
    const { rows } = answer;
    const isJudged = rows.some((row) => isJudgedTree(row.tree, answer));
    const steps = totalsByStep(rows.map((row) => row.tree));
    const draw = (chart, title, measure) => {
      const points = steps
        .map((totals) => ({ x: totals.step, y: measure(totals) }))
        .filter(({ y }) => Number.isFinite(y));
      const series = [{ name: rows[0]?.tree.task ?? "", points }];
      const onPoint = ({ x }) => go({ step: x, start: null });
      return chart.draw({ title, xTitle: "step", series, onPoint });
    };
    patch(node, kept(charts.reward.node), isJudged && kept(charts.solved.node));
    draw(charts.reward, "mean reward, without errors", (totals) => totals.reward / totals.scored);
    if (isJudged) draw(charts.solved, "share solved", (totals) => totals.solved / totals.samples);
  }

  return { node, update };
}

// The answer that lists a task's trees, with all of its rows.
async function treesOfTask(run, task) {
  const query = { run, task, by: "tasks", sort: "step", size: HISTORY_TREES_AT_ONCE };
  const answer = await askOfEpisodes("episodes", query);
  for (let start = query.size; start < answer.tasks; start += query.size) {
    answer.rows.push(...(await askOfEpisodes("episodes", { ...query, start })).rows);
  }
  return answer;
}

// A step may play a task more than once.
function totalsByStep(trees) {
  const steps = new Map();
  for (const tree of trees) {
    const totals = steps.get(tree.step) ?? { samples: 0, solved: 0, scored: 0, reward: 0 };
    const scored = tree.samples - tree.errors;
    steps.set(tree.step, {
      step: tree.step,
      samples: totals.samples + tree.samples,
      solved: totals.solved + tree.solved,
      scored: totals.scored + scored,
      reward: totals.reward + scored * (tree.reward ?? 0),
    });
  }
  return [...steps.values()];
}
