// The outline of the episode that is being read: one line for each turn.

class EpisodeOutline {
  constructor(moves) {
    this.moves = moves;
    this.heading = el("h3", {});
    this.list = el("div", { class: "outline-list", tabindex: 0, role: "listbox" });
    this.list.setAttribute("aria-label", "The episode's turns. Arrow keys choose one.");
    this.list.onkeydown = (event) => this.pressed(event);
    this.node = el("div", { class: "episode-outline" }, this.heading, this.list);
  }

  // Lists an episode's turns.
  draw({ turn, episode }) {
    const length = counted(episode.length, "turn");
    patch(this.heading, `This episode: ${length} `, endingSign(episode.at(-1)));
    patch(this.list, episode.map((each) => this.line(each, each === turn)));
    this.list.setAttribute("aria-activedescendant", `line-${turn.id}`);
  }

  // Scrolls to the chosen turn, if it has changed or the list has just come into sight.
  showChosen({ turn }) {
    const focus = this.list.clientHeight > 0 && turn.id; // a narrow window may hide the list
    if (focus !== this.focus) scrollPaneTo(this.list, this.list.children[turn.depth]);
    this.focus = focus;
  }

  // A turn's number, its call or reply, whether it met an error, and its reward.
  line(turn, isChosen) {
    const attributes = {
      key: turn.id,
      id: `line-${turn.id}`,
      class: turn.added ? "added" : "",
      role: "option",
      "aria-selected": String(isChosen),
      onclick: () => this.moves.choose(turn),
    };
    const siblings = turn.siblings.length;
    return el("div", attributes,
      el("span", { class: "faint" }, String(turn.depth + 1)),
      el("span", { class: "turn-label", dir: "auto" }, turnLabel(turn)),
      el("span", { class: "bad" }, turn.error ? "error" : turn.tool_errors && "tool error"),
      el("span", { class: "faint" }, siblings > 1 && `${siblings} branches`),
      el("span", { class: turn.reward === 0 ? "faint" : "", title: "reward" },
        number(turn.reward)));
  }

  // Moves by the arrow keys, Home and End.
  pressed(event) {
    const steps = { ArrowUp: -1, ArrowDown: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!steps) return;
    event.preventDefault();
    this.moves.along(steps);
  }
}
