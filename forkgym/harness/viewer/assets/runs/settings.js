// The page `settings`: a run's settings, without its keys.

pages.settings = () => {
  const node = el("main", { class: "settings-page" });
  let settings = null;
  onKey("/", "Filter the settings", () => node.querySelector("input").focus());

  async function update(place) {
    if (!settings || isTimedRefresh()) settings = await ask("settings", { run: place.run });
    const shown = settings.filter((pair) => hasAllWords(place.q, pair));
    const cells = ([name, value]) => [settingName(name), settingText(value)];
    patch(node,
      el("div", { class: "controls" },
        filterBox(place, "q", "Filter the settings"),
        el("span", { class: "faint" }, `${shown.length} of ${settings.length}`)),
      table(["setting", "value"], shown.map(cells)));
  }
  return { node, update };
};

// A setting's dotted name.
function settingName(name) {
  return el("code", {}, wrappable(name));
}

// A setting's value. A long one, such as a prompt, scrolls.
function settingText(text) {
  if (text == null) return el("span", { class: "faint" }, "not set");
  return el("pre", { class: "setting", dir: "auto" }, text);
}
