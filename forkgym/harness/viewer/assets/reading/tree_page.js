// The page `tree`: one task's turns, drawn as a tree and read one episode at a time.
//
// Its part of the address:
//   tree, turn   the tree, and the chosen turn
//   episode      the last turn of the episode that is read, if the chosen turn lies on it
//   reading      conversation, siblings or tokens; with `raw` for the text as it was written
//   colour       what colours the turns; `shade` is the same for tokens
//   fold, only   the folded turns, and whether all but this episode is folded
//   zoom         a factor, or `fit`
//   side         whether a narrow window shows the drawing and the outline

// The ways to choose and fold turns. Each starts from the address, which is ahead of the drawing
// while keys are pressed quickly. `openTree` gives the tree that is open.
function treeMoves(openTree) {
  const chosenNow = () => openTree()?.chosenAt(currentPlace());

  // Chooses a turn, and unfolds what hides it. The episode stays if the turn lies on it.
  function choose(turn, { replace = false } = {}) {
    const episode = chosenNow()?.episode ?? [];
    const staysOnEpisode = episode.some((each) => each.id === turn.id);
    const last = staysOnEpisode ? episode.at(-1) : endOfEpisode(turn);
    const above = turnsDownTo(turn.above).map((each) => each.id);
    const folds = foldedIds(currentPlace()).filter((id) => !above.includes(id));
    go({ turn: turn.id, episode: last.id, fold: folds.join(",") || null }, { replace });
  }

  // Moves some turns along the episode, and stops at its ends.
  function along(steps) {
    const chosen = chosenNow();
    if (!chosen) return;
    const depth = Math.max(0, Math.min(chosen.episode.length - 1, chosen.turn.depth + steps));
    choose(chosen.episode[depth], { replace: true });
  }

  // Moves to the next or previous branch at the nearest fork, and to the same depth in it.
  function across(step) {
    const turn = chosenNow()?.turn;
    for (const each of turnsDownTo(turn).reverse()) {
      const other = each.siblings[each.siblings.indexOf(each) + step];
      if (!other) continue;
      const episode = turnsDownTo(endOfEpisode(other));
      choose(episode[turn.depth] ?? episode.at(-1), { replace: true });
      return;
    }
  }

  // Folds or unfolds what lies below a turn. With one episode in sight, unfolding changes episode.
  function fold(turn = chosenNow()?.turn) {
    if (!turn?.below.length) return;
    const folds = new Set(foldedIds(currentPlace()));
    const isOffEpisode = currentPlace().only && !chosenNow()?.episode.includes(turn);
    if (isOffEpisode) return choose(turn.below[0]);
    if (!folds.delete(turn.id)) folds.add(turn.id);
    go({ fold: [...folds].join(",") || null });
  }

  return { choose, along, across, fold };
}

// Binds the page's keys.
function bindTreeKeys(moves, drawing) {
  const toggle = (name) => go({ [name]: currentPlace()[name] ? null : "1" });
  const ifDrawn = (action) => () => drawing.layout && action();
  onKey("j", "next turn", () => moves.along(1));
  onKey("k", "previous turn", () => moves.along(-1));
  onKey("]", "next branch", () => moves.across(1));
  onKey("[", "previous branch", () => moves.across(-1));
  onKey("c", "conversation", () => go({ reading: "conversation" }));
  onKey("s", "siblings", () => go({ reading: "siblings" }));
  onKey("t", "tokens", () => go({ reading: "tokens" }));
  onKey("r", "raw or rendered text", () => toggle("raw"));
  onKey("x", "fold or unfold below this turn", () => moves.fold());
  onKey("o", "fold all but this episode", () => toggle("only"));
  onKey("+", "zoom in", ifDrawn(() => drawing.zoom.by(ZOOM.step)));
  onKey("-", "zoom out", ifDrawn(() => drawing.zoom.by(1 / ZOOM.step)));
  onKey("0", "fit the tree", ifDrawn(() => drawing.zoom.fit()));
}

