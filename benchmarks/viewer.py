"""How soon the viewer opens and searches large runs in Chromium, and how much memory it takes.

    python -m benchmarks.viewer [--folder DIR] [RUN ...]

The runs are written directly. Their text is drawn from the source of Python's standard library, so
it has the words of real code and prose. With --folder, runs and indexes are kept for the next time.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from forkgym.core import tree_format
from forkgym.core.messages import Message, ToolCall
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn
from forkgym.harness.metrics import stats

SECONDS_TO_OPEN, SECONDS_TO_SEARCH = 2.0, 1.0
REPEATS = 5
NEEDLE = "walrus-7f3a"
"""It stands in one episode."""
SEARCHES = [
    NEEDLE,
    "valueerror",
    "if the file does not exist",
    "return self",
    "the",
    "th",
    "e",
    "qzq",
]
TASKS_A_STEP = 125


@dataclass(frozen=True)
class Shape:
    kind: str
    trees: int
    samples: int
    turns: int
    characters: int
    """Of one turn's reply and result."""


RUNS = {
    "10k": Shape("train", 1_250, 8, 6, 700),
    "100k": Shape("train", 12_500, 8, 6, 700),
    "100k-tasks": Shape("eval", 100_000, 1, 3, 300),
    "long": Shape("train", 250, 8, 30, 4_300),  # 32k tokens an episode
}


def write_run(folder, shape):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    corpus, luck = "".join(file.read_text("utf-8") for file in files), random.Random(0)

    def passage(length):
        start = luck.randrange(len(corpus) - length)
        return corpus[start : start + length]

    folder.mkdir(parents=True, exist_ok=True)
    whole, step = stats.Summary(shape.samples), stats.Summary()
    with open(folder / "trees.jsonl", "w") as trees, open(folder / "metrics.jsonl", "w") as metrics:
        for number in range(shape.trees):
            tree = _tree(shape, number, passage, luck)
            trees.write(tree_format.dumps(tree) + "\n")
            (whole if shape.kind == "eval" else step).add(tree)
            if shape.kind == "train" and (number + 1) % TASKS_A_STEP == 0:
                times = {"rollout_seconds": 1.0, "update_seconds": 1.0}
                metrics.write(
                    json.dumps({"step": tree.meta["step"], **step.figures(), **times}) + "\n"
                )
                step = stats.Summary()
    steps = shape.trees // TASKS_A_STEP
    summary = {"steps": steps}
    if shape.kind == "eval":
        planned = shape.trees * shape.samples
        summary = whole.figures() | {"complete": True, "planned_episodes": planned}
    (folder / "summary.json").write_text(json.dumps(summary))
    settings = f'env = "Made-v0"\nmodel = "none"\nsteps = {steps}\nsamples = {shape.samples}\n'
    (folder / "config.toml").write_text(f'{settings}[record]\nformat = 1\nkind = "{shape.kind}"\n')


