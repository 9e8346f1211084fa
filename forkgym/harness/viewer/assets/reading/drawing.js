// The drawing of a tree, with its controls for colour, folds and zoom.

const MOST_BOXES_MADE_AT_ONCE = 300;
const LETTERS_IN_A_BOX = 22;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/;

// A label for a box. The browser cuts text at the box's edge, where a right-to-left phrase inside
// other text has its beginning. So a label with such a phrase is cut here, at its end.
function labelInBox(label) {
  const letters = [...label];
  if (!RIGHT_TO_LEFT.test(label)) return letters.slice(0, 2 * LETTERS_IN_A_BOX).join("");
  if (letters.length <= LETTERS_IN_A_BOX) return label;
  return `${letters.slice(0, LETTERS_IN_A_BOX - 1).join("")}…\u200f`;
}

class TreeDrawing {
  // `moves` has the page's functions `choose`, `along`, `across` and `fold`.
  constructor(moves) {
    this.moves = moves;
    this.marked = [];
    this.sheet = el("div", { class: "sheet" });
    this.frame = el("div", { class: "frame" }, this.sheet);
    this.canvas = el("div", { class: "canvas", tabindex: 0, role: "tree" }, this.frame);
    this.canvas.setAttribute("aria-label", "The tree. Arrow keys choose a turn.");
    this.controls = el("div", { class: "tree-controls" });
    this.node = el("div", { class: "tree-drawing" }, this.controls, this.canvas);
    this.canvas.onclick = (event) => this.clicked(event.target);
    this.canvas.onscroll = () => this.addBoxesInSight();
    this.canvas.onkeydown = (event) => this.pressed(event);
    this.zoom = new TreeZoom(this);
    new ResizeObserver(() => this.resized()).observe(this.canvas);
  }

  // Shows a tree at an address. Each step is skipped while what it depends on stays the same.
  draw(tree, chosen, address) {
    this.tree = tree;
    this.address = address;
    this.measure = address.colour === "advantage" && tree.isTrained ? "advantage" : "value";
    const last = chosen?.episode.at(-1);
    const only = address.only && last?.id;
    const shape = JSON.stringify([tree.answer.version, this.measure, address.fold, only]);
    const isRedrawn = shape !== this.shape;
    if (isRedrawn) this.drawTurns(only ? new Set(chosen.episode) : null);
    if (isRedrawn || address.zoom !== this.zoom.inAddress) this.zoom.follow(address.zoom);
    this.shape = shape;
    this.mark(chosen);
    const focus = JSON.stringify([chosen?.turn.id, only]);
    if (focus !== this.focus) this.showChosen();
    this.focus = focus;
    this.addBoxesInSight();
    this.drawControls();
  }

  // Lays the tree out and draws its lines. With `episode`, every turn off it is folded.
  drawTurns(episode) {
    const ids = new Set(foldedIds(this.address));
    const isFolded = (turn) => ids.has(turn.id) || (episode !== null && !episode.has(turn));
    this.layout = treeLayout(this.tree.roots, isFolded);
    this.scale = colourScale([...this.tree.turns.values()], this.measure);
    const { spots, width, height } = this.layout;
    const turns = [...spots.keys()];
    const lines = (kind, some) => svg("path", { class: kind, d: linesTo(some, spots) });
    this.episodeLine = lines("on-episode", []);
    this.boxes = new Map();
    const drawn = svg("svg", { width, height, "aria-hidden": "true" },
      lines("stored", turns.filter((turn) => !turn.added)),
      lines("added", turns.filter((turn) => turn.added)),
      this.episodeLine);
    refill(this.sheet, drawn);
    if (turns.length <= MOST_BOXES_MADE_AT_ONCE) for (const turn of turns) this.boxOf(turn);
  }

  // A turn's box, which is made when it is first needed. A turn that is folded away has none.
  boxOf(turn) {
    const spot = this.layout.spots.get(turn);
    if (spot && !this.boxes.has(turn)) {
      this.boxes.set(turn, this.sheet.appendChild(this.box(turn, spot)));
    }
    return this.boxes.get(turn);
  }

  // Makes the boxes that are on screen or near it. Making all would slow a large tree down.
  addBoxesInSight() {
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.canvas;
    const { factor } = this.zoom;
    const isNear = (at, start, size) => Math.abs(at * factor - start - size / 2) < size + 200;
    for (const [turn, { x, y }] of this.layout?.spots ?? []) {
      const isInSight = isNear(x, scrollLeft, clientWidth) && isNear(y, scrollTop, clientHeight);
      if (isInSight) this.boxOf(turn);
    }
  }

