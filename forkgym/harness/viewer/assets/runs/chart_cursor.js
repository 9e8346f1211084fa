// Reading a chart's values by the pointer or the keys, and opening the point that is marked.

const MOST_TOOLTIP_ROWS = 8;
// A series that ends further than this from the pointer is not in the tooltip.
const CURSOR_REACH_PX = 24;
const CLICK_SLACK_PX = 4;
const TOOLTIP_ROOM_PX = 90;

// Add a cursor to the `area` around a Plotly `plot`. Call `follow(chart)` after each drawing.
function chartCursor(area, plot) {
  const layer = el("div", { class: "chart-cursor" });
  area.append(layer);
  let chart = null;
  // The pointer's place in pixels, or the series and the x that the keys have chosen.
  let [pointer, chosen] = [null, null];
  let [marked, pressedAt] = [null, null];

  // Where a point is drawn, in pixels from the corner of the area.
  function pixelOf(point) {
    const { xaxis, yaxis, width, height } = plot.layout;
    const { l, r, t, b } = CHART_MARGIN;
    const share = (value, [from, to]) => (value - from) / (to - from);
    return {
      x: l + (width - l - r) * share(point.x, xaxis.range),
      y: height - b - (height - t - b) * share(point.smoothed ?? point.y, yaxis.range),
    };
  }

  // For each series that reaches the place `at`, its point there. The nearest to `at` comes first.
  function pointsAt(at) {
    const found = [];
    for (const series of chart.series) {
      const { points } = series;
      const point = points[nearestPosition(points, (each) => pixelOf(each).x - at.x)];
      const pixel = pixelOf(point);
      const isAtEnd = at.x < pixelOf(points[0]).x || at.x > pixelOf(points.at(-1)).x;
      if (isAtEnd && Math.abs(pixel.x - at.x) > CURSOR_REACH_PX) continue;
      found.push({ series, point, pixel, distance: Math.hypot(pixel.x - at.x, pixel.y - at.y) });
    }
    return found.sort((a, b) => a.distance - b.distance);
  }

  function show() {
    const byKeys = chosenPoint();
    const at = byKeys ? pixelOf(byKeys.point) : pointer;
    const found = at && chart ? pointsAt(at) : [];
    marked = found.find((each) => each.series === byKeys?.series) ?? found[0];
    if (!marked) return patch(layer);
    const rows = found
      .slice(0, MOST_TOOLTIP_ROWS)
      .sort((a, b) => chart.series.indexOf(a.series) - chart.series.indexOf(b.series));
    const dot = ({ series, pixel }) => el("i", {
      class: series === marked.series ? "dot marked" : "dot",
      "--x": `${pixel.x}px`,
      "--y": `${pixel.y}px`,
      "--colour": seriesColour(series.look),
    });
    const hasRoomBelow = area.getBoundingClientRect().bottom + TOOLTIP_ROOM_PX < innerHeight;
    patch(layer,
      el("div", { class: "chart-dots" }, rows.map(dot)),
      el("div", { class: hasRoomBelow ? "chart-tip" : "chart-tip above", role: "status" },
        rows.map((row) => tooltipRow(row, chart.xTitle, row === marked)),
        chart.onPoint && el("small", {}, byKeys ? "Enter opens it" : "A click opens it")));
  }

  function chosenPoint() {
    const series = chosen && chart?.series[chosen.series];
    if (!series) return null;
    const position = nearestPosition(series.points, (point) => point.x - chosen.x);
    return { series, position, point: series.points[position] };
  }

  function onKeyDown(event) {
    if (!chart?.series.length || event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter" && marked) return chart.onPoint?.(marked.point, marked.series);
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -100, PageDown: 100 };
    Object.assign(moves, { Home: -Infinity, End: Infinity, ArrowUp: 0, ArrowDown: 0 });
    if (!(event.key in moves)) return;
    event.preventDefault();
    const now = chosenPoint();
    if (now) {
      const { points } = now.series;
      const position = Math.max(0, Math.min(points.length - 1, now.position + moves[event.key]));
      const turn = { ArrowUp: -1, ArrowDown: 1 }[event.key] ?? 0;
      const count = chart.series.length;
      chosen = { series: (chosen.series + turn + count) % count, x: points[position].x };
    } else {
      chosen = { series: 0, x: chart.series[0].points.at(event.key === "Home" ? 0 : -1).x };
    }
    show();
  }

  function onPointer(event) {
    const box = area.getBoundingClientRect();
    [pointer, chosen] = [{ x: event.clientX - box.left, y: event.clientY - box.top }, null];
    show();
  }

  // While the button is down, Plotly covers the page, so the release is heard on the window.
  function onPress(event) {
    if (event.button) return;
    const wasMarked = marked?.point.x;
    onPointer(event);
    // A finger cannot hover, so its first tap only reads the value.
    const isReading = event.pointerType === "touch" && wasMarked !== marked?.point.x;
    pressedAt = isReading ? null : { x: event.clientX, y: event.clientY, marked };
    addEventListener("pointerup", onRelease, { once: true });
  }

  function onRelease(event) {
    const pressed = pressedAt;
    pressedAt = null;
    if (!pressed?.marked) return;
    if (Math.hypot(event.clientX - pressed.x, event.clientY - pressed.y) > CLICK_SLACK_PX) return;
    chart.onPoint?.(pressed.marked.point, pressed.marked.series);
  }

  function hide() {
    [pointer, chosen] = [null, null];
    show();
  }

  area.addEventListener("pointermove", onPointer);
  area.addEventListener("pointerdown", onPress);
  area.addEventListener("pointerleave", (event) => event.pointerType === "touch" || hide());
  area.addEventListener("keydown", onKeyDown);
  area.addEventListener("blur", hide);
  return {
    follow(drawn) {
      chart = drawn;
      show();
    },
  };
}

// The position of the point whose `offset`, which grows along the points, is nearest to 0.
function nearestPosition(points, offset) {
  let [low, high] = [0, points.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (offset(points[middle]) < 0) low = middle;
    else high = middle;
  }
  return Math.abs(offset(points[low])) <= Math.abs(offset(points[high])) ? low : high;
}

// A series' name, and its raw value at a point.
function tooltipRow({ series, point }, xTitle, isMarked) {
  return el("div", { class: isMarked && "marked" },
    el("span", {}, seriesSwatch(series.look), series.name),
    el("span", {},
      el("small", {}, point.label ?? `${xTitle} ${number(point.x)}`, ": "),
      el("b", {}, number(point.y, 4)),
      point.low != null && el("small", {}, ` [${score(point.low)}, ${score(point.high)}]`),
      point.smoothed != null && el("small", {}, ` smoothed ${number(point.smoothed, 4)}`)));
}
