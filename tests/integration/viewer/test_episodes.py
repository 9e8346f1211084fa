"""Finding episodes, in Chromium."""

import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect

import forkgym
from forkgym.core import tree_format
from forkgym.core.messages import Message
from forkgym.core.tree import Turn
from forkgym.harness.runs import tree_store
from tests.support import scored_runs, written_runs
from tests.support.viewing import NASTY, at, evaluated, served, viewing


def episodes_at(url, **place):
    return at(url, page="episodes", run=".", **place)


def pager(page):
    return page.locator(".pager [role=status]")


def choose(page, kind, value, **how):
    page.get_by_role("region", name=kind).get_by_role("link", name=value).click(**how)


def append(trees):
    with Path("run/trees.jsonl").open("a") as file:
        file.writelines(tree_format.dumps(tree) + "\n" for tree in trees)


def test_a_view_survives_a_reload_and_back_and_its_text_stays_text(unguarded_page):
    page = unguarded_page
    evaluated()
    with viewing("run") as url:
        page.goto(url)
        page.get_by_role("link", name="Episodes", exact=True).click()
        expect(pager(page)).to_have_text("1 to 50 of 60 tasks, with 120 episodes")
        page.get_by_role("button", name="Next").click()
        expect(pager(page)).to_contain_text("51 to 60")
        choose(page, "Outcome", "failed")
        expect(pager(page)).to_have_text("1 to 15 of 15 tasks, with 30 episodes")
        page.get_by_role("button", name="task", exact=True).click()
        choose(page, "Tag", NASTY)
        page.get_by_label("Search").fill("<IMG  src")

        def assert_the_view():
            expect(page.locator("td.text mark").first).to_have_text("<img src")
            expect(page.locator("td.task a")).to_contain_text([NASTY, "t0", "t8", "t12"])
            expect(page.get_by_label("Search")).to_have_value("<IMG  src")
            expect(page.locator(".filters [aria-current]")).to_have_count(2)

        assert_the_view()
        page.reload()
        assert_the_view()
        page.locator("td.task a").first.click()
        expect(page.locator(".tree-title")).to_contain_text(NASTY)
        page.go_back()
        assert_the_view()
        page.go_back()
        expect(page.get_by_label("Search")).to_have_value("")


def test_the_server_answers_only_as_localhost_and_below_its_secret():
    written_runs.write("run", "train", [written_runs.saying("t", "hi")])
    with served("run") as url:
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(urllib.request.Request(url, headers={"Host": "other.example"}))
        for path in ("/", "/api/episodes?run=.", "/guess/api/episodes?run=."):
            with pytest.raises(urllib.error.HTTPError, match="403"):
                urllib.request.urlopen(urllib.parse.urljoin(url, path))


def test_a_row_opens_the_episode_that_failed_and_the_keys_go_through_all_that_did(page):
    trees = [written_runs.saying(f"t{n}", "right") for n in range(2)]
    for number, tree in enumerate(trees):
        tree.roots[0].success = True
        for rank in (1, 2):
            reply = Message("assistant", f"wrong-{number}-{rank}")
            tree.add(Turn(rank=rank, message=reply, terminated=True, success=False))
    written_runs.write("run", "train", trees)
    with served("run") as url:
        page.goto(episodes_at(url, outcome="failed"))
        page.locator("td.task a").first.click()
        for keys, reply, position in [("", "0-1", 1), ("nnn", "1-2", 4), ("np", "1-1", 3)]:
            page.keyboard.type(keys)
            expect(page.locator(".match-bar")).to_contain_text(f"{position} of 4 matching episodes")
            expect(page.locator(".message.assistant")).to_contain_text(f"wrong-{reply}")
        page.keyboard.press("u")
        expect(pager(page)).to_contain_text("2 trees, with 4 episodes")


def test_every_count_in_the_table_and_beside_it_leads_to_its_rows(page):
    written_runs.varied("run")
    with served("run") as url:
        start = episodes_at(url, step="3", tool="open")
        page.goto(start)
        expect(page.locator("tbody tr").first).to_be_visible()
        counts = page.locator(
            ".filters a:not([aria-current]), tbody tr:nth-child(2) td:not(.task) a"
        )
        links = counts.evaluate_all("all => all.map((a) => [a.href, a.lastChild.textContent])")
        assert len(links) > 20
        for href, count in links:
            page.goto("about:blank")
            page.goto(href)
            expect(pager(page)).to_contain_text(f" {count} episode")


def test_several_values_are_chosen_with_shift_and_a_bad_step_is_refused(page):
    trees = written_runs.varied("run")
    lasts = [e.last for tree in trees if tree.meta["step"] == 2 for e in tree.episodes()]
    expected = sum(bool(last.error) or not last.done for last in lasts)
    with served("run") as url:
        page.goto(episodes_at(url, by="episodes"))
        choose(page, "Outcome", "error")
        expect(page.locator(".filters [aria-current]")).to_have_count(1)
        choose(page, "Outcome", "unfinished", modifiers=["Shift"])
        page.get_by_label("Steps").fill("two")
        expect(page.locator(".notice")).to_contain_text("Give a step such as 7")
        page.get_by_label("Steps").fill("2")
        expect(pager(page)).to_contain_text(f"of {expected} episodes")


def test_a_link_copied_during_an_evaluation_opens_the_same_turn_after_it(page):
    evaluated()
    file = Path("run/trees.jsonl")
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines[::-1][:50]))
    with served("run") as url:
        page.goto(episodes_at(url))
        expect(pager(page)).to_contain_text("of 50 tasks")
        links = page.locator("td.task a").evaluate_all("all => all.map((a) => [a.href, a.text])")
        Path("draft").write_text("".join(lines))
        Path("draft").replace(file)
        for href, task in links:
            page.goto(href)
            expect(page.locator(".tree-title h2")).to_have_text(f"Task {task}")
        expect(page.locator(".message.assistant").last).to_contain_text("59")


