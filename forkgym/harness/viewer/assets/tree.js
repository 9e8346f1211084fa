// The view of one tree: its drawing, and three ways to read the chosen turn.
const NODE = { width: 190, height: 24, gapX: 30, gapY: 6 };

function label(turn) {
  if (!turn.message) return turn.error ? "error" : `no reply: ${words(turn.reason ?? "")}`;
  const text = turn.message.calls.join(" ") || turn.message.content || "(empty)";
  const lead = !["action", "captured"].includes(turn.kind) ? `${turn.kind}: ` : turn.attempt ? `try ${turn.attempt}: ` : "";
  return (lead + text).replace(/\s+/g, " ");
}

function ending(turn) {
  if (turn.error) return ["error", "!", "error"];
  if (["crash", "score_timeout"].includes(turn.reason)) return ["lost", "✗", `failure: ${words(turn.reason)}`];
  if (turn.truncated) return ["cut", "…", `truncated: ${words(turn.reason ?? "")}`];
  if (!turn.done) return null;
  return turn.success == null ? ["cut", "■", "ended"] : turn.success ? ["won", "✓", "success"] : ["lost", "✗", "failure"];
}

const lineage = (turn) => (turn ? [...lineage(turn.above), turn] : []);

// A turn stands in its first child's row, so that an episode reads along one line.
function place(turns) {
  const roots = [];
  let row = -1;
  for (const turn of turns) {
    turn.above = turns[turn.parent];
    turn.below = [];
    turn.siblings = turn.above?.below ?? roots;
    turn.row = turn.above && !turn.siblings.length ? turn.above.row : ++row;
    turn.siblings.push(turn);
    turn.column = (turn.above?.column ?? -1) + 1;
    turn.x = 24 + turn.column * (NODE.width + NODE.gapX);
    turn.y = 4 + turn.row * (NODE.height + NODE.gapY);
  }
}

function scale(turns, measure) {
  let [low, high] = extent(turns.map((turn) => turn[measure]).filter((value) => value != null));
  if (measure === "advantage") [low, high] = [-Math.max(-low, high), Math.max(-low, high)];
  return { low, high, share: (value) => (value == null || low === high ? null : (2 * (value - low)) / (high - low) - 1) };
}

function drawing(turns, measure, choose) {
  const { share } = scale(turns, measure), middle = NODE.height / 2;
  const edges = turns.map((turn) => {
    const [x, y] = turn.above ? [turn.above.x + NODE.width, turn.above.y] : [0, turns[0].y];
    const bend = turn.x - 14;
    return (turn.edge = svg("path", { d: `M${x},${y + middle}H${bend}V${turn.y + middle}H${turn.x}` }));
  });
  const nodes = turns.map((turn) => {
    const [kind, sign, said] = ending(turn) ?? [], text = [...label(turn)];
    return (turn.node = svg("g", {
      class: "turn", transform: `translate(${turn.x},${turn.y})`, tabindex: 0, role: "button",
      onclick: () => choose(turn), onkeydown: ({ key }) => { if (key === "Enter") choose(turn); },
    },
    svg("title", {}, `${label(turn).slice(0, 300)}\n${measure} ${number(turn[measure])}`, said && `\n${said}`),
    svg("rect", { width: NODE.width, height: NODE.height, rx: 5, "--tint": tint(share(turn[measure])) }),
    svg("text", { x: 7, y: 16 }, text.length > 26 ? `${text.slice(0, 25).join("")}…` : text.join("")),
    sign && svg("text", { class: kind, x: NODE.width + 7, y: 16 },
      `${sign} ${turn.error ? "error" : number(turn.value, 2)}`)));
  });
  const [width, height] = ["x", "y"].map((axis) => extent(turns.map((turn) => turn[axis]))[1]);
  return svg("svg", { class: "tree", width: width + NODE.width + 80, height: height + NODE.height + 4 }, edges, nodes);
}

function message(said) {
  const title = said.role === "tool" ? `result of ${said.name}` : said.role;
  return el("div", { class: `message ${said.role}${said.is_error ? " failed" : ""}` },
    el("h4", {}, title),
    said.reasoning && el("details", {}, el("summary", {}, "reasoning"), el("pre", {}, said.reasoning)),
    (said.content || !said.calls.length) && el("pre", {}, said.content),
    said.calls.map((call) => el("pre", { class: "call" }, call)));
}

function outcome(turn) {
  const [kind, , said] = ending(turn) ?? [];
  const parts = Object.entries(turn.rewards).map(([name, value]) => `${name} ${number(value)}`);
  const figures = ["reward", "value", "advantage"].filter((name) => turn[name] != null)
    .map((name) => el("span", {}, `${name} `, el("b", {}, number(turn[name])),
      name === "reward" && parts.length > 1 && ` (${parts.join(", ")})`));
  return [
    el("p", { class: "outcome" }, el("span", {}, `turn ${turn.column + 1}`), figures, said && el("b", { class: kind }, said),
      turn.dropped && el("span", {}, `not trained: ${turn.dropped}`)),
    turn.error && el("pre", { class: "error" }, turn.error),
    turn.details &&
      el("details", {}, el("summary", {}, "details"), el("pre", {}, turn.details)),
  ];
}

const exchange = (turn) => [turn.message && message(turn.message), turn.observation.map(message), outcome(turn)];

