// The readings `conversation` and `siblings`.
//
// A reading turns the chosen turn into a list of sections for the reader. Each section has a `key`
// that changes whenever its body would, the `turns` that it stands for, its `heading`, and `load`,
// which asks for its body and may also give a `lead` to stand above the heading.

// The chosen turn's episode, from its first turn to its last.
function conversationSections(tree, { episode }, { isRaw, moves }) {
  return episode.map((turn) => ({
    key: `${turn.id} ${turn.stamp}`,
    turns: [turn],
    heading: turnHeading(turn, moves),
    async load() {
      const [lead, answer] = await Promise.all([
        promptParts(tree, turn, isRaw),
        tree.ask("turn", turn),
      ]);
      const seen = turn.rewritten && seenPart(tree, turn, isRaw);
      return { lead, body: [seen, replyAndResults(answer, isRaw)] };
    },
  }));
}

// A turn's number and figures, and buttons that lead to its siblings.
function turnHeading(turn, moves) {
  const index = turn.siblings.indexOf(turn);
  const step = (sign, label, other) =>
    el("button", { "aria-label": label, disabled: !other, onclick: () => moves.choose(other) },
      sign);
  return el("div", { class: "turn-figures" },
    el("button", { class: "turn-name", onclick: () => moves.choose(turn) },
      `Turn ${turn.depth + 1}`),
    turnFigures(turn),
    turn.siblings.length > 1 &&
      el("span", { class: "branches pushed" },
        step("‹", "Previous branch", turn.siblings[index - 1]),
        `branch ${index + 1} of ${turn.siblings.length}`,
        step("›", "Next branch", turn.siblings[index + 1])));
}

// What was added before a turn: the tools if they changed, and the prompt's messages.
async function promptParts(tree, turn, isRaw) {
  const { messages, tools } = await tree.prompt(turn);
  const cards = messages.map((message) => messageCard(message, isRaw));
  const earlier = tools && turn.above ? await toolsOnOffer(tree, turn.above) : null;
  const summary = turn.above ? "earlier messages" : "system prompt and examples";
  return [
    cards.length > 1 && closedPart(summary, cards.slice(0, -1)),
    tools && (tools.length > 0 || earlier?.length > 0) && toolsPart(tools, earlier, isRaw),
    cards.at(-1),
  ];
}

// The tools at a turn, which stores them only where they changed.
async function toolsOnOffer(tree, turn) {
  for (const each of turnsDownTo(turn).reverse()) {
    const { tools } = await tree.prompt(each);
    if (tools) return tools;
  }
  return [];
}

// A closed part whose content is asked for when it is first opened, or by its `load`.
function lazyPart(summary, content) {
  const body = el("div", {});
  const part = closedPart(summary, body);
  let loading = null;
  const failed = (error) => {
    loading = null;
    return el("p", { class: "bad" }, error.message);
  };
  part.load = () => {
    loading ??= content().catch(failed).then((children) => {
      refill(body, children);
      part.dispatchEvent(new Event("loaded", { bubbles: true }));
    });
    return loading;
  };
  part.ontoggle = () => part.open && part.load();
  return part;
}

// For a turn whose history was rewritten, all that the model was given.
function seenPart(tree, turn, isRaw) {
  return lazyPart("the history was rewritten: all that the model saw here", async () =>
    (await messagesSeen(tree, turn)).map((message) => messageCard(message, isRaw)));
}

// The messages that the model was given for a turn, as `Turn.seen` in core/tree.py gives them.
async function messagesSeen(tree, turn) {
  const before = turn.rewritten ? tree.turns.get(turn.follows) : turn.above;
  const [earlier, answer, history, prompt] = await Promise.all([
    before ? messagesSeen(tree, before) : [],
    before && tree.ask("turn", before),
    turn.rewritten && tree.ask("history", turn),
    tree.prompt(turn),
  ]);
  const between = history ? history.messages : (answer?.observation ?? []);
  return [...earlier, answer?.message, ...between, ...prompt.messages].filter(Boolean);
}

// The turns that were sampled at the same point as the chosen one. Equal ones share a section.
function siblingSections(tree, { turn }, { isRaw, moves }) {
  const groups = Map.groupBy(turn.siblings, (each) => `${each.said} ${each.prompt}`);
  const promptsDiffer = turn.siblings.some((each) => each.prompt !== turn.prompt);
  return [...groups.values()].map((equals) => {
    // Details, such as timings, may differ between equal turns. Those of the chosen one are shown.
    const shown = equals.includes(turn) ? turn : equals[0];
    return {
      key: `${shown.id} ${shown.stamp} ${promptsDiffer}`,
      turns: equals,
      heading: branchRows(equals, turn, moves),
      async load() {
        const prompt = promptsDiffer && (await promptParts(tree, shown, isRaw));
        const given = prompt && closedPart("its prompt, which not all siblings share", prompt);
        return { body: [given, replyAndResults(await tree.ask("turn", shown), isRaw)] };
      },
    };
  });
}

// A row for each set of figures among equal siblings, with a button for each branch that has it.
function branchRows(equals, chosen, moves) {
  const figuresOf = (turn) =>
    JSON.stringify([turn.reward, turn.rewards, turn.value, turn.advantage]) +
    el("div", {}, turnFigures(turn)).textContent;
  const button = (turn) => {
    const name = String(turn.siblings.indexOf(turn) + 1);
    const attributes = { "aria-label": `Branch ${name}`, "aria-pressed": String(turn === chosen) };
    return el("button", { ...attributes, onclick: () => moves.choose(turn) }, name);
  };
  return [...Map.groupBy(equals, figuresOf).values()].map((turns) =>
    el("div", { class: "turn-figures" },
      el("span", { class: "branches" }, "branch", turns.map(button)),
      turnFigures(turns[0])));
}
