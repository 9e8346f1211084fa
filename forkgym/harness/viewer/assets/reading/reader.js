// The pane in which turns are read. A section is made once, and loaded when it nears the screen.

const LOADED_AHEAD = 3;

// The reading at an address.
function readingAt(address) {
  return ["siblings", "tokens"].includes(address.reading) ? address.reading : "conversation";
}

class TurnReader {
  // `panel` is the node that stands under the chosen turn.
  constructor(moves, panel) {
    this.moves = moves;
    this.panel = panel;
    this.sections = new Map();
    this.readout = kept(el("span", { class: "token-readout", "aria-live": "polite" },
      "Point at a token. Grey text was given, and underlined tokens were trained."));
    this.controls = el("div", { class: "tree-controls reader-controls" });
    this.node = el("div", { id: "reader", tabindex: 0, role: "region", "aria-label": "Turns" });
    this.node.addEventListener("loaded", () => this.markSoon());
    const loadNear = (entries) => {
      for (const entry of entries) if (entry.isIntersecting) this.load(entry.target.section);
    };
    this.observer = new IntersectionObserver(loadNear, { root: this.node, rootMargin: "1200px" });
  }

  // Shows the chosen turn in the address's reading. It scrolls only if the choice has changed.
  async draw(tree, chosen, address) {
    const reading = readingAt(address);
    const isRaw = Boolean(address.raw);
    const describe = { conversation: conversationSections, siblings: siblingSections,
      tokens: tokenSections }[reading];
    const options = { isRaw, address, moves: this.moves, readout: this.readout };
    const sections = describe(tree, chosen, options).map((described) =>
      this.section(`${tree.about.tree} ${reading} ${isRaw} ${described.key}`, described));
    const index = sections.findIndex((section) => section.turns.includes(chosen.turn));
    const view = JSON.stringify([chosen.turn.id, reading, isRaw, address.shade, address.q]);
    const current = sections[index];
    const isKept = current.node.isConnected;
    const near = sections.slice(Math.max(0, index - LOADED_AHEAD), index + LOADED_AHEAD + 1);
    await Promise.all(near.map((section) => this.load(section)));
    const isNewSearch = this.view == null || address.q !== this.searched;
    this.searched = address.q;
    const isNewView = view !== this.view;
    const matching = isNewView && (await this.firstMatching(current, sections, isNewSearch));

    const isChanged = this.show(sections, index, reading);
    this.drawControls(chosen, address);
    if (isNewView) this.scrollTo(current, matching, isKept);
    else if (isChanged) this.markSoon();
    this.view = view;
  }

  // The section with a key, brought up to date with what a reading has described.
  section(key, { turns, heading, load }) {
    if (!this.sections.has(key)) {
      const parts = { lead: el("div", {}), heading: el("header", {}), body: el("div", {}) };
      const node = kept(el("section", { class: "exchange waiting" }, Object.values(parts)));
      node.section = { key, node, parts, loading: null };
      this.sections.set(key, node.section);
    }
    const section = Object.assign(this.sections.get(key), { turns, ask: load });
    patch(section.parts.heading, heading);
    section.node.dataset.turn = turns[0].id;
    section.node.classList.toggle("added", turns.every((turn) => turn.added));
    return section;
  }

  // Fills a section, once. After a failure, the next drawing tries again.
  load(section) {
    const failed = (error) => {
      section.loading = null;
      return { body: el("p", { class: "bad" }, error.message) };
    };
    section.loading ??= section.ask().catch(failed).then(({ lead, body }) => {
      refill(section.parts.lead, lead);
      refill(section.parts.body, body);
      section.node.classList.remove("waiting");
      this.markSoon();
    });
    return section.loading;
  }

