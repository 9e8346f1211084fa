// One task through the course of training: its reward and its share of solved samples, by step.

const MOST_HISTORY_TREES = 5000;  // as many rows as the server gives at once

function taskHistory() {
  const node = kept(el("div", { class: "task-history" }));
  const charts = { reward: lineChart(), solved: lineChart() };

  async function update({ run, task }) {
    const query = { run, task, by: "tasks", sort: "step", size: MOST_HISTORY_TREES };
    const { rows, is_judged: isJudged } = await askOfEpisodes("episodes", query);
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