def _tree(shape, number, passage, luck):
    is_evaluation = shape.kind == "eval"
    task = Task(id=number, n=number if is_evaluation else number % 500, level=number % 5)
    place = {"index": number} if is_evaluation else {"step": number // TASKS_A_STEP + 1}
    tree = Tree(task, meta={"seed": number, **place})
    prompt = (Message("system", "Answer with the tools."), Message("user", passage(200)))
    for rank in range(shape.samples):
        turn = None
        for _ in range(shape.turns):
            tool = luck.choice(["search", "open", "python", "edit", "test", "list"])
            call = ToolCall(tool, {"code": passage(shape.characters // 7)})
            result = passage(shape.characters * 5 // 7)
            turn = Turn(
                parent=turn,
                rank=0 if turn else rank,
                prompt=() if turn else prompt,
                message=Message("assistant", passage(shape.characters // 7), (call,)),
                observation=(Message("tool", result, name=tool, is_error=luck.random() < 0.05),),
                sampled_tokens=shape.characters // 14,
            )
            tree.add(turn)
        if luck.random() < 0.01:
            turn.error = f"The request {luck.randrange(10**6)} timed out."
        else:
            turn.terminated, turn.success = True, luck.random() < 0.5
            turn.reward = float(turn.success)
    if number == shape.trees // 2:
        turn.message = Message("assistant", f"It is {NEEDLE}.")
    return tree


@contextlib.contextmanager
def viewing(run):
    """Yield the address and the process of `forkgym view`."""
    command = [sys.executable, "-m", "forkgym", "view", str(run)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[3], server
        finally:
            server.terminate()


def index(run):
    """The CPU seconds until all rows are listed and until all text is searched, and the memory."""
    rows_seconds, peak = None, 0
    with viewing(run) as (url, server):
        while True:
            with urllib.request.urlopen(f"{url}api/episodes?run=.&q={NEEDLE}") as reply:
                answer = json.load(reply)
            peak = max(peak, server.memory_info().rss)
            seconds = sum(server.cpu_times()[:2])
            if answer["indexed"] == 1:
                rows_seconds = rows_seconds or seconds
                if answer["searched"] == 1:
                    assert answer["episodes"] == 1
                    return rows_seconds, seconds, peak
            time.sleep(2)


def visit(browser, run):
    """The seconds of one visit's opening and searches, and the server's memory after them.

    Opening lasts from the command until the scores and then the table of all episodes have shown.
    """
    page, seconds = browser.new_page(), {}
    time.sleep(1)  # for the tab's own start to end
    began = time.perf_counter()
    with viewing(run) as (url, server):
        page.goto(url)
        _wait_for(page, ".card")
        page.goto(f"{url}#page=episodes&run=.")
        _wait_for(page, '[data-answers=""]')
        seconds["open"] = time.perf_counter() - began
        for text in SEARCHES:
            began = time.perf_counter()
            page.get_by_label("Search").fill(text)
            _wait_for(page, f"[data-answers={json.dumps(text)}]")
            seconds[text] = time.perf_counter() - began
        memory = server.memory_info().rss
    page.close()
    return seconds, memory


def _wait_for(page, selector):
    """Look every 10 ms. Playwright's own waiting backs off to half a second."""
    page.evaluate(
        """async (selector) => {
            const deadline = Date.now() + 60_000;
            while (!document.querySelector(selector)) {
                if (Date.now() > deadline) throw new Error(document.body.innerText);
                await new Promise((resolve) => setTimeout(resolve, 10));
            }
        }""",
        selector,
    )


def measure(browser, folder, name):
    run, shape = folder / name, RUNS[name]
    if not (run / "config.toml").exists():
        write_run(run, shape)
    os.environ["FORKGYM_CACHE"] = str(cache := folder / f"{name}-cache")
    is_new = not cache.exists()
    rows_seconds, text_seconds, peak = index(run)
    visits = [visit(browser, run) for _ in range(REPEATS)]
    medians = {key: statistics.median(each[key] for each, _ in visits) for key in visits[0][0]}
    opening = medians.pop("open")
    stored = (run / "trees.jsonl").stat().st_size
    indexed = sum(file.stat().st_size for file in cache.rglob("*.sqlite*"))
    print(f"{name}: {shape.trees * shape.samples:,} episodes of {shape.turns} turns")
    print(f"  trees {stored / 1e6:,.0f} MB, index {indexed / 1e6:,.0f} MB")
    if is_new:
        times = f"rows {rows_seconds:.0f} s, text {text_seconds:.0f} s"
        print(f"  indexing, in CPU time: {times}, at most {peak / 1e6:.0f} MB")
    print(f"  opens in {opening:.2f} s; the server takes {max(m for _, m in visits) / 1e6:.0f} MB")
    print("  searches: " + ", ".join(f"{text!r} {taken:.2f} s" for text, taken in medians.items()))
    return opening < SECONDS_TO_OPEN and max(medians.values()) < SECONDS_TO_SEARCH


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=[*RUNS], help=f"of: {', '.join(RUNS)}")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        folder = options.folder or Path(scratch)
        # An installed package is compiled already, even where a checkout may not keep bytecode.
        if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
            os.environ["PYTHONPYCACHEPREFIX"] = scratch
        missed = [name for name in options.runs if not measure(browser, folder, name)]
    if missed:
        sys.exit(
            f"Over {SECONDS_TO_OPEN:g} s to open or {SECONDS_TO_SEARCH:g} s to search: {missed}"
        )


if __name__ == "__main__":
    main()
