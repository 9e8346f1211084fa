// Training curves: getting their numbers a little at a time, and their controls.

const CURVE_AXES = { steps: "step", tokens: "sampled tokens", seconds: "seconds of training" };
const SMOOTHING_WINDOWS = { 1: "off", 5: "5", 21: "21", 101: "101" };

// The curves of one training run. After `await update()` it has `metrics`, `files` and
// `edited_after`, and after `await load(metrics)` it gives those metrics' `points`.
function runCurves(run) {
  const held = { train: { columns: new Map() }, validation: { columns: new Map() } };
  const curves = { update, load, points, validatedSteps };

  async function update() {
    Object.assign(curves, await ask("curves", { run }));
  }

  async function load(metrics) {
    const names = { train: ["step", "spent.tokens", "spent.seconds"], validation: ["step"] };
    for (const metric of metrics.filter((each) => curves.metrics.includes(each))) {
      const { file, columns } = metricParts(metric);
      names[file].push(...Object.values(columns));
    }
    await Promise.all(Object.keys(names).map((file) => loadFile(file, [...new Set(names[file])])));
  }

  // Ask only for the rows that are new, unless a column is new too.
  async function loadFile(file, names) {
    const known = held[file];
    const { version, rows } = curves.files[file];
    if (isReport && known.version) return;  // a report gives all columns at once
    const isWhole = names.every((name) => known.columns.has(name));
    if (isWhole && known.version === version && known.rows >= rows) return;
    const query = { run, file };
    if (!isReport) query.names = JSON.stringify(names);
    if (isWhole) Object.assign(query, { version: known.version, since: known.rows });
    const answer = await ask("columns", query);
    const earlier = (name) => (answer.since ? known.columns.get(name) : []);
    const joined = ([name, values]) => [name, earlier(name).concat(values)];
    const columns = new Map(Object.entries(answer.columns).map(joined));
    held[file] = { version: answer.version, rows: answer.rows, columns };
  }

  // A metric's points against an axis, and how many of its values were not finite.
  //
  // With `lowest`, an error or a crash earns that reward, as is fair beside other runs.
  function points(metric, axis, lowest = null) {
    const found = { points: [], notFinite: 0 };
    if (!curves.metrics.includes(metric)) return found;
    const { file, columns } = metricParts(metric);
    const column = (name) => held[file].columns.get(name) ?? [];
    const [values, lows, highs] = [columns.value, columns.low, columns.high].map(column);
    const [lostShares, ownLowest] = [columns.lostShare, columns.lowest].map(column);
    const places = placesOfSteps(axis);
    column("step").forEach((step, row) => {
      const [x, y] = [places(step), values[row]];
      found.notFinite += typeof y === "string";
      if (typeof y !== "number" || x == null) return;
      const point = { x, y, low: lows[row], high: highs[row], step };
      if (lowest != null && lostShares[row] && lowest !== ownLowest[row]) {
        point.y += lostShares[row] * (lowest - ownLowest[row]);
        point.low = point.high = null;  // the interval would need the tasks' own rewards
      }
      if (axis !== "steps") point.label = `step ${step}, ${number(x, 0)} ${axis}`;
      found.points.push(point);
    });
    return found;
  }

  function validatedSteps() {
    return held.validation.columns.get("step") ?? [];
  }

  // A function from a step to the tokens or seconds that had been spent by its end.
  function placesOfSteps(axis) {
    if (axis === "steps") return (step) => step;
    const { columns } = held.train;
    const spent = columns.get(`spent.${axis}`) ?? [];
    const places = new Map((columns.get("step") ?? []).map((step, row) => [step, spent[row]]));
    return (step) => (step ? places.get(step) : 0);
  }

  return curves;
}

// The file of a metric such as `validation/mean_reward`, and the columns that drawing it takes.
function metricParts(metric) {
  const [, file, name] = metric.match(/^(\w+)\/(.*)$/s);
  const [, member, own] = name.match(/^(by_env\..*\.|)(.*)$/s);
  const columns = { value: name };
  if (file === "validation") {
    columns.low = `${member}estimates.${own}.low`;
    columns.high = `${member}estimates.${own}.high`;
  }
  if (own === "mean_reward") {
    Object.assign(columns, { lostShare: `${member}lost_share`, lowest: "lowest_reward" });
  }
  return { file, columns };
}

