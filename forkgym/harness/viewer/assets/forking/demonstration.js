// The form that saves a branch as a demonstration, and says what will be trained on.

const SAVING_RESULTS = {
  added: "Saved.",
  replaced: "Saved, in place of this branch's earlier demonstration.",
  known: "The file holds this demonstration already, so nothing was added.",
};

class DemonstrationForm {
  constructor(redraw) {
    this.redraw = redraw;
    this.file = null;
    this.own = null;  // what was chosen for one branch, and what came of saving it
  }

  nodes(at, branch, usualFile) {
    const { refusal, turns, is_scored_here: isScoredHere } = branch.saving;
    if (refusal) return el("p", { class: "warn", key: "save" }, "It cannot be saved. ", refusal);
    const identity = `${branch.id} ${turns}`;
    if (this.own?.identity !== identity) this.own = { identity, first: branch.first };
    const own = this.own;
    const onsubmit = (event) => {
      event.preventDefault();
      this.save(at, branch, this.file ?? usualFile);
    };
    const oninput = (event) => {
      this.file = event.currentTarget.value;
    };
    const file = el("input", { value: this.file ?? usualFile, oninput, spellcheck: "false" });
    return el("form", { class: "saving", key: identity, onsubmit, "aria-label": "Save" },
      el("div", { class: "fork-fields" },
        forkField("File", file, { class: "fork-field wide" }),
        forkField("Train on", this.firstTurnChoice(turns))),
      el("p", {}, whatIsLearnt(own.first, branch.first, turns)),
      isScoredHere && el("p", { class: "warn" },
        "This evaluation scores the task. A model that learns it cannot be scored on it again."),
      branch.outcome !== "solved" && unsolvedConsent(branch.outcome),
      el("div", { class: "controls" }, el("button", { class: "primary" }, "Save")),
      el("p", { class: own.problem ? "bad" : "good", role: "status" }, own.problem ?? own.result));
  }

  firstTurnChoice(turns) {
    const onchange = (event) => {
      this.own.first = Number(event.currentTarget.value);
      this.redraw();
    };
    const option = (_, place) => {
      const first = place + 1;
      const selected = first === this.own.first;
      return el("option", { value: first, selected }, turnSpan(first, turns));
    };
    return el("select", { onchange }, Array.from({ length: turns }, option));
  }

  async save(at, branch, file) {
    const own = this.own;
    const body = { run: at.run, tree: at.tree, branch: branch.id, file, first_learnt: own.first };
    try {
      // The form is sent only once its box is ticked.
      const { result, flag } = await postAction("save", { ...body, even_if_unsolved: true });
      const command = el("code", {}, `forkgym sft --env ENV --model MODEL ${flag}`);
      own.result = [SAVING_RESULTS[result], " To train on it: ", command];
      own.problem = null;
    } catch (error) {
      own.problem = error.message;
    }
    this.redraw();
  }
}

function turnSpan(first, last) {
  return first === last ? `turn ${first}` : `turns ${first} to ${last}`;
}

// In words, which of an episode's turns carry a loss.
function whatIsLearnt(first, branchFirst, turns) {
  const learnt = `The model will learn ${turnSpan(first, turns)}`;
  if (first < branchFirst) {
    return `${learnt}, including the ${counted(branchFirst - first, "turn")} before this branch.`;
  }
  if (first === 1) return `${learnt}, which is the whole episode.`;
  return `${learnt}. It will be shown ${turnSpan(1, first - 1)}, without any loss.`;
}

// The box that must be ticked to save an episode that has not succeeded.
function unsolvedConsent(outcome) {
  const states = { unfinished: "has not ended", ended: "is not known to have succeeded" };
  return el("label", { class: "warn", key: "consent" },
    el("input", { type: "checkbox", required: true }),
    ` The episode ${states[outcome] ?? "did not succeed"}. Teach these replies all the same.`);
}
