// Which parameters of the address select episodes, and the links that keep them.

// The kinds of label, as in index/rows.py, with their titles.
const LABEL_KINDS = {
  held: "In this report",
  set: "Played in",
  outcome: "Outcome",
  role: "Kind of episode",
  error: "Cause of error",
  crash: "Cause of crash",
  truncated: "Truncated by",
  tool: "Tool called",
  tool_error: "Tool failed",
  env: "Environment",
  tag: "Tag",
  origin: "Forked by",
  dropped: "Not trained, since",
};
// `q` is the searched text, `task` a hash of a task's content, and `of` the key of one tree.
const EPISODE_FILTERS = ["q", "step", "task", "of", ...Object.keys(LABEL_KINDS)];

// The part of a place that says which episodes are listed, and in which order.
function selectionOf(place) {
  const names = ["run", "by", "sort", ...EPISODE_FILTERS];
  return Object.fromEntries(names.filter((name) => place[name]).map((name) => [name, place[name]]));
}

// The values that a place chooses for one kind of label.
function chosenValues(place, kind) {
  return place[kind] ? place[kind].split("\n") : [];
}

// The href of a row's episode. It keeps the selection, for the next match and for the way back.
function episodeLink(place, { tree, episode, match }) {
  return linkTo({
    page: "tree",
    ...selectionOf(place),
    start: place.start,
    tree: tree.key,
    episode: episode.last_turn,
    turn: match?.turn ?? episode.last_turn,
  });
}

// Ask for rows or neighbours. A report works them out from its whole table.
function askOfEpisodes(name, query) {
  return isReport ? reportTable(query.run).then((made) => made[name](query)) : ask(name, query);
}

// Whether an answer may lack episodes, since the run is still being read or searched.
function isPartial(answer) {
  return answer.indexed < 1 || answer.searched < 1;
}
