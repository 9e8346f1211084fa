// The address holds all of a view's state, so a reload, Back and a copied link give the same view.

// The hash's parameters. The viewer's first page has none.
function currentPlace() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

// The href of a place. A parameter that is null or empty is left out.
function linkTo(place) {
  const given = Object.entries(place).filter(([, value]) => value != null && value !== "");
  return `#${new URLSearchParams(given)}`;
}

// The href of the current place with some parameters changed.
function link(changes) {
  return linkTo({ ...homePlace, ...currentPlace(), ...changes });
}

// Change some parameters. With `replace`, as for each typed letter, Back skips the change.
function go(changes, { replace = false } = {}) {
  const href = link(changes);
  if (href === location.hash) return;
  if (replace) history.replaceState(history.state, "", href);
  else history.pushState(null, "", href);
  refresh();
}

// The href of a run's episodes that pass some filters, each with one value or a list of them.
function rowsLink(run, filters = {}) {
  const joined = Object.entries(filters).map(([name, value]) => [name, [value].flat().join("\n")]);
  return linkTo({ page: "episodes", run, by: "episodes", ...Object.fromEntries(joined) });
}
