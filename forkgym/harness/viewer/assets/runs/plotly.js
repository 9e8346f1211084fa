// Loading Plotly, which is large, and so waits until a chart is first shown.

let plotlyLoading = null;

// Resolves to Plotly. After a failure, the next call tries again.
function loadPlotly() {
  plotlyLoading ??= runPlotlyScript().catch((error) => {
    plotlyLoading = null;
    throw error;
  });
  return plotlyLoading;
}

async function runPlotlyScript() {
  // Running the script blocks the page for a moment, so what is ready is painted first.
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  const source = isReport ? await ask("plotly") : await (await fetch("plotly.js")).text();
  if (!source) throw new Error("Charts need Plotly: run pip install plotly.");

  // Plotly adds the style sheet of its maps unless an element has that sheet's hash as its id. The
  // page's policy would refuse the sheet, and there are no maps here.
  for (const [, id] of source.matchAll(/getElementById\("([0-9a-f]{64})"\)/g)) {
    document.head.append(el("meta", { id }));
  }
  // The policy knows this text by its hash, and would run no other.
  document.head.append(el("script", {}, source));
  if (!window.Plotly) throw new Error("Plotly has not loaded. Reload the page.");
  return window.Plotly;
}
