// The drawing of a tree, with its controls for colour, folds and zoom.

const ZOOM = { least: 0.02, most: 2, step: 1.25, leastWithLabels: 0.45 };

// Scrolls a pane, and nothing around it, until a node is in sight. Returns at once if it is.
function scrollPaneTo(pane, node, roomAfter = 0) {
  const outer = pane.getBoundingClientRect();
  const inner = node.getBoundingClientRect();
  if (inner.top < outer.top || inner.bottom > outer.top + pane.clientHeight) {
    pane.scrollTop += inner.top - outer.top - (pane.clientHeight - inner.height) / 2;
  }
  const overhang = inner.right + roomAfter - outer.left - pane.clientWidth;
  if (inner.left < outer.left) pane.scrollLeft += inner.left - outer.left - roomAfter;
  else if (overhang > 0) pane.scrollLeft += Math.min(overhang, inner.left - outer.left);
}

class TreeDrawing {
  // `moves` has the page's functions `choose`, `along`, `across` and `fold`.
  constructor(moves) {
    this.moves = moves;
    this.zoom = 1;
    this.marked = [];
    this.sheet = el("div", { class: "sheet" });
    this.frame = el("div", { class: "frame" }, this.sheet);
    this.canvas = el("div", { class: "canvas", tabindex: 0, role: "tree" }, this.frame);
    this.canvas.setAttribute("aria-label", "The tree. Arrow keys choose a turn.");
    this.controls = el("div", { class: "tree-controls" });
    this.node = el("div", { class: "tree-drawing" }, this.controls, this.canvas);
    this.canvas.onclick = (event) => this.clicked(event.target);
    this.canvas.onkeydown = (event) => this.pressed(event);
    this.canvas.addEventListener("wheel", (event) => this.wheeled(event), { passive: false });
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
    if (isRedrawn || address.zoom !== this.zoomInAddress) this.followZoom(address.zoom);
    this.shape = shape;
    this.mark(chosen);
    const focus = JSON.stringify([chosen?.turn.id, only]);
    if (focus !== this.focus) this.showChosen();
    this.focus = focus;
    this.drawControls();
  }

  // Makes the boxes and the lines. With `episode`, every turn off it is folded.
  drawTurns(episode) {
    const ids = new Set(foldedIds(this.address));
    const isFolded = (turn) => ids.has(turn.id) || (episode !== null && !episode.has(turn));
    this.layout = treeLayout(this.tree.roots, isFolded);
    this.scale = colourScale([...this.tree.turns.values()], this.measure);
    const { spots, width, height } = this.layout;
    const turns = [...spots.keys()];
    const lines = (kind, some) => svg("path", { class: kind, d: linesTo(some, spots) });
    this.episodeLine = lines("on-episode", []);
    this.boxes = new Map(turns.map((turn) => [turn, this.box(turn, spots.get(turn))]));
    const drawn = svg("svg", { width, height, "aria-hidden": "true" },
      lines("stored", turns.filter((turn) => !turn.added)),
      lines("added", turns.filter((turn) => turn.added)),
      this.episodeLine);
    refill(this.sheet, drawn, [...this.boxes.values()]);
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
      el("span", { class: "turn-label", dir: "auto" }, label),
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
    const inSight = (turns) => turns.map((turn) => this.boxes.get(turn)).filter(Boolean);
    this.marked = inSight(chosen?.episode ?? []);
    for (const box of this.marked) box.classList.add("on-episode");
    this.episodeLine.setAttribute("d", linesTo(chosen?.episode ?? [], this.layout.spots));
    this.chosenBox = inSight(turnsDownTo(chosen?.turn)).at(-1);
    this.chosenBox?.classList.add("chosen");
    this.chosenBox?.setAttribute("aria-selected", "true");
    this.canvas.setAttribute("aria-activedescendant", this.chosenBox?.id ?? "");
  }