function conversation(turn) {
  return lineage(turn).map((each) => {
    const lead = each.prompt.slice(0, -1);
    return [
      each.seen.length > 0 && el("details", {}, el("summary", {}, "all that the model saw here"), each.seen.map(message)),
      lead.length > 0 && el("details", {},
        el("summary", {}, each.above ? "earlier messages" : "system prompt and examples"), lead.map(message)),
      each.prompt.slice(-1).map(message), exchange(each),
    ];
  });
}

function siblings(turn, choose) {
  // Equal samples are common, and would push the different ones out of sight.
  const groups = new Map();
  const prompt = JSON.stringify(turn.prompt);
  const others = turn.siblings.filter((other) => other !== turn && JSON.stringify(other.prompt) === prompt);
  for (const each of [turn, ...others]) {
    const key = JSON.stringify([each.message, each.observation, each.value, each.error]);
    groups.set(key, [...(groups.get(key) ?? []), each]);
  }
  return el("div", { class: "siblings" }, [...groups.values()].map((same) =>
    el("div", { class: same[0] === turn && "chosen" },
      el("button", { onclick: () => choose(same[0]) }, `branch ${same.map((s) => turn.siblings.indexOf(s) + 1).join(", ")}`),
      exchange(same[0]))));
}

// A long prompt would push the sampled tokens out of sight.
function given(text, kept = 160) {
  if (text.length < 2 * kept) return el("span", { class: "given" }, text);
  const rest = el("button", { onclick: () => rest.replaceWith(text.slice(0, -kept)) },
    `${number(text.length - kept)} more characters`);
  return el("span", { class: "given" }, rest, text.slice(-kept));
}

function tokens(turn) {
  const turns = lineage(turn), all = turns.flatMap((each) => each.tokens);
  if (!all.length) return el("p", {}, "This run's policy gave no tokens.");
  const largest = extent(all.map(([, , advantage]) => Math.abs(advantage)))[1];
  const isTrained = all.some(([, , advantage]) => advantage != null);
  const [text, key] = [el("pre", { class: "tokens" }), el("span")];
  const readout = el("span", { class: "readout" }, "Point at a token. Grey text was given, not sampled.");
  function draw(measure) {
    refill(key, measure === "advantage" ? legend(-largest, largest) : legend(0, 1, [-1, 0]));
    refill(text, turns.map((each, index) => [
      index > 0 && each.fresh && el("div", { class: "fresh" }, "The context starts afresh."),
      given(each.context),
      each.tokens.map(([piece, logprob, advantage]) => {
        const said = `${JSON.stringify(piece)}: log-probability ${number(logprob)}, ` +
          (advantage == null ? "not trained" : `advantage ${number(advantage)}`);
        const share = measure === "advantage" ? advantage / largest : logprob == null ? null : Math.exp(logprob) - 1;
        return el("mark", { "--tint": tint(share), title: said, class: advantage != null && "trained",
          onmouseenter: () => refill(readout, said) }, piece.replaceAll("\n", "↵\n") || "▫");
      }),
    ]));
  }
  const first = isTrained ? "advantage" : "probability";
  draw(first);
  const measures = { ...(isTrained && { advantage: "advantage" }), probability: "probability" };
  return [el("div", { class: "controls" }, choice(measures, first, draw), key, readout), text];
}

function treeView(tree) {
  const turns = tree.turns, readings = { conversation, siblings, tokens };
  const heading = el("div", { class: "controls" }, el("a", { href: "#" }, "← Run"),
    el("h2", {}, `Task ${tree.id}`, tree.step != null && `, step ${tree.step}`));
  if (!turns.length) return [heading, el("p", {}, "It has no turns.")];
  place(turns);
  for (const root of tree.attempts > 1 ? turns[0].siblings : []) root.attempt = (root.rank % tree.attempts) + 1;
  const isTrained = turns.some((turn) => turn.advantage != null);
  const state = { turn: turns.find((turn) => !turn.below.length), reading: "conversation" };
  const [canvas, key, reader] = [el("div", { class: "canvas" }), el("span"), el("div", { id: "reader" })];

  function choose(turn) {
    const path = new Set(lineage((state.turn = turn)));
    for (const each of turns) {
      each.node.classList.toggle("chosen", each === turn);
      for (const part of [each.node, each.edge]) part.classList.toggle("path", path.has(each));
    }
    refill(reader, readings[state.reading](turn, choose));
  }

  function colour(measure) {
    const { low, high } = scale(turns, measure);
    refill(canvas, drawing(turns, measure, choose));
    refill(key, low < high ? legend(low, high) : el("small", {}, "all equal"));
    choose(state.turn);
  }

  colour("value");
  requestAnimationFrame(() => { canvas.scrollLeft = state.turn.x + NODE.width + 80 - canvas.clientWidth; });
  const names = Object.fromEntries(Object.keys(readings).map((name) => [name, name]));
  return [heading, el("div", { class: "split" },
    el("div", {},
      el("div", { class: "controls" }, "Colour by",
        choice({ value: "value", ...(isTrained && { advantage: "advantage" }) }, "value", colour), key),
      canvas,
      el("small", {}, "A turn's value is the mean reward of the episodes that pass through it."),
      el("details", {}, el("summary", {}, "The task's fields"), el("pre", {}, tree.task))),
    el("div", {},
      el("div", { class: "controls" }, choice(names, state.reading, (reading) => { state.reading = reading; choose(state.turn); })),
      reader))];
}
