// Marks the searched text in what is being read, without changing the page's nodes.

const MOST_MARKED_MATCHES = 2000;

// The pattern for a search: any case, and any run of whitespace for a space. Null for no search.
function searchedPattern(searched) {
  const parts = (searched ?? "").split(/\s+/).filter(Boolean);
  const literal = (part) => part.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
  // An accent may be a character of its own, or part of its letter.
  const eitherForm = (part) => {
    const forms = new Set([part, part.normalize("NFC"), part.normalize("NFD")]);
    return `(?:${[...forms].map(literal).join("|")})`;
  };
  return parts.length > 0 ? new RegExp(parts.map(eitherForm).join("\\s+"), "giu") : null;
}

// The text nodes of something said, each with its offset. Together they hold what was
// written, less its colour codes, which is the text that the index searches.
function writtenPieces(said) {
  const pieces = [];
  const walker = document.createTreeWalker(said, NodeFilter.SHOW_TEXT);
  let offset = 0;
  while (walker.nextNode()) {
    const node = walker.currentNode;
    const isAdded = node.parentNode.classList.contains("as-added");
    if (isAdded || /^\x1b\[[0-9;]*m$/.test(node.data)) continue;
    pieces.push({ node, offset });
    offset += node.length;
  }
  return pieces;
}

// A range for each match below a node, in the order of reading.
function matchRanges(root, pattern) {
  const ranges = [];
  for (const said of root.querySelectorAll(".said")) {
    const pieces = writtenPieces(said);
    const text = pieces.map(({ node }) => node.data).join("");
    let index = 0;
    const advanceTo = (offset) => {
      while (pieces[index].offset + pieces[index].node.length <= offset) index += 1;
      return pieces[index];
    };
    for (const match of text.matchAll(pattern)) {
      const end = match.index + match[0].length;
      const first = advanceTo(match.index);
      const last = advanceTo(end - 1);
      const range = new Range();
      range.setStart(first.node, match.index - first.offset);
      range.setEnd(last.node, end - last.offset);
      ranges.push(range);
      // Once there are too many, each further text still gets its first match.
      if (ranges.length >= MOST_MARKED_MATCHES) break;
    }
  }
  return ranges;
}

// Marks all matches below a node, and returns their ranges.
function markMatches(root, searched) {
  const pattern = searchedPattern(searched);
  const ranges = pattern ? matchRanges(root, pattern) : [];
  CSS.highlights?.set("searched", new Highlight(...ranges));
  return ranges;
}

// Opens whatever hides a match, and scrolls the pane to it.
function revealMatch(range, pane) {
  const start = range.startContainer.parentNode;
  for (let node = start; node !== pane; node = node.parentNode) {
    if (node.matches("details")) node.open = true;
    if (node.matches(".clipped")) node.querySelector(":scope > .unclip").click();
    if (node.matches(".chunk")) node.classList.add("laid-out");
  }
  if (range.getClientRects().length === 0) start.classList.add("revealed"); // such as a fence
  const outer = pane.getBoundingClientRect();
  const inSight = Math.min(outer.bottom, innerHeight) - outer.top;
  const top = range.getBoundingClientRect().top - outer.top;
  if (top < 0 || top > inSight - 60) pane.scrollTop += top - inSight / 3;
  const wide = start.closest(".as-grid, .as-table");
  if (wide) wide.scrollLeft += range.getBoundingClientRect().left - outer.left - outer.width / 2;
}
