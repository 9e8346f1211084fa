// Shows the page that the address names, and keeps it up to date.

// Each page's maker by name. It returns `{node, async update(place)}`.
const pages = {};
const REFRESH_MS = 2000;
const SOON_MS = 200;
const RUN_TABS = { run: "Scores", episodes: "Episodes", settings: "Settings" };

const frame = {
  header: el("header"),
  problem: el("p", { class: "problem", role: "alert" }),
  holder: el("div"),
};
// The place of an address without parameters.
let homePlace = {};
let viewedFolder = null;
let shownPage = null;
const refreshing = { timer: null, isTimed: false, delay: REFRESH_MS };

// Whether the clock, and not the user, caused the update that is going on.
function isTimedRefresh() {
  return refreshing.isTimed;
}

// Have the next timed refresh come quickly, as while an index is filling.
function refreshSoon() {
  refreshing.delay = SOON_MS;
}

// Update the page now. A page gets one update at a time, and ends on the latest address.
async function refresh({ isTimed = false } = {}) {
  clearTimeout(refreshing.timer);
  refreshing.isTimed = isTimed;
  const page = pageFor(wholePlace());
  page.isOutdated = true;
  if (page.isUpdating) return;
  page.isUpdating = true;
  while (page.isOutdated && page === shownPage) {
    page.isOutdated = false;
    await updatePage(page);
  }
  page.isUpdating = false;
  if (page === shownPage) scheduleRefresh();
}

function wholePlace() {
  const place = currentPlace();
  return place.page ? place : { ...homePlace, ...place };
}

function scheduleRefresh() {
  if (isReport) return;
  const whenSeen = () => (document.hidden ? scheduleRefresh() : refresh({ isTimed: true }));
  refreshing.timer = setTimeout(whenSeen, refreshing.delay);
  refreshing.delay = REFRESH_MS;
}

// The page of a place: the one that is shown, or a new one if the page or the run differs.
function pageFor(place) {
  const identity = JSON.stringify([place.page, place.run]);
  if (identity === shownPage?.identity) return shownPage;
  boundKeys.clear();
  const make = Object.hasOwn(pages, place.page) ? pages[place.page] : unknownPage;
  shownPage = { identity, view: make(), scroll: history.state?.scroll ?? 0 };
  refill(frame.problem);
  refill(frame.holder, shownPage.view.node);
  scrollTo(0, 0);
  return shownPage;
}

function unknownPage() {
  const node = el("main", {}, el("p", {}, "There is no such page."));
  return { node, async update() {} };
}

async function updatePage(page) {
  const place = wholePlace();
  drawHeader(place);
  let problem = null;
  try {
    await page.view.update(place);
  } catch (error) {
    problem = error.message;
    if (error.name !== "Error") reportError(error);  // a fault of the page's own
  }
  if (page !== shownPage) return;
  patch(frame.problem, problem);
  if (page.scroll) scrollTo(0, page.scroll);  // only now is the page long enough
  page.scroll = 0;
}

function drawHeader(place) {
  const { run } = place;
  const runName = run === "." ? null : run;
  document.title = [runName ?? viewedFolder.name, "forkgym"].join(" · ");
  const tab = ([page, label]) => {
    const isCurrent = page === place.page || (page === "episodes" && place.page === "tree");
    return el("a", { href: linkTo({ page, run }), "aria-current": isCurrent && "page" }, label);
  };
  patch(
    frame.header,
    el("h1", {},
      el("a", { href: linkTo(homePlace) }, viewedFolder.name),
      runName && [" / ", el("a", { href: linkTo({ page: "run", run }) }, runName)]),
    run && runBadge(run),
    run && el("nav", {}, Object.entries(RUN_TABS).map(tab)),
    isReport && el("small", { class: "written" }, "as of ", changeTime(viewedFolder.time)),
    el("button", { class: "help", onclick: showKeys, title: "List the keys (?)" }, "Keys"),
  );
}

// Note the scroll position in the history's entry, for Back and for a reload.
function rememberScroll() {
  if (!shownPage || shownPage.scroll) return;
  history.replaceState({ scroll: scrollY }, "");
}

async function startViewer() {
  document.body.append(frame.header, frame.problem, frame.holder, keyHelp);
  viewedFolder = await ask("folder");
  homePlace = viewedFolder.is_run ? { page: "run", run: "." } : { page: "runs" };
  history.scrollRestoration = "manual";
  addEventListener("scrollend", rememberScroll);
  addEventListener("click", rememberScroll, { capture: true });
  addEventListener("hashchange", () => refresh());
  refresh();
}

// After this module has run to its end, by when every page has put itself in `pages`.
queueMicrotask(() => startViewer().catch((error) => refill(frame.problem, error.message)));
