// The list of a tree's branches: how each is doing, and stopping, saving and deleting it.

const BRANCH_OUTCOME_LOOKS = { solved: "good", failed: "bad", error: "bad", truncated: "warn" };

class BranchList {
  constructor(redraw) {
    this.redraw = redraw;
    this.open = null;  // the branch that is about to be saved or deleted, and which of the two
    this.news = null;  // a branch, and what came of the latest action on it
    this.saving = new DemonstrationForm(redraw);
  }

  nodes(at, listed) {
    if (listed.branches.length === 0) return null;
    return el("div", { class: "branch-list", key: "branches" },
      el("h2", {}, "Branches of this tree"),
      el("ul", {}, listed.branches.map((branch) => this.row(at, branch, listed))),
      el("small", {}, "They count in no score, and are kept outside the run, in ",
        el("code", {}, listed.folder), "."));
  }

  row(at, branch, listed) {
    const isOpen = (what) => this.open?.id === branch.id && this.open.what === what;
    const isChosen = branch.turns.includes(at.turn);
    const act = (name) => this.act(name, at, branch);
    return el("li", { key: branch.id, class: isChosen && "current" },
      el("div", { class: "controls" },
        el("span", { class: "branch-name" }, branchName(branch)),
        branchState(branch),
        listed.models && el("span", { class: "last choice" }, this.buttons(branch, isOpen, act))),
      branch.error && el("p", { class: "bad", key: "error" }, branch.error),
      branch.divergence && divergenceNote(branch),
      branch.notes.map((note) => el("p", { class: "warn", key: note }, note)),
      branch.elsewhere && el("p", { class: "faint", key: "elsewhere" },
        "It was made in ", el("code", {}, branch.elsewhere), ", a run with the same settings."),
      isOpen("delete") && this.confirmation(branch, act),
      isOpen("save") && !branch.doing && this.saving.nodes(at, branch, listed.file),
      el("p", { class: "bad", role: "alert" }, this.news?.id === branch.id && this.news.text));
  }

  buttons(branch, isOpen, act) {
    if (branch.doing) {
      return el("button", { onclick: () => act("stop") }, "Stop ", el("kbd", {}, "Esc"));
    }
    const opener = (what, label) => {
      const onclick = () => {
        this.open = isOpen(what) ? null : { id: branch.id, what };
        this.redraw();
      };
      return el("button", { key: what, onclick, "aria-expanded": String(isOpen(what)) }, label);
    };
    if (branch.stored_turns === 0) return el("button", { onclick: () => act("delete") }, "Dismiss");
    if (branch.turns.length === 0) return opener("delete", "Delete");
    return [opener("save", "Save as a demonstration"), opener("delete", "Delete")];
  }

  confirmation(branch, act) {
    const others = branch.below === 1 ? "the branch that leaves" : "the branches that leave";
    return el("div", { class: "controls", key: "delete" },
      `Delete its ${counted(branch.stored_turns, "turn")}`,
      branch.below ? `, and ${others} it?` : "?",
      el("button", { class: "bad", onclick: () => act("delete") }, "Delete for good"));
  }

  async act(name, at, branch) {
    this.news = null;
    try {
      await postAction(name, { run: at.run, tree: at.tree, branch: branch.id });
    } catch (error) {
      this.news = { id: branch.id, text: error.message };
    }
    const holdsChosen = [...branch.turns, ...branch.turns_below].includes(at.turn);
    if (name === "delete" && !this.news && holdsChosen) {
      go({ turn: branch.parent, episode: null }, { replace: true });
    }
    refresh();
  }
}

// Where a branch starts and who played it, with links to its first and its last turn.
function branchName(branch) {
  const { first, turns } = branch;
  if (turns.length === 0) return `From turn ${first}`;
  const to = (id, text) => el("a", { href: link({ turn: id, episode: null }) }, text);
  const last = turns.length > 1 && [" to ", to(turns.at(-1), `turn ${first + turns.length - 1}`)];
  return [to(turns[0], `Turn ${first}`), last, el("small", {}, ` · ${branch.by.join(", then ")}`)];
}

// What a branch is doing, or how its episode ended.
function branchState(branch) {
  const status = (look, ...text) => el("span", { class: look, role: "status" }, text);
  if (branch.doing) return status("growing", `${branch.doing}…`);
  if (!branch.outcome) {
    if (branch.divergence) return status("bad", "diverged");
    return branch.error ? status("bad", "not played") : status("faint", "stopped");
  }
  const reason = branch.reason && ` (${words(branch.reason)})`;
  const look = BRANCH_OUTCOME_LOOKS[branch.outcome] ?? "faint";
  return status(look, branch.outcome, reason, `, reward ${number(branch.reward)}`);
}

// Where a replay went otherwise, with the stored text beside today's.
function divergenceNote(branch) {
  const { turn, cause, stored, now } = branch.divergence;
  const id = branch.way[Math.max(turn, 1) - 1];
  const name = turn ? `turn ${turn}` : "the start";
  const where = id ? el("a", { href: link({ turn: id, episode: null }) }, name) : name;
  const side = (title, text, other) =>
    el("div", {},
      el("h3", {}, title),
      el("pre", { tabindex: 0 }, withDifferenceMarked(text, other)));
  const sides = [side("Stored", stored, now), side("Now", now, stored)];
  return el("div", { class: "divergence", key: "divergence" },
    el("p", { class: "bad" }, "The replay diverged at ", where, `: ${cause}.`),
    (stored || now) && el("div", { class: "sides" }, sides),
    el("small", {}, "Nothing was played after that. Restore the environment, fork before that ",
      "turn or, if the difference does not matter, start the viewer with ",
      el("code", {}, "--ignore PATTERN"), "."));
}

// A text with the part marked in which it differs from another. What lies far before is cut.
function withDifferenceMarked(text, other) {
  const shownBefore = 300;
  const shortest = Math.min(text.length, other.length);
  let start = 0;
  while (start < shortest && text[start] === other[start]) start++;
  let tail = 0;
  while (tail < shortest - start && text.at(-1 - tail) === other.at(-1 - tail)) tail++;
  const end = text.length - tail;
  const from = Math.max(0, start - shownBefore);
  return [
    from > 0 && "…",
    text.slice(from, start),
    el("mark", {}, text.slice(start, end)),
    text.slice(end),
  ];
}
