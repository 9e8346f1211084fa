// What is shown of a turn beside its text: its label, its ending, its figures and its colour.

// The start of what a turn said, for the drawing and the outline.
function turnLabel(turn) {
  let lead = "";
  if (!["action", "captured"].includes(turn.kind)) lead = `${turn.kind}: `;
  else if (turn.attempt) lead = `try ${turn.attempt}: `;
  return withVisibleSigns(lead + turn.label);
}

// How an episode ended at a turn: a class for its colour, a sign, and words. Null if it went on.
function turnEnding(turn) {
  const reason = words(turn.reason ?? "");
  if (turn.error) return { kind: "bad", sign: "!", text: "error" };
  if (["crash", "score_timeout", "server_stopped"].includes(turn.reason)) {
    return { kind: "bad", sign: "✗", text: `failure: ${reason}` };
  }
  if (turn.truncated) return { kind: "faint", sign: "…", text: `truncated: ${reason}` };
  if (!turn.done) {
    return nextInEpisode(turn) ? null : { kind: "faint", sign: "○", text: "unfinished" };
  }
  if (turn.success == null) return { kind: "faint", sign: "■", text: "ended" };
  if (turn.success) return { kind: "good", sign: "✓", text: "success" };
  return { kind: "bad", sign: "✗", text: "failure" };
}

// An ending's sign, with the episode's total reward if it has one.
function endingSign(turn) {
  const ending = turnEnding(turn);
  if (!ending) return null;
  const result = turn.done && !turn.error ? number(turn.total, 2) : ending.text;
  return el("span", { class: ending.kind, title: ending.text }, `${ending.sign} ${result}`);
}

// A turn's reward, value and advantage, and whatever else sets it apart.
function turnFigures(turn) {
  const figure = (name, value, note) =>
    value != null &&
    el("span", { title: `${name} ${value}` }, `${name} `, el("b", {}, number(value)), note);
  const parts = Object.entries(turn.rewards ?? {});
  const byName = parts.map(([name, value]) => `${name} ${number(value)}`).join(", ");
  const ending = turnEnding(turn);
  const notes = [
    turn.kind !== "action" && turn.kind,
    turn.attempt && `try ${turn.attempt}`,
    turn.added && "made in the viewer",
    !turn.added && !["start", "continue"].includes(turn.origin) && `fork: ${turn.origin}`,
    !turn.added && turn.guided && `not sampled: ${turn.guided}`,
    turn.reused && `shares its first ${turn.reused} tokens with a sibling`,
    turn.dropped && `not trained: ${turn.dropped}`,
  ];
  return [
    figure("reward", turn.reward, parts.length > 1 && ` (${byName})`),
    figure("value", turn.value),
    figure("advantage", turn.advantage),
    ending && el("b", { class: ending.kind }, `${ending.sign} ${ending.text}`),
    !turn.error && turn.above && figure("total", turn.total),
    notes.filter(Boolean).map((note) => el("span", { class: "turn-note" }, note)),
  ];
}

// The key to the colours between two figures.
function colourKey(low, high, shares = [-1, 0, 1]) {
  const colours = `linear-gradient(to right, ${shares.map(tint).join(", ")})`;
  return el("span", { class: "colour-key" },
    number(low, 2), el("i", { "--colours": colours }), number(high, 2));
}

// The range of a measure over some turns, and each turn's colour. Advantages centre on 0.
function colourScale(turns, measure) {
  const values = turns.map((turn) => turn[measure]).filter((value) => value != null);
  let [low, high] = extent(values);
  if (measure === "advantage") {
    high = Math.max(-low, high);
    low = -high;
  }
  const share = (value) => (value == null ? null : (2 * (value - low)) / (high - low) - 1);
  const key = () => {
    if (low < high) return colourKey(low, high);
    const note = values.length > 0 ? `all ${number(high, 2)}` : "no scores";
    return el("span", { class: "colour-key" }, note);
  };
  return { key, colourOf: (turn) => tint(share(turn[measure])) };
}
