// Builds elements from the nodes that reading/nodes.py describes. Text stays text.

const TERMINAL_COLOURS = ["grey", "red", "green", "yellow", "blue", "magenta", "cyan"];

// The tag for each kind of node. Any other kind becomes a plain span.
const TAG_OF_KIND = new Map([
  ...["text", "heading", "quote", "item", "gap", "fence", "caption", "line", "inserted", "deleted"]
    .map((kind) => [kind, "div"]),
  ...["pre", "grid", "listing", "diff"].map((kind) => [kind, "pre"]),
  ...["hidden", "added", "mark", "bullet", "quoted", "underlined", "struck"]
    .concat("keyword", "string", "number", "comment", "name")
    .concat(TERMINAL_COLOURS, TERMINAL_COLOURS.map((colour) => `on-${colour}`))
    .map((kind) => [kind, "span"]),
  ["strong", "strong"], ["em", "em"], ["code", "code"],
  ["table", "table"], ["row", "tr"], ["header", "th"], ["cell", "td"],
]);

// The kinds that run from right to left if their first letter does.
const PROSE_KINDS = new Set(["text", "heading", "quote", "item", "header", "cell", "quoted"]);

// Characters that show nothing or reorder their neighbours, and halves of surrogate pairs. The
// joiners and direction marks that Persian, Hebrew and emoji need are not among them.
const UNSEEN_CHARACTERS = new RegExp(
  "([\\0-\\x08\\x0b-\\x1f\\x7f-\\x9f\\xad\\u200b\\u2028-\\u202e\\u2060-\\u2069\\ufeff" +
    "\\ufff9-\\ufffb\\u{e0000}-\\u{e007f}\\p{Cs}]+)",
  "gu",
);
const MOST_MARKED_CHARACTERS = 1000;
const CHUNK_LENGTH = 20_000;

// A text with a visible sign, such as \x1b or \u202e, for each character that has none.
function withVisibleSigns(text) {
  const sign = (character) => {
    const code = character.codePointAt(0);
    if (character === "\r") return "\\r";
    if (code < 0x100) return `\\x${code.toString(16).padStart(2, "0")}`;
    return code > 0xffff ? `\\u{${code.toString(16)}}` : `\\u${code.toString(16)}`;
  };
  return text.replace(UNSEEN_CHARACTERS, (run) => Array.from(run, sign).join(""));
}

// The children that show a text. Each sign is boxed, to tell it from the same letters typed out.
function legibleText(text) {
  const pieces = text.split(UNSEEN_CHARACTERS);
  if (pieces.length > MOST_MARKED_CHARACTERS) return [withVisibleSigns(text)];
  return pieces.map((piece, index) => {
    if (index % 2 === 0) return piece;
    const kept = el("span", { class: "as-hidden" }, piece); // for the search
    return el("span", { class: "unseen", "data-sign": withVisibleSigns(piece) }, kept);
  });
}

// A huge text in chunks, of which the browser lays out only those on screen.
function chunkedText(text) {
  if (text.length <= 2 * CHUNK_LENGTH) return legibleText(text);
  const chunks = [];
  for (let start = 0; start < text.length; ) {
    let end = start + CHUNK_LENGTH;
    const newline = text.slice(end, end + CHUNK_LENGTH).indexOf("\n");
    if (newline >= 0) end += newline + 1;
    else if (text.codePointAt(end - 1) > 0xffff) end += 1; // keep a surrogate pair whole
    chunks.push(el("span", { class: "chunk" }, legibleText(text.slice(start, end))));
    start = end;
  }
  return chunks;
}

// The element, or the children, for one node.
function builtNode(node) {
  if (typeof node === "string") return chunkedText(node);
  const [kind, ...children] = node;
  if (!TAG_OF_KIND.has(kind)) return el("span", {}, children.map(builtNode));
  if (kind === "hidden") return el("span", { class: "as-hidden" }, children);
  const built = el(TAG_OF_KIND.get(kind), { class: `as-${kind}` }, children.map(builtNode));
  if (PROSE_KINDS.has(kind)) built.dir = "auto";
  // An item takes its direction from its words, which a `dir` of their own would keep from it.
  if (kind === "item") built.lastChild.removeAttribute("dir");
  return built;
}

// The text of some nodes: as it was written, or with the whitespace that rendering added.
function textOfNodes(nodes, { withAdded = false } = {}) {
  const textOf = (node) => {
    if (typeof node === "string") return node;
    return node[0] === "added" && !withAdded ? "" : node.slice(1).map(textOf).join("");
  };
  return nodes.map(textOf).join("");
}

// Something that was said, rendered or raw. Beyond `mostLines`, a button shows the rest of it.
function saidText(nodes, isRaw, mostLines = 30) {
  const shown = isRaw && nodes[0]?.[0] !== "quoted" ? [["pre", textOfNodes(nodes)]] : nodes;
  const said = el("div", { class: "said" }, shown.map(builtNode));
  const text = textOfNodes(shown, { withAdded: true });
  const lines = text.trimEnd().split("\n").length;
  if (lines <= mostLines && text.length <= 150 * mostLines) return said;

  const size = lines > mostLines ? `${number(lines)} lines` : `${number(text.length)} characters`;
  const button = el("button", { class: "unclip", "aria-expanded": "false" }, `Show all ${size}`);
  const box = el("div", { class: "clipped" }, said, button);
  button.onclick = () => {
    const isClipped = box.classList.toggle("clipped");
    button.textContent = isClipped ? `Show all ${size}` : "Show less";
    button.setAttribute("aria-expanded", String(!isClipped));
    if (isClipped) button.scrollIntoView({ block: "nearest" });
  };
  return box;
}
