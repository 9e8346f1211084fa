// The page `settings`: a run's settings, without its keys.

pages.settings = () => {
  const node = el("main", { class: "settings-page" });
  let settings = null;
  onKey("/", "Filter the settings", () => node.querySelector("input").focus());

  async function update(place) {
    if (!settings || isTimedRefresh()) settings = await ask("settings", { run: place.run });
    const shown = settings.filter((pair) => hasAllWords(place.q, pair));
    patch(node,
      el("div", { class: "controls" },
        filterBox(place, "q", "Filter the settings"),
        el("span", { class: "faint" }, `${shown.length} of ${counted(settings.length, "setting")}`)),
      table(["setting", "value"], shown.map((pair) => pair.map(settingText))));
  }
  return { node, update };
};

// A setting's name or value. A long one, such as a prompt, scrolls.
function settingText(text) {
  if (text == null) return el("span", { class: "faint" }, "not set");
  return el("pre", { class: "setting", dir: "auto" }, text);
}