// The task's name, and what its tree holds.
function treeTitle({ answer, turns }) {
  const stored = [...turns.values()].filter((turn) => !turn.added);
  const addedCount = turns.size - stored.length;
  const facts = [
    answer.set === "validation" && "validation",
    answer.step != null && `step ${answer.step}`,
    counted(stored.filter((turn) => !nextInEpisode(turn)).length, "episode"),
    counted(stored.length, "turn"),
    addedCount > 0 && `${counted(addedCount, "turn")} made in the viewer (dashed)`,
  ];
  return [
    el("h2", {}, "Task ", el("bdi", {}, withVisibleSigns(answer.task))),
    el("span", { class: "faint" }, facts.filter(Boolean).join(" · ")),
  ];
}

// Why there is nothing to read at an address.
function missingTurnNote(tree, address) {
  if (tree.turns.size === 0) return "This tree has no turns.";
  const start = link({ turn: null, episode: null });
  return [
    `This tree has no turn ${address.turn ?? address.episode}. `,
    "If it was made in the viewer, it may not have been kept. ",
    el("a", { href: start }, "Read the tree from its start."),
  ];
}

// A warning if the address names an episode that is gone, although its turn is there.
function missingEpisodeNote(tree, address) {
  if (address.episode == null || tree.turns.has(address.episode)) return null;
  return "This tree lacks the episode that the link names. This is another through the same turn.";
}

pages.tree = () => {
  let tree = null;
  let taskPart = null;
  const moves = treeMoves(() => tree);
  const forking = forkPanel();
  const drawing = new TreeDrawing(moves);
  const outline = new EpisodeOutline(moves);
  const reader = new TurnReader(moves, kept(el("div", { class: "under-turn" }, forking.node)));
  const bar = el("div", {});
  const title = el("div", { class: "tree-title" });
  const problem = el("p", { class: "notice", role: "alert" });
  const side = el("div", { class: "tree-side" }, drawing.node, outline.node);
  const panes = el("div", { class: "tree-panes", hidden: "" }, reader.controls, side, reader.node);
  const node = el("main", { class: "tree-page" }, bar, title, problem, panes);
  bindTreeKeys(moves, drawing);

  // The panes fill the window below whatever stands above them.
  const fillWindow = () =>
    panes.style.setProperty("--top", `${panes.getBoundingClientRect().top + scrollY}px`);
  const above = new ResizeObserver(() => requestAnimationFrame(fillWindow));
  for (const each of [bar, title, problem]) above.observe(each);

  // Starts afresh with another tree.
  function open(address) {
    const opened = new OpenTree(address.run, address.tree);
    tree = opened;
    taskPart = kept(lazyPart("the task's fields", async () =>
      namedValues((await opened.ask("task_fields")).fields, false)));
    drawing.shape = drawing.focus = outline.focus = null;
    reader.forgetView();
  }

  // Draws the open tree.
  async function draw(address) {
    const chosen = tree.chosenAt(address);
    patch(title, treeTitle(tree), taskPart);
    patch(problem, chosen ? missingEpisodeNote(tree, address) : missingTurnNote(tree, address));
    panes.hidden = tree.turns.size === 0;
    panes.classList.toggle("with-side", Boolean(address.side) || !chosen);
    panes.classList.toggle("nothing-chosen", !chosen);
    fillWindow();
    // These two share the height, so neither can scroll until both have their content.
    if (chosen) outline.draw(chosen);
    drawing.draw(tree, chosen, address);
    if (!chosen) return reader.forgetView();
    outline.showChosen(chosen);
    await Promise.all([
      reader.draw(tree, chosen, address),
      forking.update({ place: address, tree: tree.answer, turn: chosen.turn.entry }),
    ]);
  }

  async function update(address) {
    patch(bar, matchBar(address));
    if (!tree || tree.about.tree !== address.tree) open(address);
    try {
      await tree.refresh();
    } catch (error) {
      if (tree.answer) throw error; // what was shown stays, and the shell says what went wrong
      patch(title);
      patch(problem, error.message);
      panes.hidden = true;
      return;
    }
    await draw(address);
  }

  return { node, update };
};
