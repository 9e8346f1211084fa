// The page `episodes`: search a run's episodes, filter them, and list them.

const ROWS_A_PAGE = 50;
const TYPING_PAUSE_MS = 200;

pages.episodes = () => {
  const node = el("main", { class: "finder" });
  const search = addressField("q", {
    type: "search",
    "aria-label": "Search",
    placeholder: "Search the text of all episodes  ( / )",
  });
  const steps = addressField("step", { "aria-label": "Steps", placeholder: "steps: 7 or 3-9" });
  const history = taskHistory();
  let answer = null;
  let openingAt = null;  // the address whose first match is to be opened

  onKey("/", "Search", () => search.node.select());
  onKey("n", "Open the first match", () => {
    openingAt = location.hash;  // the rows in sight may still be those of the last search
    refresh();
  });

  async function update(place) {
    const address = location.hash;
    search.show(place);
    steps.show(place);
    let refusal = null;
    try {
      const query = { ...selectionOf(place), start: place.start, size: ROWS_A_PAGE };
      answer = await askOfEpisodes("episodes", query);
    } catch (error) {
      refusal = error.message;
    }
    const hasSteps = answer?.has_steps || Boolean(place.step);
    patch(node,
      el("div", { class: "controls" },
        search.node,
        hasSteps && steps.node,
        choice({ tasks: "by task", episodes: "by episode" }, place.by ?? "tasks",
          (by) => go({ by, sort: null, start: null })),
        EPISODE_FILTERS.some((name) => place[name]) && clearingLink(place)),
      refusal ? el("p", { class: "notice", role: "alert" }, refusal) : results(place));
    if (refusal) return;
    if (isPartial(answer)) refreshSoon();
    if (address === openingAt && address === location.hash) openFirstMatch();
    if (place.task && answer.has_steps) await history.update(place);
  }

  function openFirstMatch() {
    const first = node.querySelector("td.task a");
    if (first || !isPartial(answer)) openingAt = null;
    first?.click();
  }

  function results(place) {
    // A script that drives the page can wait for the whole answer to the text that it typed.
    const answers = !isPartial(answer) && (place.q ?? "");
    return el("div", { class: "finder-body", "data-answers": answers },
      filterList(place, answer),
      el("div", {},
        findingNotices(place, answer),
        place.task && answer.has_steps && history.node,
        rowPager(place, answer),
        rowTable(place, answer)));
  }

  return { node, update };
};

// A text field whose value is a parameter of the address.
function addressField(name, attributes) {
  let timer = null;
  let shown = null;
  const handlers = { oninput: waitForPause, onkeydown: leaveOnEnter };
  const input = kept(el("input", { ...attributes, ...handlers, name, dir: "auto" }));

  function waitForPause() {
    clearTimeout(timer);
    timer = setTimeout(putInAddress, TYPING_PAUSE_MS);
  }

  // Outside the field, the page's keys work again.
  function leaveOnEnter(event) {
    if (event.key !== "Enter" || event.isComposing) return;
    putInAddress();
    input.blur();
  }

  function putInAddress() {
    if (!input.isConnected || input.value === shown) return;
    // Only a new search is a step in the history, and not each letter of it.
    const replace = Boolean(shown);
    shown = input.value;
    go({ [name]: shown, start: null }, { replace });
  }

  // Follow the address when something else has changed it, such as Back.
  function show(place) {
    const value = place[name] ?? "";
    if (value !== shown) input.value = value;
    shown = value;
  }

  return { node: input, show };
}

function clearingLink({ run, by, sort }) {
  return el("a", { href: linkTo({ page: "episodes", run, by, sort }) }, "Clear the filters");
}

// What the rows leave out: what is not read yet, damaged lines, and trees that a report lacks.
function findingNotices(place, answer) {
  const percent = (share) => `${Math.floor(100 * share)}%`;
  const notices = [...answer.problems];
  if (answer.indexed < 1) {
    notices.push(`${percent(answer.indexed)} of the run has been read so far.`);
  } else if (answer.searched < 1) {
    notices.push(`${percent(answer.searched)} of the text has been searched so far.`);
  }
  const { held, all } = answer.report ?? {};
  if (held < all) {
    notices.push(`This report holds ${number(held)} of the run's ${counted(all, "tree")}, evenly ` +
      "spread. The others are listed without a link, and their text is not searched.");
  }
  return el("div", {}, notices.map((text) => el("p", { class: "notice" }, text)));
}

// How many rows there are, and the buttons to the other pages of them.
function rowPager(place, answer) {
  const start = Number(place.start ?? 0);
  const byTask = place.by !== "episodes";
  const total = byTask ? answer.tasks : answer.episodes;
  const end = start + answer.rows.length;
  const range = answer.rows.length ? `${number(start + 1)} to ${number(end)} of ` : "";
  const noun = answer.has_steps ? "tree" : "task";
  const totals = byTask
    ? `${counted(total, noun)}, with ${counted(answer.episodes, "episode")}`
    : `${counted(total, "episode")}, in ${counted(answer.tasks, noun)}`;
  const lastStart = ROWS_A_PAGE * Math.floor((total - 1) / ROWS_A_PAGE);
  const button = (label, to, isPossible) =>
    el("button", { disabled: !isPossible, onclick: () => go({ start: to || null }) }, label);
  return el("div", { class: "controls pager" },
    el("span", { role: "status" }, range, totals, isPartial(answer) && " so far"),
    (start > 0 || end < total) && el("div", { class: "choice" },
      button("Previous", Math.max(0, Math.min(start - ROWS_A_PAGE, lastStart)), start > 0),
      button("Next", end, end < total)));
}
