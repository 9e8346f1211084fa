// The panel under the chosen turn: a form that starts a branch there, and the tree's branches.
// It stands between two turns, so it is closed unless the address has `fork`.

// Have the server do one of the actions of forking/actions.py. Throws an error for the user.
async function postAction(name, body) {
  const request = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    referrerPolicy: "same-origin",  // with the page's own policy, a browser may hide the origin
  };
  const reply = await fetch(`do/${name}`, request).catch(() => {
    throw new Error("The viewer's server does not answer. Is `forkgym view` still running?");
  });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

function forkPanel() {
  const node = kept(el("section", { class: "fork-panel", hidden: isReport }));
  if (isReport) return { node, async update() {} };

  let at = null;  // the run, the tree and the turn
  let point = null;  // the answer to `fork_point` there
  let listed = null;  // the answer to `branches`
  let followed = null;  // the branch whose newest turn is to be chosen, and the turn chosen so far
  const form = new ForkForm(draw, follow);
  const list = new BranchList(draw);
  let isOpen = false;
  let wantsFocus = false;
  onKey("f", "fork from this turn", () => setOpen(true));
  onKey("Escape", "stop this tree's growing branches", stopAll);
  // The shell leaves keys alone while the user is in a field.
  node.onkeydown = (event) => {
    if (event.key === "Escape") stopAll();
  };

  function setOpen(opens) {
    wantsFocus = opens;
    go({ fork: opens ? "open" : null }, { replace: true });
    refresh();
  }

  function stopAll() {
    for (const branch of listed?.branches ?? []) {
      if (branch.doing) list.act("stop", at, branch);
    }
  }

  function draw() {
    const onclick = () => setOpen(!isOpen);
    const opener = { class: "opener", onclick, "aria-expanded": String(isOpen) };
    patch(node,
      el("button", opener, "Fork from this turn ", el("kbd", {}, "f")),
      isOpen && el("div", { class: "panel" },
        forkFormOrWhyNot(form, at, point, listed),
        list.nodes(at, listed)));
  }

  function follow(branch) {
    followed = branch && { branch, chosen: at.turn, seen: turnsOf(branch).length };
    refresh();
  }

  function turnsOf(id) {
    return listed.branches.find((branch) => branch.id === id)?.turns ?? [];
  }

  // Choose each new turn of the followed branch, until the user chooses another.
  function keepUp() {
    if (!followed) return;
    const turns = turnsOf(followed.branch);
    if (at.turn !== followed.chosen || form.isBeingEdited) {
      followed = null;
    } else if (turns.length > followed.seen) {
      followed = { ...followed, chosen: turns.at(-1), seen: turns.length };
      form.willGoOnFrom(followed.chosen);
      go({ turn: followed.chosen, episode: null }, { replace: true });
    }
  }

  async function update({ place, turn }) {
    if (!place.fork) {
      isOpen = false;
      return draw();
    }
    const now = { run: place.run, tree: place.tree, turn: turn.id };
    const hasMoved = JSON.stringify(now) !== JSON.stringify(at);
    const hadFocus = node.contains(document.activeElement);
    [point, listed] = await Promise.all([
      hasMoved ? ask("fork_point", now) : point,
      ask("branches", { run: now.run, tree: now.tree }),
    ]);
    at = now;
    isOpen = true;
    draw();
    if (wantsFocus) form.focus(node);
    wantsFocus = false;
    if (hasMoved && hadFocus && followed?.chosen === at.turn) form.focus(node, { quietly: true });
    if (listed.branches.some((branch) => branch.doing)) refreshSoon();
    keepUp();
  }

  return { node, update };
}

function forkFormOrWhyNot(form, at, point, listed) {
  if (!point.is_on) {
    return el("p", { class: "faint" },
      "Forking is off. To type another reply or to sample one, start the viewer with ",
      el("code", {}, "--fork"), ". It then runs the environment's code.");
  }
  if (point.refusal) {
    return el("p", { class: "warn" }, "This turn cannot be forked. ", point.refusal);
  }
  return form.nodes(at, point, listed.models);
}
