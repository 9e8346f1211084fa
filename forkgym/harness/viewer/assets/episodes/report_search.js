// Searching the trees that a report holds, as index/text.py and index/search.py do for a server.

// The first match in each episode that holds the typed text, by the episode's id.
async function searchReport(run, trees, typed) {
  const wanted = caseFolded(typed.trim().split(/\s+/).join(" ").normalize());
  const matches = new Map();
  for (const tree of trees) {
    for (const { first, last, lines } of await ask("tree_text", { run, tree: tree.key })) {
      const match = firstMatchIn(lines, wanted);
      for (let id = first; match && id <= last; id += 1) {
        if (!matches.has(id)) matches.set(id, match);
      }
    }
  }
  return matches;
}

// Python's `casefold`, which JavaScript lacks: ß is ss, and the two small sigmas are one.
function caseFolded(text) {
  return text.toUpperCase().toLowerCase().replaceAll("ς", "σ");
}

function firstMatchIn(lines, wanted) {
  for (const [turn, line] of lines) {
    const folded = caseFolded(line);
    const start = folded.indexOf(wanted);
    if (start < 0) continue;
    const text = folded.length === line.length ? line : folded;
    const end = start + wanted.length;
    const before = (start > 40 ? "…" : "") + text.slice(Math.max(0, start - 40), start);
    return { turn, before, text: text.slice(start, end), after: text.slice(end, end + 100) };
  }
  return null;
}
