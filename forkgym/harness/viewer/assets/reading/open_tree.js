// The tree that is open: its turns, linked to each other, and the answers that were asked so far.

class OpenTree {
  constructor(run, key) {
    this.about = { run, tree: key };
    this.answer = null; // to the question `tree`
    this.turns = new Map();
    this.roots = [];
    this.asked = new Map();
  }

  // Asks for the outline, which the server sends again only if it has changed.
  async refresh() {
    if (this.answer && isReport) return;
    const known = this.answer ? { version: this.answer.version } : {};
    const answer = await ask("tree", { ...this.about, ...known });
    if (answer.turns && answer.version !== this.answer?.version) this.link(answer);
  }

  // Gives each turn the turn `above` it, those `below` it, its `siblings` and its `depth`.
  link(answer) {
    this.answer = answer;
    this.turns = new Map();
    this.roots = [];
    // Turns that were made in the viewer come last, so that stored branches keep their numbers.
    const entries = answer.turns.toSorted((a, b) => a.added - b.added);
    for (const entry of entries) {
      const above = this.turns.get(entry.parent);
      const siblings = above?.below ?? this.roots;
      const depth = above ? above.depth + 1 : 0;
      const turn = { ...entry, entry, above, siblings, depth, below: [] };
      siblings.push(turn);
      this.turns.set(turn.id, turn);
    }
    this.isTrained = entries.some((entry) => entry.advantage != null);
  }

  // The answer to a question about a turn, or about the tree. It is asked once, unless it fails.
  ask(name, turn) {
    const key = [name, turn?.id, turn?.stamp].join(" ");
    if (!this.asked.has(key)) {
      const answer = ask(name, turn ? { ...this.about, turn: turn.id } : this.about);
      answer.catch(() => this.asked.delete(key));
      this.asked.set(key, answer);
    }
    return this.asked.get(key);
  }

  // The messages and the tools that were added before a turn.
  async prompt(turn) {
    if (turn.prompt == null) return { messages: [], tools: null };
    return this.ask("prompt", this.turns.get(turn.prompt));
  }

  // The chosen turn and its episode at an address, or null if the tree has no such turn.
  chosenAt(address) {
    const last = this.turns.get(address.episode);
    const id = address.turn ?? address.episode;
    const turn = id == null ? this.roots[0] : this.turns.get(id);
    if (!turn) return null;
    const liesOnEpisode = last && turnsDownTo(last).includes(turn);
    return { turn, episode: turnsDownTo(endOfEpisode(liesOnEpisode ? last : turn)) };
  }
}

// An episode's turns from its first down to this one.
function turnsDownTo(turn) {
  const turns = [];
  for (let each = turn; each; each = each.above) turns.push(each);
  return turns.reverse();
}

// The turn that continues an episode. A stored one never runs on into turns made in the viewer.
function nextInEpisode(turn) {
  return turn.below.find((next) => next.added === turn.added);
}

// The last turn of the first episode that passes through a turn.
function endOfEpisode(turn) {
  let last = turn;
  while (nextInEpisode(last)) last = nextInEpisode(last);
  return last;
}
