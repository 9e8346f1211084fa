// The filters beside the table. Each value has the number of episodes that it leads to.

const VALUES_IN_SIGHT = 6;
const VALUES_COUNTED = 100;  // MOST_VALUES in index/table.py
const LABEL_WORDS = {
  set: { trees: "training", validation: "validation" },
  role: { sample: "sample", fork: "fork", uncounted: "not counted" },
};
const LABEL_HINTS = {
  role: "Scores are over the samples. Earlier attempts, copies, reflections and unfinished " +
    "branches are not counted.",
};

// Whether a tree's environment has a notion of success. In a mix, only some may.
function isJudgedTree(tree, answer) {
  return answer.judged_envs.includes(tree.env);
}

// An outcome as it is shown. Where an environment has no notion of success, nothing has failed.
function outcomeWord(outcome, isJudged) {
  return outcome === "failed" && !isJudged ? "ended" : outcome;
}

// An outcome as a filter, which in a mix may span members with and without that notion.
function outcomeFilterWord(outcome, place, answer) {
  const chosen = chosenValues(place, "env");
  const envs = chosen.length ? chosen : (answer.counts.env ?? []).map(([env]) => env);
  if (!envs.length) return outcomeWord(outcome, answer.is_judged);
  const names = new Set(envs.map((env) => outcomeWord(outcome, answer.judged_envs.includes(env))));
  return [...names].sort().reverse().join(" or ");
}

function filterList(place, answer) {
  const isWide = matchMedia("(min-width: 901px)").matches;
  const active = ["task", "of", ...Object.keys(LABEL_KINDS)].filter((name) => place[name]).length;
  const groups = Object.keys(LABEL_KINDS).map((kind) => filterGroup(place, answer, kind));
  return el("details", { class: "filters", open: isWide },
    el("summary", {}, "Filters", active > 0 && ` (${active} on)`),
    singleFilter(place, answer, "task", "Task"),
    singleFilter(place, answer, "of", "One tree of the task"),
    groups,
    el("small", {}, "Counts are of episodes. Shift-click to choose several."));
}

// A filter that was set by a link, and can only be dropped here.
function singleFilter(place, answer, name, title) {
  return place[name] && el("section", { key: name },
    el("h3", {}, title),
    el("a", { href: link({ [name]: null, start: null }), "aria-current": "true" },
      el("span", { dir: "auto" }, answer.rows[0]?.tree.task ?? "chosen"), "×"));
}

function filterGroup(place, answer, kind) {
  const counts = new Map(answer.counts[kind] ?? []);
  const chosen = chosenValues(place, kind);
  // Every episode has these, so a single value tells nothing.
  const tellsNothing = ["set", "role", "held"].includes(kind) && counts.size < 2;
  if (!chosen.length && (!counts.size || tellsNothing)) return null;

  const values = [...new Set([...counts.keys(), ...chosen])];
  const isInSight = (value, index) => index < VALUES_IN_SIGHT || chosen.includes(value);
  const others = values.filter((value, index) => !isInSight(value, index));
  const isCut = counts.size === VALUES_COUNTED;
  const item = (value) => {
    const isUnknown = value === "*" || isCut;
    const count = counts.get(value) ?? (isUnknown ? null : 0);
    return filterLink(kind, value, labelWord(kind, value, place, answer), count, chosen);
  };
  return el("section", { key: kind, "aria-label": LABEL_KINDS[kind] },
    el("h3", { title: LABEL_HINTS[kind] }, LABEL_KINDS[kind]),
    values.filter(isInSight).map(item),
    others.length > 0 && el("details", {},
      el("summary", {}, `${others.length} more`),
      others.map(item),
      isCut && el("small", {}, `These are the ${VALUES_COUNTED} commonest. Search for others.`)));
}

function labelWord(kind, value, place, answer) {
  if (value === "*") return "any";
  if (kind === "outcome") return outcomeFilterWord(value, place, answer);
  if (kind === "truncated") return words(value);
  const known = LABEL_WORDS[kind] ?? {};
  return Object.hasOwn(known, value) ? known[value] : value;
}

// A click chooses a value alone, or drops it. With Shift, it joins the chosen ones.
function filterLink(kind, value, label, count, chosen) {
  const isChosen = chosen.includes(value);
  const others = chosen.filter((each) => each !== value);
  const choosing = (values) => ({ [kind]: values.join("\n"), start: null });
  function addWithShift(event) {
    if (!event.shiftKey) return;
    event.preventDefault();
    go(choosing(isChosen ? others : [...others, value]));
  }
  const href = link(choosing(isChosen ? others : [value]));
  return el("a", { key: value, href, "aria-current": isChosen && "true", onclick: addWithShift },
    el("span", { dir: "auto", title: label }, label), " ", count != null && number(count));
}
