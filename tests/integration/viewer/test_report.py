"""`forkgym view --html`, in Chromium."""

import shutil
from pathlib import Path

from playwright.sync_api import expect

from forkgym.harness.viewer.report import write_report
from tests.support import kit, written_runs
from tests.support.viewing import NASTY, at, evaluated, served


def test_a_report_needs_no_server_and_says_which_trees_it_leaves_out(page, unguarded_page):
    evaluated()
    assert "with 30 of 60 trees" in kit.cli("view", "run", "--html", "r.html", "--trees", 30).stdout
    shutil.rmtree("run")
    for each in (page, unguarded_page):
        each.goto(Path("r.html").absolute().as_uri())
        expect(each.locator("header")).to_contain_text("as of")
        each.get_by_role("link", name="Episodes", exact=True).click()
        expect(each.locator(".notice")).to_contain_text("holds 30 of the run's 60 trees")
        expect(each.locator("td.task a")).to_have_count(25)
        each.get_by_role("link", name="left out 60").click()
        expect(each.locator("td.task").first).to_contain_text("t1 (left out)")
        expect(each.locator("td.task a")).to_have_count(0)
        each.go_back()
        each.locator("td.task").get_by_role("link", name=NASTY).click()
        expect(each.locator(".message.tool")).to_contain_text(NASTY)
        each.keyboard.type("nn")
        expect(each.locator(".tree-title h2")).to_have_text("Task t6")


def test_each_run_of_a_folder_gets_its_share_of_a_report(page):
    for name, count in [("large", 40), ("small", 2), ("é <b>", 40)]:
        trees = [written_runs.saying(f"t{n}", name) for n in range(count)]
        written_runs.write(f"runs/{name}", "train", trees)
    assert "with 12 of 82 trees" in write_report("runs", "r.html", 12)
    for name, held in [("large", 5), ("small", 2), ("é <b>", 5)]:
        page.goto(at(Path("r.html").absolute().as_uri(), page="episodes", run=name))
        expect(page.locator("h1")).to_contain_text(name)
        expect(page.locator("td.task a")).to_have_count(held)


def test_a_report_filters_sorts_searches_and_counts_as_the_server_does(page):
    written_runs.varied("run")
    write_report("run", "r.html", 200)
    sorts = {
        "tasks": "task -solved reward -forks errors -truncated turns -tokens step",
        "episodes": "-task outcome -reward turns -tokens",
    }
    places = [{"by": by, "sort": sort} for by, each in sorts.items() for sort in each.split()]
    places += [
        {"q": "RIVER  lantern", "by": "episodes"},
        {"q": "question 3", "outcome": "failed\nerror"},
        {"q": "ow", "tool_error": "*", "step": "3-2"},
        {"set": "validation", "tag": "level: 1", "role": "fork"},
        {"by": "episodes", "start": "150"},
    ]

    def shown(url, place):
        page.goto("about:blank")
        page.goto(at(url, page="episodes", run=".", **place))
        page.locator("[data-answers]").wait_for()
        hashes = page.locator("main a").evaluate_all("all => all.map((a) => a.hash)")
        return page.locator("main").inner_text(), hashes

    with served("run") as url:
        for place in places:
            text, hashes = shown(url, place)
            assert "1 to" in text, place
            assert shown(Path("r.html").absolute().as_uri(), place) == (text, hashes), place