  // Scrolls the chosen turn into sight.
  showChosen() {
    if (this.chosenBox) scrollPaneTo(this.canvas, this.chosenBox, 100 * this.zoom);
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
      toggleButton(measure, measure === this.measure, { colour: measure }, hints[measure]);
    const zoomButton = (label, title, onclick) =>
      el("button", { title, "aria-label": title, onclick }, label);
    const unfold = () => go({ fold: null, only: null });
    patch(this.controls,
      el("span", { class: "choice" }, measures.map(colourButton)),
      this.scale.key(),
      el("span", { class: "choice pushed" },
        toggleButton("one episode", Boolean(address.only), { only: address.only ? null : "1" },
          "Fold all but this episode (o)"),
        el("button", { disabled: !address.fold && !address.only, onclick: unfold }, "unfold")),
      el("span", { class: "choice" },
        zoomButton("−", "Zoom out", () => this.zoomBy(1 / ZOOM.step)),
        zoomButton(`${Math.round(100 * this.zoom)}%`, "Reset the zoom", () => this.setZoom(null)),
        zoomButton("+", "Zoom in", () => this.zoomBy(ZOOM.step)),
        el("button", { "aria-pressed": String(address.zoom === "fit"), onclick: () => this.fit() },
          "fit")));
  }

  // Takes the zoom from the address: a factor, `fit`, or none.
  followZoom(zoom) {
    this.zoomInAddress = zoom;
    const { width, height } = this.layout;
    const { clientWidth, clientHeight } = this.canvas;
    const fitting = Math.min(1, (clientWidth - 1) / width, (clientHeight - 1) / height);
    const isResized = this.applyZoom(zoom === "fit" ? fitting : Number(zoom) || 1);
    if (isResized) this.showChosen();
  }

  // Scales the drawing, and returns whether its scale has changed.
  applyZoom(wanted) {
    const before = this.zoom;
    this.zoom = Math.min(ZOOM.most, Math.max(ZOOM.least, wanted));
    this.frame.style.width = `${this.layout.width * this.zoom}px`;
    this.frame.style.height = `${this.layout.height * this.zoom}px`;
    this.sheet.style.transform = `scale(${this.zoom})`;
    this.sheet.classList.toggle("far", this.zoom < ZOOM.leastWithLabels);
    return this.zoom !== before;
  }

  // Writes a zoom to the address.
  setZoom(zoom) {
    go({ zoom }, { replace: true });
  }

  // Zooms in or out around the chosen turn.
  zoomBy(factor) {
    this.applyZoom(this.zoom * factor);
    this.showChosen();
    this.setZoom(this.writtenZoom());
  }

  // Makes the whole tree fit, or goes back to full size.
  fit() {
    this.setZoom(this.address.zoom === "fit" ? null : "fit");
  }

  // The zoom as the address holds it.
  writtenZoom() {
    return String(Number(this.zoom.toPrecision(3)));
  }

  // With Ctrl, the wheel zooms around the pointer. The address follows when the wheel rests.
  wheeled(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const corner = this.frame.getBoundingClientRect();
    const before = this.zoom;
    this.applyZoom(before * Math.exp(-event.deltaY / 400));
    const growth = this.zoom / before - 1;
    this.canvas.scrollBy((event.clientX - corner.x) * growth, (event.clientY - corner.y) * growth);
    this.applyZoom(Number(this.writtenZoom()));
    clearTimeout(this.wheelTimer);
    const write = () => this.node.isConnected && this.setZoom(this.writtenZoom());
    this.wheelTimer = setTimeout(write, 150);
  }

  // Keeps a fitted tree fitting, and finds the chosen turn when the drawing comes into sight.
  resized() {
    if (!this.layout) return;
    if (this.zoomInAddress === "fit") this.followZoom("fit");
    if (this.wasHidden) this.showChosen();
    this.wasHidden = this.canvas.clientWidth === 0;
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

// A button that changes the address, and shows whether its setting is on.
function toggleButton(label, isOn, changes, title) {
  return el("button", { "aria-pressed": String(isOn), title, onclick: () => go(changes) }, label);
}
