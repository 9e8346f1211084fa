"""The viewer's comparison of runs, in Chromium, against what `forkgym compare` reports."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

import forkgym
from forkgym import UsageError
from forkgym.harness.viewer.report import write_report
from tests.support.scored_runs import Essay, answer, cut_short, long_training, quiz
from tests.support.viewing import NASTY, at, served, tree_keys

MARKUP = "<a href=x><b>bold %{y} $x$ &amp;"


def comparing(url, *runs, **place):
    return at(url, page="compare", runs="\n".join(runs), **place)


def report_of(folder):
    write_report(folder, "report.html", 1000)
    return Path("report.html").absolute().as_uri()


def listed_tasks(page, group):
    button = page.get_by_role("button", name=group)
    button.click()
    expect(button).to_have_attribute("aria-pressed", "true")
    return page.locator(".task-pairs td:first-child").all_text_contents()


def assert_agrees(page, reported, names, better):
    for name in names:
        found = reported[f"{name}_with_errors"]
        row = page.locator(".paired-figures tr", has_text=name.replace("_", " "))
        expected = [f"{found['baseline']:.3f}", f"{found['run']:.3f}"]
        expected.append(f"{found['difference']:+.3f} [{found['low']:+.3f}, {found['high']:+.3f}]")
        expect(row.locator("td > div")).to_contain_text(expected)
    for group, key in ((f"A {better}", "lost"), (f"B {better}", "gained")):
        assert sorted(listed_tasks(page, group)) == sorted(task["id"] for task in reported[key])


@pytest.mark.parametrize("is_report", [False, True])
def test_two_evaluations_agree_with_the_command_and_lead_to_both_trees(page, is_report):
    quiz("runs/a", solves=[*range(10), 20, 21], errors=[12], limit=26)
    renamed = [
        {"id": f"u{n}" if n == 15 else f"t{n}", "n": n, "level": n % 3} for n in range(2, 30)
    ]
    quiz("runs/b", solves=range(20), errors=[3], crashes=[4], data=renamed[::-1], samples=3)
    (reported,) = forkgym.compare("runs/a", "runs/b", quiet=True)["comparisons"]
    with served("runs") as url:
        page.goto(comparing(report_of("runs") if is_report else url, "a", "b"))
        expect(page.locator(".notice")).to_contain_text("24 in common, 2 only in the first, and 4")
        expect(page.locator(".paired-figures")).to_contain_text("on 24 common tasks")
        expect(page.locator(".task-pairs a").first).to_be_visible()
        assert "t15 / u15" in listed_tasks(page, "B solves more")
        for task in reported["gained"]:
            task["id"] = task["id"].replace("t15", "t15 / u15")
        assert_agrees(page, reported, ["success_rate", "mean_reward"], "solves more")
        assert listed_tasks(page, "only in A: 2") == ["t0", "t1"]
        assert len(listed_tasks(page, "only in B: 4")) == reported["left_out"]["only_in_run"]

        listed_tasks(page, "A solves more")
        others = page.locator(".task-pairs td:last-child")
        expect(others).to_have_text(["3 errors", "3 crashed", "3 failed", "3 failed"])
        links = page.locator(".task-pairs tbody tr").first.locator("a")
        for link, run in zip(links.all(), "ab", strict=True):
            assert f"run={run}&tree={tree_keys(f'runs/{run}')['t3']}" in link.get_attribute("href")
        settings = page.locator("section", has_text="Settings that differ")
        expect(settings.locator("tr", has_text="samples").locator("pre")).to_have_text(["2", "3"])
        expect(settings).not_to_contain_text("max_turns")


def test_without_a_notion_of_success_rewards_are_compared(page):
    quiz("runs/a", env=Essay, solves=range(5), errors=[29], crashes=[9])
    quiz("runs/b", env=Essay, solves=range(3, 8), crashes=[9, 10])
    (reported,) = forkgym.compare("runs/a", "runs/b", quiet=True)["comparisons"]
    with served("runs") as url:
        page.goto(comparing(url, "a", "b"))
        assert_agrees(page, reported, ["mean_reward"], "earns more")
        expect(page.locator("main")).not_to_contain_text("success")


def test_tasks_that_an_incomplete_run_did_not_reach_count_as_lost(page):
    quiz("runs/a", solves=range(5), limit=16)  # 5/16 is a tie between two roundings
    summary = quiz("runs/b", solves=range(9), limit=16)
    Path("runs/b/summary.json").write_text(json.dumps(summary | {"complete": False, "tasks": 14}))
    scores = Path("runs/b/scores.jsonl")
    scores.write_text("".join(scores.read_text().splitlines(keepends=True)[2:]))
    (reported,) = forkgym.compare("runs/a", "runs/b", quiet=True)["comparisons"]
    with served("runs") as url:
        page.goto(comparing(url, "a", "b"))
        expect(page.locator(".task-pairs td:last-child")).to_have_text(["not played"] * 2)
        assert_agrees(page, reported, ["success_rate", "mean_reward"], "solves more")


def test_what_the_command_refuses_is_shown_with_the_reason(page):
    quiz("runs/a")
    quiz("runs/costly", wrappers=[{"name": "call_cost", "cost": 1}], solves=[1])
    quiz("runs/other", data=[{"id": "t1", "n": 77}])
    quiz("runs/unfinished", solves=[0])
    cut_short("runs/unfinished", trees=4)
    reasons = {
        "costly": ("wrappers.0.cost is None and 1", "A solves more: 29"),
        "other": ("the task t1 has other content in each", "only in A: 30"),
        "unfinished": ("has not ended", "A solves more: 3"),
    }
    with served("runs") as url:
        for run, (reason, group) in reasons.items():
            with pytest.raises(UsageError, match=reason):
                forkgym.compare("runs/a", f"runs/{run}")
            page.goto(comparing(url, "a", run))
            expect(page.locator(".notice", has_text=reason).first).to_be_visible()
            expect(page.get_by_role("button", name=group)).to_be_visible()


def test_rows_from_the_index_give_the_figures_of_the_stored_scores():
    quiz("runs/a", solves=range(9), errors=[1, 20], crashes=[2], stalls=[3])
    quiz("runs/b", solves=range(5, 25), crashes=[7], samples=3)
    stored = answer("runs", "paired_figures", baseline="a", run="b")
    for run in "ab":
        cut_short(f"runs/{run}", trees=30)
    assert answer("runs", "paired_figures", baseline="a", run="b") == stored
    assert stored["figures"]["errors"] == {"baseline": 6, "run": 3}


@pytest.mark.parametrize("is_report", [False, True])
def test_curves_agree_with_the_command_and_names_stay_text(unguarded_page, is_report):
    def with_errors(step):
        lost = {"errors": step % 3, "lowest_reward": 0.0, "mean_reward_with_errors": 0.4}
        return lost | {"sampled_tokens": 7 * step, "mean_details": {NASTY: step}}

    page = unguarded_page
    long_training("runs/a", 8, with_errors)
    long_training(f"runs/{MARKUP}", 5, lambda step: {"lowest_reward": -3.0})
    config = Path("runs/a/config.toml")
    config.write_text(config.read_text().replace("max_turns = 16", "max_turns = 9"))
    shown = ["train/mean_reward", f"train/mean_details.{NASTY}"]
    lines = "() => document.querySelector('.chart-plot').data.map(({x, y}) => [x, y])"
    with served("runs") as url:
        page.goto(report_of("runs") if is_report else url)
        for axis, title in (("steps", "step"), ("tokens", "tokens"), ("seconds", "seconds")):
            page.goto(
                comparing(page.url.partition("#")[0], "a", MARKUP, metrics="\n".join(shown), x=axis)
            )
            expect(page.locator(".chart-axis").first).to_contain_text(title)
            page.wait_for_function(
                "title => document.querySelector('.chart-plot').layout?.uirevision.includes(title)",
                arg=title,
            )
            found = forkgym.compare("runs/a", f"runs/{MARKUP}", metric=shown[0], x=axis, quiet=True)
            for (xs, ys), group in zip(page.evaluate(lines), found["groups"], strict=True):
                assert xs == pytest.approx([point["x"] for point in group["points"]])
                assert ys == pytest.approx([point["mean"] for point in group["points"]])
        expect(page.locator(".chart h3")).to_have_text(shown)
        page.locator(".chart-area").first.focus()
        page.keyboard.press("Home")
        expect(page.locator(".chart-tip")).to_contain_text(MARKUP)
        page.get_by_role("button", name="all in one chart").click()
        names = [f"a: {shown[0]}", f"{MARKUP}: {shown[0]}", f"a: {shown[1]}"]
        expect(page.locator(".chart-legend span")).to_have_text(names)


def test_a_training_run_is_compared_with_its_own_start(page, toy):
    settings = toy | {"validation": {"tasks": 12, "every": 2}, "steps": 4, "tasks_per_step": 2}
    forkgym.train(**settings, out="run")
    solved = {step: set() for step in (0, 2, 4)}
    for tree in forkgym.read_trees("run/validation_trees.jsonl"):
        if tree.episodes()[0].success:
            solved[tree.meta["step"]].add(tree.task.id)
    assert solved[4] - solved[0]
    with served("run") as url:
        for address in (url, report_of("run")):
            page.goto(address)
            page.get_by_role("link", name="Which tasks changed?").click()
            expect(page.locator(".paired-figures")).to_contain_text(f"{len(solved[4]) / 12:.3f}")
            assert set(listed_tasks(page, "B solves more")) == solved[4] - solved[0]
            page.get_by_label("Step B").select_option("2")
            expect(page.locator(".paired-figures td > div").nth(2)).to_have_text(
                f"{len(solved[2]) / 12:.3f}"
            )
            assert set(listed_tasks(page, "B solves more")) == solved[2] - solved[0]


def test_the_choosers_name_the_compared_runs_after_other_runs_were_compared(page):
    for name in "abcd":
        quiz(f"runs/{name}", limit=2)
    with served("runs") as url:
        for first, second in ("ab", "cd", "bc"):
            page.goto(comparing(url, first, second))
            expect(page.locator(".task-pairs th").nth(1)).to_have_text(f"A: {first}")
            expect(page.get_by_label("Run A")).to_have_value(first)
            expect(page.get_by_label("Run B")).to_have_value(second)


def test_a_report_links_only_to_the_trees_that_it_holds(page):
    quiz("runs/a", limit=4)
    quiz("runs/b", limit=4, solves=[])
    write_report("runs", "report.html", 2)
    page.goto(comparing(Path("report.html").absolute().as_uri(), "a", "b"))
    expect(page.locator(".task-pairs").get_by_text("(left out)")).to_have_count(6)
    page.locator(".task-pairs td a").last.click()
    expect(page.locator(".tree-title h2")).to_have_text("Task t0")