// Give each point the mean of the `width` points around it. A shorter series stays as it is.
function smoothedPoints(points, width) {
  if (width < 2 || points.length <= width) return points;
  const sums = [0];
  for (const point of points) sums.push(sums.at(-1) + point.y);
  const reach = Math.floor(width / 2);
  return points.map((point, position) => {
    const from = Math.max(0, position - reach);
    const to = Math.min(points.length, position + reach + 1);
    // Rounded, or the axis of a constant metric would zoom in on the sums' rounding errors.
    const mean = ((sums[to] - sums[from]) / (to - from)).toPrecision(9);
    return { ...point, smoothed: Number(mean) };
  });
}

// The axis and the width of smoothing that an address asks for.
function curveView(place) {
  const axis = Object.hasOwn(CURVE_AXES, place.x) ? place.x : "steps";
  return { axis, width: Object.hasOwn(SMOOTHING_WINDOWS, place.smooth) ? Number(place.smooth) : 1 };
}

// Choosers of the axis, the smoothing, and which of the `known` metrics are `shown`.
function curveControls(place, known, shown, ...further) {
  const { axis, width } = curveView(place);
  const axes = { steps: "steps", tokens: "tokens", seconds: "time" };
  const show = (metrics) => go({ metrics: metrics.join("\n") || "none" });
  const add = ({ currentTarget: input }) => {
    if (!known.includes(input.value)) return;
    const metric = input.value;
    input.value = "";
    show([...new Set([...shown, metric])]);
  };
  const chip = (metric) => el("button", {
    key: metric,
    class: "chip",
    "aria-label": `Remove ${metric}`,
    onclick: () => show(shown.filter((other) => other !== metric)),
  }, metric, " ×");
  const others = known.filter((metric) => !shown.includes(metric));
  return [
    el("div", { class: "controls", key: "view" },
      labelled("Against", choice(axes, axis, (x) => go({ x }))),
      labelled("Smoothing", choice(SMOOTHING_WINDOWS, String(width), (smooth) => go({ smooth }))),
      further),
    el("div", { class: "controls metric-chips", key: "metrics" },
      el("input", {
        list: "metrics",
        placeholder: `Add one of ${counted(others.length, "metric")}`,
        "aria-label": "Add a metric",
        onchange: add,
      }),
      el("datalist", { id: "metrics" }, others.map((value) => el("option", { value }))),
      shown.map(chip)),
  ];
}

// The metrics that an address names, or else the `usual` ones, as far as they are `known`.
function chosenMetrics(place, known, usual) {
  return (place.metrics?.split("\n") ?? usual).filter((metric) => known.includes(metric));
}

// Charts that keep their zoom from one update to the next. `draw` takes `lineChart`'s arguments for
// each, and returns the node that holds them.
function chartGrid() {
  let charts = new Map();
  return function draw(wanted) {
    charts = new Map(wanted.map(({ title }) => [title, charts.get(title) ?? lineChart()]));
    for (const chart of wanted) charts.get(chart.title).draw(chart);
    const nodes = [...charts.values()].map((chart) => chart.node);
    return el("div", { class: "charts", key: "charts" }, nodes);
  };
}

// The chart of some series, each with a `run`, a `file`, and what `runCurves().points` returns.
function curveChart(title, series, place) {
  const { axis, width } = curveView(place);
  const notFinite = series.reduce((sum, each) => sum + each.notFinite, 0);
  return {
    title,
    xTitle: CURVE_AXES[axis],
    series: series.map((each) => ({ ...each, points: smoothedPoints(each.points, width) })),
    note: notFinite ? `Not drawn: ${counted(notFinite, "value")} of NaN or infinity.` : null,
    onPoint({ step }, { run, file }) {
      location.hash = countedRows(run, { set: file === "train" ? "trees" : file, step });
    },
  };
}
