// The bar above a tree: the way back to the rows, and to the previous and the next match.

const matchBarNode = kept(el("nav", { class: "controls match-bar", "aria-label": "Matches" }));
// The latest question about the shown episode's neighbours, and the promise of its answer.
let neighboursAsked = {};

// The bar for a place. It fills itself when the answer comes, and never holds up the tree.
function matchBar(place) {
  onKey("n", "Next match", () => goToMatch("next"));
  onKey("p", "Previous match", () => goToMatch("previous"));
  onKey("u", "Back to the rows", () => location.assign(backToRows(currentPlace())));
  if (!matchBarNode.isConnected) drawMatchBar(place, null);
  const asked = neighboursOf(place, { afresh: true });
  asked.then((answer) => {
    if (asked === neighboursAsked.promise) drawMatchBar(place, answer);
  });
  return matchBarNode;
}

// The answer, or null if there is none. The tree's own page tells of a server that has gone.
function neighboursOf(place, { afresh }) {
  const query = { ...selectionOf(place), tree: place.tree, episode: place.episode };
  const key = JSON.stringify(query);
  const isKnown = key === neighboursAsked.key && !(afresh && neighboursAsked.isAnswered);
  if (isKnown) return neighboursAsked.promise;
  const asked = { key, isAnswered: false };
  asked.promise = askOfEpisodes("neighbours", query)
    .catch(() => null)
    .finally(() => { asked.isAnswered = true; });
  neighboursAsked = asked;
  return asked.promise;
}

// Moves are made one after another, so that pressing a key three times goes three matches on.
let lastMatchMove = Promise.resolve();

function goToMatch(direction) {
  lastMatchMove = lastMatchMove.then(async () => {
    const place = currentPlace();
    const row = (await neighboursOf(place, { afresh: false }))?.[direction];
    if (row && currentPlace().page === "tree") location.assign(neighbourLink(place, row));
  });
}

// The way of reading stays. What belongs to one tree, such as its folds, does not.
function neighbourLink(place, row) {
  const target = Object.fromEntries(new URLSearchParams(episodeLink(place, row).slice(1)));
  const { reading, raw, colour, shade, only, zoom, side } = place;
  return linkTo({ ...target, reading, raw, colour, shade, only, zoom, side });
}

function backToRows(place) {
  return linkTo({ page: "episodes", ...selectionOf(place), start: place.start });
}

function drawMatchBar(place, answer) {
  const button = (direction, label) =>
    el("button", { disabled: !answer?.[direction], onclick: () => goToMatch(direction) }, label);
  const overTraining = answer?.has_steps && answer.problem &&
    rowsLink(place.run, { task: answer.problem, by: "tasks", sort: "step" });
  patch(matchBarNode,
    el("a", { href: backToRows(place) }, "← Episodes"),
    button("previous", ["Previous ", el("kbd", {}, "p")]),
    button("next", ["Next ", el("kbd", {}, "n")]),
    el("span", { role: "status", class: "faint" }, answer && matchPosition(place, answer)),
    overTraining && el("a", { href: overTraining }, "This task over training"));
}

function matchPosition(place, answer) {
  const isFiltered = EPISODE_FILTERS.some((name) => place[name]);
  const noun = isFiltered ? "matching episode" : "episode";
  const position = answer.position ? `${number(answer.position)} of ` : "";
  return `${position}${counted(answer.episodes, noun)}${isPartial(answer) ? " so far" : ""}`;
}