def test_typed_text_the_focus_and_a_selection_stay_while_rows_come(page):
    written_runs.write("run", "train", [written_runs.saying("first", "reply one")])
    with served("run") as url:
        page.goto(episodes_at(url, by="episodes"))
        page.get_by_label("Search").press_sequentially("rep")
        expect(page.locator("td.text mark")).to_have_text("rep")
        append([written_runs.saying("second", "reply two", step=2)])
        expect(pager(page)).to_contain_text("of 2 episodes")
        page.keyboard.type("ly")
        expect(page.locator("td.text mark")).to_have_text(["reply", "reply"])

        page.locator("td.text div").last.select_text()
        append(written_runs.saying(f"t{n}", "reply", step=3) for n in range(60))
        expect(pager(page)).to_contain_text("of 62 episodes")
        assert page.evaluate("getSelection().toString()") == "reply one"
        page.evaluate("getSelection().removeAllRanges()")
        expect(page.locator("tbody tr")).to_have_count(50)


def test_back_returns_to_where_the_table_was_scrolled(page):
    written_runs.write("run", "train", [written_runs.saying(f"t{n}", "hi") for n in range(50)])
    with served("run") as url:
        page.goto(episodes_at(url))
        page.get_by_role("link", name="t49").click()
        expect(page.locator(".tree-title")).to_contain_text("t49")
        page.go_back()
        expect(page.get_by_role("link", name="t49")).to_be_in_viewport()


def test_a_run_without_a_notion_of_success_lists_no_failures(page):
    cut = written_runs.saying("cut", "hi")
    cut.roots[0].terminated, cut.roots[0].truncated = False, True
    written_runs.write("run", "train", [written_runs.saying("t", "hi"), cut])
    with served("run") as url:
        for by in ("tasks", "episodes"):
            page.goto(episodes_at(url, by=by))
            expect(page.get_by_role("region", name="Outcome")).to_contain_text("ended 2")
            expect(page.locator("main")).not_to_contain_text("solved")
            expect(page.locator("main")).not_to_contain_text("failed")


def test_one_task_is_followed_through_training(page):
    trees = [written_runs.saying(task, "hi", step) for step in (1, 2, 3) for task in ("a", "b")]
    for tree in trees:
        tree.roots[0].reward = tree.meta["step"] / 8 if tree.task.id == "a" else -1
    written_runs.write("run", "train", trees)
    with served("run") as url:
        page.goto(episodes_at(url))
        page.get_by_role("link", name="a", exact=True).first.click()
        page.get_by_role("link", name="This task over training").click()
        expect(page.locator("td.reward")).to_have_text(["0.125", "0.25", "0.375"])
        expect(page.locator(".chart .point")).to_have_count(3)
        page.locator(".chart-area").focus()
        page.keyboard.press("End")
        expect(page.locator(".chart")).to_contain_text("0.375")
        page.keyboard.press("Enter")
        expect(page.locator("td.reward")).to_have_text(["0.375"])


def test_a_narrow_window_cuts_nothing(page):
    written_runs.varied("run")
    page.set_viewport_size({"width": 360, "height": 700})
    with served("run") as url:
        for by in ("tasks", "episodes"):
            page.goto(episodes_at(url, by=by, q="river"))
            expect(page.get_by_role("button", name=f"by {by[:-1]}", pressed=True)).to_be_visible()
            edges = "all => all.map((cell) => cell.getBoundingClientRect().right)"
            assert 0 < max(page.locator("td").evaluate_all(edges)) <= 360


def test_enter_and_n_open_the_match_of_what_was_just_typed(page):
    written_runs.write("run", "train", [written_runs.saying(f"t{n}", f"is {n}") for n in range(9)])
    with served("run") as url:
        page.goto(episodes_at(url))
        expect(pager(page)).to_contain_text("of 9 trees")
        page.keyboard.type("/is 7\nn")
        expect(page.locator(".tree-title h2")).to_have_text("Task t7")


def test_in_a_mix_only_a_member_with_a_notion_of_success_fails(page):
    Path("tasks.jsonl").write_text('{"id": "theme"}\n')
    mix = [
        {"env": f"{scored_runs.__file__}:Quiz", "name": "quiz"},
        {"env": f"{scored_runs.__file__}:Essay", "name": "essay", "data": "tasks.jsonl"},
    ]
    forkgym.evaluate(mix=mix, model=lambda task, messages: "0", out="run", quiet=True)
    outcomes = page.get_by_role("region", name="Outcome")
    with served("run") as url:
        page.goto(url)
        expect(page.locator(".notice")).to_contain_text("There is no verdict from essay.")
        expect(page.locator("[data-card='mean reward']")).to_be_visible()
        expect(page.locator("[data-card='success rate']")).to_have_count(0)
        page.goto(episodes_at(url, sort="-task"))
        expect(outcomes).to_contain_text("failed or ended 30")
        expect(page.locator("td.solved")).to_contain_text(["\u2013", "0 of 1"])
        page.goto(episodes_at(url, by="episodes", env="essay"))
        expect(page.locator("td.outcome")).to_have_text(["■ ended"])
        expect(outcomes).to_have_text("Outcomeended 1")


def test_a_task_is_followed_through_more_trees_than_one_answer_holds(page):
    trees = [written_runs.saying("only", "hi", step) for step in range(1, 5003)]
    written_runs.write("run", "train", trees)
    with served("run") as url:
        page.goto(episodes_at(url, task=tree_store.problem_of(trees[0])))
        page.wait_for_function("() => document.querySelector('.chart-plot')?.data?.[0].x[5001]")
