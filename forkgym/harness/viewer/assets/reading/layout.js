// Where each turn stands in the drawing, given what is folded.

const TURN_BOX = { width: 168, height: 24, gapX: 26, gapY: 6, margin: 16, roomForEnding: 130 };

// The ids of the turns that the address folds one by one.
function foldedIds(address) {
  return address.fold ? address.fold.split(",") : [];
}

// Places the turns that are in sight. A turn stands in its parent's row if it is the first below
// it, so that an episode reads along one line. Returns a spot for each, and the size of it all.
function treeLayout(roots, isFolded) {
  const spots = new Map();
  const waiting = roots.toReversed();
  let rows = 0;
  let columns = 0;
  while (waiting.length > 0) {
    const turn = waiting.pop();
    const above = turn.above;
    const continuesRow = above && !above.done && nextInEpisode(above) === turn;
    if (!continuesRow) rows += 1;
    columns = Math.max(columns, turn.depth + 1);
    const folded = turn.below.length > 0 && isFolded(turn);
    spots.set(turn, {
      x: TURN_BOX.margin + turn.depth * (TURN_BOX.width + TURN_BOX.gapX),
      y: TURN_BOX.gapY + (rows - 1) * (TURN_BOX.height + TURN_BOX.gapY),
      folded,
    });
    if (!folded) waiting.push(...turn.below.toReversed());
  }
  return {
    spots,
    width: columns * (TURN_BOX.width + TURN_BOX.gapX) + TURN_BOX.roomForEnding,
    height: TURN_BOX.gapY + rows * (TURN_BOX.height + TURN_BOX.gapY),
  };
}

// An SVG path with the line that leads to each of some turns.
function linesTo(turns, spots) {
  const middle = TURN_BOX.height / 2;
  const line = (turn) => {
    const to = spots.get(turn);
    const from = spots.get(turn.above) ?? { x: -TURN_BOX.width, y: TURN_BOX.gapY };
    const bend = turn.above ? to.x - 8 : to.x / 2;
    return `M${from.x + TURN_BOX.width},${from.y + middle}H${bend}V${to.y + middle}H${to.x}`;
  };
  return turns.filter((turn) => spots.has(turn)).map(line).join("");
}

// All turns below a turn.
function turnsBelow(turn) {
  const found = [...turn.below];
  for (const each of found) found.push(...each.below);
  return found;
}
