// The reading `tokens`: exactly what the model saw and sampled. conversation.js describes readings.

const CONTEXT_IN_SIGHT = 200;

// What tokens are coloured by at an address, and the largest advantage in the episode.
function tokenShading(episode, address) {
  const isTrained = episode.some((turn) => turn.advantage != null);
  const largest = episode.reduce((most, turn) => Math.max(most, turn.largest_advantage ?? 0), 0);
  const measure = isTrained && address.shade !== "probability" ? "advantage" : "probability";
  return { isTrained, largest, measure };
}

// The buttons that choose the tokens' colours, the key to them, and the readout.
function tokenControls({ isTrained, largest, measure }, readout) {
  const measures = isTrained ? ["advantage", "probability"] : ["probability"];
  const button = (shade) => addressButton(shade, shade === measure, { shade });
  return el("div", { class: "token-controls" },
    el("span", { class: "choice" }, measures.map(button)),
    measure === "advantage" ? colourKey(-largest, largest) : colourKey(0, 1, [-1, 0]),
    readout);
}

// The tokens of the chosen turn's episode. `readout` is the node that describes one token.
function tokenSections(tree, { episode }, { address, moves, readout }) {
  const shading = tokenShading(episode, address);
  return episode.map((turn) => ({
    key: `${turn.id} ${turn.stamp} ${shading.measure} ${shading.largest}`,
    turns: [turn],
    heading: turnHeading(turn, moves),
    async load() {
      const note = (text) => el("p", { class: "faint" }, text);
      if (!turn.tokens) return { body: note("The policy gave no tokens for this turn.") };
      const answer = await tree.ask("tokens", turn).catch((error) => {
        if (!isReport) throw error;
      });
      if (!answer) return { body: note("A report has tokens only for a tree's first episodes.") };
      const extended = tree.turns.get(turn.extends);
      const body = [
        turn.above && !extended && note("The context starts afresh."),
        extended && extended !== turn.above &&
          note(`The context continues that of turn ${extended.depth + 1}.`),
        !answer.is_spelt && note("These are ids, since the model's tokenizer was not found."),
        tokenText(answer, shading, readout),
      ];
      return { body };
    },
  }));
}

// A turn's context in grey, and then its tokens. The pointer or the arrow keys pick one.
function tokenText({ context, tokens }, shading, readout) {
  const marks = tokens.map((token) => tokenMark(token, shading));
  const text = el("pre", { class: "tokens said", tabindex: 0 }, givenText(context), marks);
  let picked = -1;
  const pick = (index) => {
    if (!marks[index]) return;
    marks[picked]?.classList.remove("picked");
    picked = index;
    marks[picked].classList.add("picked");
    readout.textContent = marks[picked].title;
  };
  text.onmouseover = (event) => pick(marks.indexOf(event.target));
  text.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    pick(picked + step);
    marks[picked]?.scrollIntoView({ block: "nearest" });
  };
  return text;
}

// One sampled token, which is underlined if it was trained.
function tokenMark([piece, logprob, advantage], { measure, largest }) {
  const isTrained = advantage != null;
  const training = isTrained ? `advantage ${number(advantage)}` : "not trained";
  let share = null;
  if (measure === "advantage" && isTrained) share = advantage / largest;
  if (measure === "probability" && logprob != null) share = Math.exp(logprob) - 1;
  const quoted = withVisibleSigns(JSON.stringify(piece));
  const attributes = {
    class: isTrained && "trained",
    title: `${quoted}: log-probability ${number(logprob)}, ${training}`,
    "--tint": tint(share),
  };
  const newline = () => [el("span", { class: "as-added" }, "↵"), "\n"];
  const lines = piece.split("\n").map((line, index) => [index > 0 && newline(), legibleText(line)]);
  return el("mark", attributes, piece ? lines : el("span", { class: "as-added" }, "▫"));
}

// The context. Only the end of a long one is in sight, so that the sampled tokens are too.
function givenText(text) {
  if (text.length < 2 * CONTEXT_IN_SIGHT) return el("span", { class: "faint" }, legibleText(text));
  let cut = text.length - CONTEXT_IN_SIGHT;
  if (text.codePointAt(cut - 1) > 0xffff) cut -= 1; // keep a surrogate pair whole
  const button = el("button", { class: "unclip as-added" }, `${number(cut)} more characters`);
  const start = el("span", { class: "given-start" }, chunkedText(text.slice(0, cut)));
  const given = el("span", { class: "faint given clipped" },
    button, start, legibleText(text.slice(cut)));
  button.onclick = () => {
    given.classList.remove("clipped");
    given.parentNode.focus({ preventScroll: true });
    button.remove();
  };
  return given;
}
