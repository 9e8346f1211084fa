// A chart of lines. Plotly draws and zooms it, and is given only numbers, since it would read a
// name as markup. The title, the legend and the tooltip are the page's own nodes.

// They stand out from both the light and the dark panel.
const SERIES_COLOURS = [
  "#2f7fe0", "#d9730d", "#2a9d5c", "#d64570", "#9467e0",
  "#1799a8", "#a38a12", "#c456c9", "#a9714b", "#7d8896",
];
const SERIES_DASHES = ["solid", "dash", "dot"];
const CHART_MARGIN = { l: 50, r: 14, t: 8, b: 24 };
const MOST_MARKED_POINTS = 60;

// Make a chart. Put its `node` on the page, and call `draw` as often as you like:
//
//   draw({title, xTitle, series: [{name, points: [{x, y, low, high}]}], onPoint, note})
//
// Points are in the order of `x`. `low` and `high` are an interval, if there is one. A point may
// also have a `smoothed` value to draw, and a `label` to show in place of its `x`. A series may
// have a `look`, which is the number of its colour. `onPoint(point, series)` is called on a click
// or on Enter. The zoom stays until `xTitle` changes.
function lineChart() {
  const [caption, footer] = [el("figcaption"), el("div", { class: "chart-foot" })];
  const plot = el("div", { class: "chart-plot" });
  const area = el("div", { class: "chart-area", tabindex: 0, role: "application" }, plot);
  const node = kept(el("figure", { class: "chart panel" }, caption, area, footer));
  const cursor = chartCursor(area, plot);
  let wanted = { series: [] };
  let drawn = null;
  let [problem, isDragging] = [null, false];

  function draw(chart) {
    const series = chart.series
      .map((each, position) => ({ look: position, ...each }))
      .filter((each) => each.points.length);
    wanted = { ...chart, series };
    area.setAttribute("aria-label", `${chart.title}. The arrow keys read its values.`);
    drawText();
    plotIfChanged();
  }

  function drawText() {
    const isZoomed = plot.layout && !(plot.layout.xaxis.autorange && plot.layout.yaxis.autorange);
    const reset = () => Plotly.relayout(plot, { "xaxis.autorange": true, "yaxis.autorange": true });
    patch(caption,
      el("h3", {}, wanted.title),
      isZoomed && el("button", { onclick: reset }, "Reset zoom"));
    patch(footer,
      el("div", { class: "chart-axis" }, wanted.xTitle),
      el("div", { class: "chart-legend" },
        wanted.series.map((each) => el("span", {}, seriesSwatch(each.look), each.name))),
      el("p", { class: "warn" }, problem ?? wanted.note));
  }

  async function plotIfChanged() {
    if (!plot.clientWidth) return;  // it is not on the page yet
    try {
      await loadPlotly();
      problem = null;
    } catch (error) {
      problem = error.message;
      return drawText();
    }
    const chart = { ...wanted, width: plot.clientWidth, height: plot.clientHeight };
    if (isDragging || !chart.width) return;
    if (!isSameChart(chart, drawn)) {
      const isFirst = drawn === null;
      drawn = chart;
      const config = { displayModeBar: false, doubleClick: false, showTips: false };
      await Plotly.react(plot, chart.series.flatMap(seriesTraces), chartLayout(chart), config);
      if (isFirst) plot.on("plotly_relayout", afterZoom);
    }
    cursor.follow(chart);
  }

  function afterZoom() {
    drawText();
    cursor.follow(wanted);
  }

  // Drawing would end the drag by which the user is zooming.
  area.addEventListener("pointerdown", () => {
    isDragging = true;
    const ended = new AbortController();
    const end = () => {
      isDragging = false;
      ended.abort();
    };
    for (const name of ["pointerup", "pointercancel"]) {
      addEventListener(name, end, { signal: ended.signal });
    }
  });
  new ResizeObserver(plotIfChanged).observe(plot);
  return { node, draw };
}

// The colour of the series with this number.
function seriesColour(look) {
  return SERIES_COLOURS[look % SERIES_COLOURS.length];
}

// Once the colours have run out, they come again with dashes.
function seriesDash(look) {
  return SERIES_DASHES[Math.floor(look / SERIES_COLOURS.length) % SERIES_DASHES.length];
}

// A short piece of a series' line, to stand before its name.
function seriesSwatch(look) {
  return el("i", { class: `swatch swatch-${seriesDash(look)}`, "--colour": seriesColour(look) });
}

// Whether drawing one chart in place of the other would change nothing.
function isSameChart(a, b) {
  if (!b || a.series.length !== b.series.length) return false;
  if (["xTitle", "width", "height"].some((name) => a[name] !== b[name])) return false;
  const fields = ["x", "y", "low", "high", "smoothed"];
  const isSamePoint = (one, other) => fields.every((name) => one[name] === other[name]);
  return a.series.every(({ look, points }, position) => {
    const other = b.series[position];
    if (look !== other.look || points.length !== other.points.length) return false;
    return points.every((point, row) => isSamePoint(point, other.points[row]));
  });
}

// Plotly's traces for one series: its intervals, its raw values if it is smoothed, and its line.
function seriesTraces({ points, look }) {
  const color = seriesColour(look);
  const column = (name) => points.map((point) => point[name] ?? null);
  const [x, y] = [column("x"), column("y")];
  const isSparse = points.length <= MOST_MARKED_POINTS;
  const isSmoothed = points[0].smoothed != null;
  const raw = { x, y, mode: isSparse ? "lines+markers" : "lines", marker: { color, size: 6 } };
  raw.line = { color, width: isSparse ? 2 : 1.4, dash: seriesDash(look) };
  const traces = [raw];

  const bounded = points.filter((point) => point.low != null);
  if (bounded.length && isSparse) {
    const array = points.map((point) => (point.high ?? point.y) - point.y);
    const arrayminus = points.map((point) => point.y - (point.low ?? point.y));
    raw.error_y = { array, arrayminus, symmetric: false, color, thickness: 1, width: 3 };
  } else if (bounded.length) {
    const back = bounded.toReversed();
    traces.unshift({
      x: [...bounded, ...back].map((point) => point.x),
      y: [...bounded.map((point) => point.high), ...back.map((point) => point.low)],
      mode: "none",
      fill: "toself",
      fillcolor: `${color}22`,
    });
  }
  if (isSmoothed) {
    raw.opacity = 0.25;
    traces.push({ x, y: column("smoothed"), mode: "lines", line: { ...raw.line, width: 2 } });
  }
  return traces;
}

// The colours of the axes are in chart.css, so that they follow the theme.
function chartLayout({ xTitle, width, height, series }) {
  const axis = { type: "linear", autorange: true, zeroline: false, showgrid: true };
  const places = series.flatMap((each) => each.points.map((point) => point.x));
  const [first, last] = extent(places);
  const hasFewSteps = last - first < 6 && places.every(Number.isInteger);
  return {
    width,
    height,
    margin: { ...CHART_MARGIN, autoexpand: false },
    xaxis: { ...axis, dtick: hasFewSteps ? 1 : undefined },
    yaxis: { ...axis },
    font: { family: "system-ui, sans-serif", size: 11 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    hovermode: false,
    // On a touch screen, a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    uirevision: xTitle || "x",
  };
}
