"""The viewer, in Chromium."""

import contextlib
import shutil
import signal
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import forkgym
from forkgym.harness.viewer import run_data
from tests.support import kit
from tests.support.envs import Sums

pytestmark = pytest.mark.long

NASTY = "</script><script>window.hacked=1</script><img src=x onerror=window.hacked=1>"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        # Without the page's own policy, so that it is the escaping that is tested.
        made, problems = browser.new_page(bypass_csp=True), []
        made.on("pageerror", lambda error: problems.append(error))
        made.on("requestfailed", lambda request: problems.append(request.url))
        expect.set_options(timeout=30_000)
        yield made
        assert not made.evaluate("window.hacked")
        assert not [each for each in problems if "/api/" not in str(each)]


@contextlib.contextmanager
def viewing(run):
    with subprocess.Popen(kit.command("view", run), stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[3]
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def evaluated():
    def script(task, messages):
        if messages[-1].role != "tool":
            return kit.call("echo", {"text": NASTY})
        return str(task["n"]) if task["n"] % 4 else NASTY

    rows = [
        {"id": NASTY if n == 4 else f"t{n}", "n": n, "kind": (NASTY, "plain")[n % 2]}
        for n in range(60)
    ]
    forkgym.evaluate(env=Sums, model=script, data=rows, samples=2, out="run", quiet=True)


def test_an_evaluation_is_browsed_and_its_text_stays_text(page):
    evaluated()
    with viewing("run") as url:
        page.goto(url)
        expect(page.locator(".card").first).to_have_text("success rate0.75095%: [0.624, 0.844]")
        expect(page.locator(".pager")).to_contain_text("1 to 50 of 60")
        page.get_by_role("button", name="failed").click()
        page.get_by_role("button", name="task", exact=True).click()
        expect(page.locator("td.task")).to_contain_text([NASTY, "t0", "t8", "t12"])
        page.get_by_label("Filter").fill("HACKED=1> KIND")
        expect(page.locator(".pager")).to_contain_text("1 to 1 of 1")
        page.get_by_role("link", name=NASTY).click()
        expect(page.locator(".turn")).to_have_count(4)
        expect(page.locator(".message.tool pre")).to_have_text(NASTY)
        page.go_back()
        expect(page.get_by_label("Filter")).to_have_value("HACKED=1> KIND")
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(urllib.request.Request(url, headers={"Host": "other.example"}))
        for path in ("/", "/api/run", "/guess/api/run"):
            with pytest.raises(urllib.error.HTTPError, match="403"):
                urllib.request.urlopen(urllib.parse.urljoin(url, path))


def test_a_report_needs_no_server_and_runs_under_its_own_policy(page):
    evaluated()
    assert "with 30 of 60 trees" in kit.cli("view", "run", "--html", "r.html", "--trees", 30).stdout
    shutil.rmtree("run")
    for each in (page, page.context.browser.new_page()):
        each.goto(Path("r.html").absolute().as_uri())
        expect(each.locator("td.task a")).to_have_count(25)
        each.get_by_role("link", name=NASTY).click()
        expect(each.locator(".message.tool pre")).to_have_text(NASTY)


def test_a_training_run_is_followed_down_to_its_tokens(page, letters):
    settings = letters | {"growth": {"name": "tree"}, "tasks_per_step": 2, "out": "run"}
    forkgym.train(**settings, steps=1)
    with viewing("run") as url:
        page.goto(url)
        expect(page.locator(".pager")).to_contain_text("of 2")
        forkgym.train(**settings, steps=3)
        expect(page.locator(".pager")).to_contain_text("of 6")
        expect(page.locator(".chart").first.locator(".train circle")).to_have_count(3)
        page.locator("td.task a").first.click()
        *_, tree = forkgym.read_trees("run")
        turns = list(tree.turns())
        expect(page.locator(".turn")).to_have_count(len(turns))
        place, turn = next(
            (n, t) for n, t in enumerate(turns) if not t.parent and t.advantages[0][1]
        )
        page.locator(".turn").nth(place).click()
        page.get_by_role("button", name="tokens").click()
        title = page.locator("mark.trained").first.get_attribute("title")
        shown = [float(part.split()[-1]) for part in title.rpartition(": ")[2].split(", ")]
        assert shown == pytest.approx([turn.logprobs[0], turn.advantages[0][1]], abs=1e-3)
        expect(page.locator(".given")).to_contain_text(tree.task["prompt"])
        page.get_by_role("button", name="siblings").click()
        assert page.locator(".siblings > div").count() > 1


def test_a_large_table_comes_in_two_parts(monkeypatch):
    evaluated()
    monkeypatch.setattr(run_data, "_FIRST_BYTES", 2000)
    index = run_data.RunData("run").indexes["trees"]
    first = index.rows()
    rest = index.rows(first["version"], len(first["rows"]))
    assert first["rows"] and (first["whole"], rest["whole"]) == (False, True)
    assert [row[0] for row in first["rows"] + rest["rows"]] == list(range(60))


def test_a_live_evaluation_shows_each_task_once(page):
    evaluated()
    lines = Path("run/trees.jsonl").read_text().splitlines(keepends=True)
    for name in ("summary.json", "scores.jsonl"):
        Path("run", name).unlink()
    Path("run/trees.jsonl").write_text("".join(lines[:2]) + lines[2][:40])
    with viewing("run") as url:
        page.goto(url)
        expect(page.locator(".card").first).to_have_text("success rate0.500")
        with Path("run/trees.jsonl").open("a") as file:
            file.writelines([lines[2][40:], lines[0], lines[3]])
        expect(page.locator(".card").first).to_have_text("success rate0.750")
        expect(page.locator(".state")).to_have_text("not finished")
