"""Every page in light, in dark and in a narrow window, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.support.scored_runs import RELEASE, quiz
from tests.support.viewing import at, served, tree_keys

# Each text whose contrast is below 4.5, as WCAG defines it. A canvas mixes the backgrounds.
WEAK_TEXTS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  function luminance(colours) {
    for (const colour of colours) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => linear(c / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  }
  const backgrounds = (node) =>
    (node ? [...backgrounds(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  function contrast(node) {
    const style = getComputedStyle(node);
    const behind = luminance(backgrounds(node));
    const text = luminance([node instanceof SVGElement ? style.fill : style.color]);
    return Math.max(behind / text, text / behind);
  }
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeValue?.trim());
  return [...document.body.querySelectorAll("*")]
    .filter((node) => hasText(node) && node.checkVisibility() && !node.closest(":disabled"))
    .filter((node) => contrast(node) < 4.5)
    .map((node) => node.textContent);
}"""
CUT_CELLS = """() => [...document.querySelectorAll("td, .card, button, select, input")]
  .filter((node) => node.checkVisibility() && !node.closest(".tree-side"))
  .filter((node) => node.getBoundingClientRect().right > innerWidth)
  .map((node) => node.textContent)"""


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """The address of each kind of page, with a part of it that is drawn last."""
    runs = tmp_path_factory.mktemp("runs")
    quiz(runs / "a", limit=8, solves=range(3), errors=[4], crashes=[5], stalls=[6])
    quiz(runs / "b", limit=8, solves=range(2, 8), max_turns=3)
    shutil.copytree(RELEASE / "train", runs / "train")
    key = next(iter(tree_keys(runs / "train", step=1).values()))
    with served(runs) as url:
        yield [
            (at(url, page="runs"), ".run-list"),
            (at(url, page="run", run="a"), ".breakdowns table"),
            (at(url, page="episodes", run="a"), "td.solved"),
            (at(url, page="run", run="train"), ".xtick"),
            (at(url, page="episodes", run="a", by="episodes", q="say"), "td mark"),
            (at(url, page="compare", runs="a\nb"), ".task-pairs"),
            (at(url, page="settings", run="train"), "pre.setting"),
            (at(url, page="tree", run="train", tree=key), ".message.assistant"),
        ]


@pytest.mark.parametrize(("scheme", "width"), [("light", 1300), ("dark", 1300), ("dark", 400)])
def test_every_page_is_legible(page, places, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    for address, last_part in places:
        page.goto(address)
        expect(page.locator(last_part).first).to_be_visible()
        assert page.evaluate(WEAK_TEXTS) == [], address
        assert page.evaluate(CUT_CELLS) == [], address
