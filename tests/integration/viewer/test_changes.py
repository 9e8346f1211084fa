"""The viewer while things change under it: its runs, its cache and its server. In Chromium."""

import shutil
import urllib.parse
from pathlib import Path

from playwright.sync_api import expect

from forkgym.core.cache import cache_folder
from forkgym.harness.viewer.workbench import Workbench
from tests.support import written_runs
from tests.support.scored_runs import quiz
from tests.support.viewing import at, served, viewing


def pager(page):
    return page.locator(".pager [role=status]")


def write(folder, count):
    written_runs.write(folder, "train", [written_runs.saying(f"t{n}", "hi") for n in range(count)])


def replace(run, by):
    Path(run).rename("replaced")
    Path(by).rename(run)


def test_the_rows_go_on_after_the_cache_was_deleted(page, monkeypatch):
    monkeypatch.setenv("FORKGYM_CACHE", str(Path("cache").absolute()))
    write("run", 1)
    with served("run") as url:
        page.goto(at(url, page="episodes", run=".", q="hi"))
        expect(pager(page)).to_have_text("1 to 1 of 1 tree, with 1 episode")
        shutil.rmtree("cache")
        write("run", 2)
        expect(pager(page)).to_have_text("1 to 2 of 2 trees, with 2 episodes")

        shutil.rmtree(cache_folder("viewer"))
        write("run", 3)
        Workbench("run").index(".")  # another viewer is first to make the index again
        expect(pager(page)).to_have_text("1 to 3 of 3 trees, with 3 episodes")


def test_a_deleted_run_is_said_to_be_gone_and_its_successor_has_its_own_tags(page):
    quiz("runs/a")
    quiz("next", limit=4, by=["n"])
    with served("runs") as url:
        page.goto(at(url, page="episodes", run="a"))
        expect(pager(page)).to_contain_text("of 30 tasks")
        shutil.rmtree("runs/a")
        expect(page.locator(".notice")).to_contain_text("There is no run 'a'")
        Path("next").rename("runs/a")
        expect(pager(page)).to_contain_text("of 4 tasks")
        expect(page.get_by_role("region", name="Tag")).to_contain_text("n: 3")


def test_a_comparison_follows_a_run_that_was_replaced(page):
    quiz("runs/a", limit=4)
    quiz("runs/b", limit=4)
    quiz("next", limit=4, solves=[], max_turns=7)
    with served("runs") as url:
        page.goto(at(url, page="compare", runs="a\nb"))
        expect(page.get_by_text("They have the same settings.")).to_be_visible()
        replace("runs/b", by="next")
        expect(page.get_by_role("button", name="A solves more: 4")).to_be_visible()
        expect(page.locator("pre.setting")).to_have_text(["2", "7"])


def test_a_page_says_how_to_go_on_after_its_server_was_started_again(page):
    write("run", 2)
    with viewing("run") as url:
        page.goto(at(url, page="episodes", run=".", q="t1"))
        expect(pager(page)).to_contain_text("of 1 tree")
    expect(page.locator(".notice")).to_contain_text("server does not answer")
    with viewing("run", "--port", urllib.parse.urlsplit(url).port) as new_url:
        expect(page.locator(".notice")).to_contain_text("add the part of the old one from #")
        page.goto(f"{new_url}#{page.url.partition('#')[2]}")
        expect(page.locator("td.task a")).to_have_text(["t1"])