  // The section whose match is to be shown: the chosen one, or for a new search any other.
  async firstMatching(chosen, sections, isNewSearch) {
    const pattern = searchedPattern(this.searched);
    if (!pattern) return null;
    const matches = (section) => matchRanges(section.node, pattern).length > 0;
    for (const section of isNewSearch ? [chosen, ...sections] : [chosen]) {
      await this.load(section);
      if (matches(section)) return section;
      if (!isNewSearch) break;
      for (const part of section.node.querySelectorAll("details")) await part.load?.();
      if (matches(section)) return section;
    }
    return null;
  }

  // Puts these sections in the pane and forgets all others. Returns whether they are new to it.
  show(sections, index, reading) {
    const nodes = sections.map((section) => section.node);
    const isChanged = nodes.some((node) => !node.isConnected);
    for (const [at, node] of nodes.entries()) {
      node.classList.toggle("chosen", at === index);
      if (!node.isConnected || !node.section.loading) this.observeAfresh(node);
    }
    for (const [key, section] of this.sections) {
      if (sections.includes(section)) continue;
      this.observer.unobserve(section.node);
      this.sections.delete(key);
    }
    this.node.className = reading;
    const panelIndex = reading === "siblings" ? nodes.length : index + 1;
    const focused = this.node.contains(document.activeElement) && document.activeElement;
    // Else the sections would be moved around the panel, and lose what is selected in them.
    if (this.panel.previousSibling !== nodes[panelIndex - 1]) this.panel.remove();
    patch(this.node, nodes.toSpliced(panelIndex, 0, this.panel));
    if (focused && focused !== document.activeElement) this.refocus(focused, nodes[index]);
    return isChanged;
  }

  // Gives the focus back to a node that was moved, or to its like in the chosen section.
  refocus(node, chosen) {
    const buttons = [...chosen.querySelectorAll("header button:enabled")];
    const alike = buttons.find((button) => button.ariaLabel === node.ariaLabel);
    (node.isConnected ? node : (alike ?? this.node)).focus({ preventScroll: true });
  }

  // Has the observer say again whether a node is near the screen.
  observeAfresh(node) {
    this.observer.unobserve(node);
    this.observer.observe(node);
  }

  // The buttons above the pane.
  drawControls({ turn, episode }, address) {
    const current = readingAt(address);
    const button = (reading) => addressButton(reading, reading === current, { reading });
    const step = (sign, title, steps) =>
      el("button", { title, "aria-label": title, onclick: () => this.moves.along(steps) }, sign);
    const isTokens = current === "tokens";
    patch(this.controls,
      el("span", { class: "choice" }, ["conversation", "siblings", "tokens"].map(button)),
      !isTokens &&
        switchButton("raw", "raw", address, "Show the text exactly as it was written (r)"),
      el("span", { class: "when-narrow", key: "side" },
        switchButton("tree", "side", address, "Show the tree and the episode's outline")),
      el("span", { class: "branches pushed", key: "steps" },
        step("↑", "Previous turn", -1),
        `turn ${turn.depth + 1} of ${episode.length}`,
        step("↓", "Next turn", 1)),
      isTokens && tokenControls(tokenShading(episode, address), this.readout));
  }

  // Scrolls to the chosen section, and on to any match. A section that was in sight stays put.
  scrollTo(section, matching, isKept) {
    const top = section.node.getBoundingClientRect().top - this.node.getBoundingClientRect().top;
    const isInSight = isKept && top >= 0 && top < this.node.clientHeight / 2;
    if (!isInSight) this.node.scrollTop += top;
    const ranges = markMatches(this.node, this.searched);
    const first = matching && ranges.find((range) => matching.node.contains(range.startContainer));
    if (first) revealMatch(first, this.node);
  }

  // Marks the matches again, once for all sections that have loaded in the meantime.
  markSoon() {
    cancelAnimationFrame(this.marking);
    this.marking = requestAnimationFrame(() => {
      if (this.node.isConnected) markMatches(this.node, this.searched);
    });
  }

  // Forgets where the reader stood, so that it next scrolls to the chosen turn.
  forgetView() {
    this.view = null;
  }
}