  // A turn's box. After it stands how its episode ended, or what is folded away.
  box(turn, { x, y, folded }) {
    const label = turnLabel(turn);
    const figure = `${this.measure} ${number(turn[this.measure])}`;
    const after = folded ? this.foldedNote(turn) : endingSign(turn);
    const attributes = {
      class: `turn${turn.added ? " added" : ""}${folded ? " folded" : ""}`,
      id: `box-${turn.id}`,
      "data-turn": turn.id,
      role: "treeitem",
      "aria-level": turn.depth + 1,
      "aria-expanded": turn.below.length > 0 && String(!folded),
      title: `${label}\nturn ${turn.depth + 1}, ${figure}`,
      "--x": `${x}px`,
      "--y": `${y}px`,
      "--tint": this.scale.colourOf(turn),
    };
    return el("div", attributes,
      el("span", { class: "turn-label", dir: "auto" }, labelInBox(label)),
      turn.below.length > 0 && el("span", { class: "fold", title: folded ? "Unfold" : "Fold" }),
      after && el("span", { class: "after-turn" }, after));
  }

  // How many turns a fold hides, and the ending if they are a single episode.
  foldedNote(turn) {
    const hidden = turnsBelow(turn);
    const ends = hidden.filter((each) => each.below.length === 0);
    const rest = ends.length === 1 ? endingSign(ends[0]) : `in ${ends.length} episodes`;
    return [`${hidden.length} more `, rest];
  }

  // Marks the chosen turn and its episode. A fold that hides the chosen turn is marked for it.
  mark(chosen) {
    for (const box of this.marked) {
      box.classList.remove("chosen", "on-episode");
      box.removeAttribute("aria-selected");
    }
    const inSight = (turns) => turns.map((turn) => this.boxOf(turn)).filter(Boolean);
    this.marked = inSight(chosen?.episode ?? []);
    for (const box of this.marked) box.classList.add("on-episode");
    this.episodeLine.setAttribute("d", linesTo(chosen?.episode ?? [], this.layout.spots));
    this.chosenBox = inSight(turnsDownTo(chosen?.turn)).at(-1);
    this.chosenBox?.classList.add("chosen");
    this.chosenBox?.setAttribute("aria-selected", "true");
    this.canvas.setAttribute("aria-activedescendant", this.chosenBox?.id ?? "");
  }

  // Scrolls the chosen turn into sight. A hidden drawing does so when it is shown.
  showChosen() {
    this.wasHidden = this.canvas.clientWidth === 0;
    if (this.chosenBox) scrollPaneTo(this.canvas, this.chosenBox, 100 * this.zoom.factor);
  }

  // The buttons above the drawing.
  drawControls() {
    const { address } = this;
    const measures = this.tree.isTrained ? ["value", "advantage"] : ["value"];
    const hints = {
      value: "Colour each turn by the mean reward of the episodes that pass through it",
      advantage: "Colour each turn by the advantage that it was trained with",
    };
    const colourButton = (measure) =>
      addressButton(measure, measure === this.measure, { colour: measure }, hints[measure]);
    const unfold = () => go({ fold: null, only: null });
    patch(this.controls,
      el("span", { class: "choice" }, measures.map(colourButton)),
      this.scale.key(),
      el("span", { class: "choice pushed" },
        switchButton("one episode", "only", address, "Fold all but this episode (o)"),
        el("button", { disabled: !address.fold && !address.only, onclick: unfold }, "unfold")),
      this.zoom.buttons());
  }

  // Keeps a fitted tree fitting, and finds the chosen turn when the drawing comes into sight.
  resized() {
    if (!this.layout) return;
    if (this.zoom.inAddress === "fit") this.zoom.follow("fit");
    if (this.wasHidden || this.canvas.clientWidth === 0) this.showChosen();
    this.addBoxesInSight();
    this.drawControls();
  }

  // Chooses or folds the turn that was clicked.
  clicked(target) {
    const turn = this.tree.turns.get(target.closest(".turn")?.dataset.turn);
    if (!turn) return;
    if (target.matches(".fold")) this.moves.fold(turn);
    else this.moves.choose(turn);
  }

  // Left and right move along the episode, and up and down among siblings.
  pressed(event) {
    const move = {
      ArrowLeft: () => this.moves.along(-1),
      ArrowRight: () => this.moves.along(1),
      ArrowUp: () => this.moves.across(-1),
      ArrowDown: () => this.moves.across(1),
    }[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    move();
  }
}
