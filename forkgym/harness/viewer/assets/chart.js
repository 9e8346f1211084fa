// A learning curve. `series` maps a name to points of a step, a value, and perhaps an interval.
function chart(title, series) {
  const [width, height, left, right, top, bottom] = [360, 170, 46, 12, 10, 24];
  const points = Object.values(series).flat();
  if (!points.length) return null;
  const lastStep = Math.max(1, extent(points.map((p) => p[0]))[1]);
  let [low, high] = extent(points.flatMap((p) => p.slice(1).filter((v) => v != null)));
  if (low === high) [low, high] = [Math.min(0, low), Math.max(0, high) || (low ? 0 : 1)];
  const yTicks = ticks(low, high);
  [low, high] = [yTicks[0], yTicks.at(-1)];
  const x = (step) => left + ((width - left - right) * step) / lastStep;
  const y = (value) => height - bottom - ((height - bottom - top) * (value - low)) / (high - low);

  const grid = yTicks.map((tick) => [
    svg("line", { class: "grid", x1: left, x2: width - right, y1: y(tick), y2: y(tick) }),
    svg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, number(tick)),
  ]);
  const steps = ticks(0, lastStep).filter((tick) => tick <= lastStep && Number.isInteger(tick))
    .map((tick) => svg("text", { x: x(tick), y: height - 7, "text-anchor": "middle" }, tick));
  const curves = Object.entries(series).map(([name, own]) => svg("g", { class: name },
    svg("polyline", { points: own.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") }),
    own.length <= 100 && own.map(([step, value, from, to]) => [
      from != null && svg("line", { x1: x(step), x2: x(step), y1: y(from), y2: y(to) }),
      svg("circle", { cx: x(step), cy: y(value), r: from == null ? 2 : 3.5 },
        svg("title", {}, `${name}, step ${step}: ${number(value)}`)),
    ])));
  const shown = Object.keys(series).filter((name) => series[name].length);
  return el("figure", {},
    el("figcaption", {}, title, shown.map((name) => el("span", { class: name }, name))),
    svg("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img" }, grid, steps, curves));
}

// Round numbers that enclose a range.
function ticks(low, high) {
  const rough = (high - low) / 4, power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const [first, last] = [Math.floor(low / gap), Math.ceil(high / gap)];
  return Array.from({ length: last - first + 1 }, (_, index) => Number(((first + index) * gap).toPrecision(12)));
}
