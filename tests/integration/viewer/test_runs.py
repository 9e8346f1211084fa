"""The list of runs, and one run's scores, curves and settings, in Chromium."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from forkgym.harness.viewer.report import write_report
from tests.support import kit, scored_runs
from tests.support.scored_runs import RELEASE, Essay, add_steps, long_training, quiz
from tests.support.stored_runs import rows
from tests.support.viewing import NASTY, at, served


def card(page, title):
    return page.locator(f'[data-card="{title}"]').first


def drawn_chart(page, title):
    chart = page.locator(".chart", has=page.get_by_role("heading", name=title, exact=True))
    expect(chart.locator(".scatterlayer .trace").first).to_be_attached()
    return chart


def point_at(chart, across, down=0.5):
    """The place on the screen at these shares of a chart's axes."""
    chart.scroll_into_view_if_needed()
    box = chart.locator(".nsewdrag").bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def assert_counts_lead_to_their_rows(page, at_least):
    expect(page.locator(".breakdowns").first).to_be_attached()
    expect(page.get_by_text("Counting causes")).to_have_count(0)
    links = page.locator("a.count").evaluate_all("all => all.map(a => [a.href, a.textContent])")
    assert len(links) >= at_least
    for href, count in links:
        page.goto(href)
        noun = "(task|tree)" if "by=tasks" in href else "episode"
        expect(page.locator(".pager [role=status]")).to_have_text(
            re.compile(f" of {count} {noun}s?, [^,]*s?(?<! so far)$")
        )
        page.evaluate("document.querySelector('.pager [role=status]').remove()")


def test_runs_are_sorted_filtered_and_ticked_and_a_reload_keeps_that(page):
    quiz("runs/weak", solves=range(6))
    quiz("runs/strong", solves=range(27))
    shutil.copytree(RELEASE / "train", "runs/seeds/0")
    shutil.copytree(RELEASE / "eval", "runs/broken")
    Path("runs/broken/summary.json").write_text("{")
    names = page.locator("[data-column=run] a")
    with served("runs") as url:
        page.goto(url)
        expect(names).to_have_text(["broken", "seeds/0", "strong", "weak"])
        expect(page.locator("[data-column=cause]")).to_contain_text("summary.json is damaged")
        page.get_by_role("button", name="success rate").click()
        expect(names).to_have_text(["strong", "weak", "seeds/0", "broken"])
        expect(page.locator("tbody tr").first).to_contain_text("30 of 30 tasks0.900 [0.73")
        page.keyboard.press("/")
        page.keyboard.type("QUIZ eval")
        expect(names).to_have_text(["strong", "weak"])
        page.get_by_label("Tick all").check()
        page.reload()
        expect(names).to_have_text(["strong", "weak"])
        expect(page.get_by_label("Tick weak")).to_be_checked()
        page.keyboard.press("c")
        expect(page.get_by_role("heading", name="Comparing 2 runs")).to_be_visible()


def test_a_run_is_seen_to_go_to_die_and_to_finish(page):
    env = f"{scored_runs.__file__}:Stalling"
    command = kit.command("eval", "--env", env, "--model", "oracle", "--out", "runs/a")
    shutil.copytree(RELEASE / "eval", "runs/z")
    row = page.locator("tbody tr").first
    with served("runs") as url:
        page.goto(url)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
            try:
                expect(row).to_contain_text("running12 of 30 tasks1.000")
            finally:
                run.kill()
        page.get_by_role("link", name="a", exact=True).click()
        expect(page.locator(".run-badge")).to_have_text("stopped12 of 30 tasks")
        expect(page.locator(".notice")).to_contain_text("Its process has died")
        Path("go").touch()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        expect(page.locator(".run-badge")).to_have_text("finished30 of 30 tasks")
        expect(card(page, "success rate")).to_contain_text("95%: [0.886, 1.000]")


def test_every_count_of_an_evaluation_leads_to_as_many_rows(page):
    # More causes than a summary names, and earlier attempts, which no count includes.
    quiz("run", solves=[29], errors=range(22), crashes=[22, 23], stalls=[24], attempts={"count": 2})
    with served("run") as url:
        page.goto(url)
        expect(card(page, "success rate")).to_contain_text("0.033")
        expect(card(page, "errors")).to_have_text("errors44counted as failures")
        expect(page.get_by_role("link", name="All, with 2 rarer causes")).to_be_visible()
        assert_counts_lead_to_their_rows(page, at_least=35)


@pytest.mark.parametrize("is_report", [False, True])
def test_a_training_run_has_intervals_and_its_points_and_counts_lead_to_rows(page, is_report):
    shutil.copytree(RELEASE / "train", "run")
    write_report("run", "report.html", 5)
    with served("run") as url:
        page.goto(Path("report.html").absolute().as_uri() if is_report else url)
        expect(card(page, "mean reward")).to_contain_text("before training: 0.000 [0.000, 0.793]")
        chart = drawn_chart(page, "mean reward")
        dot = chart.locator(".trace").first.locator(".point").last.bounding_box()
        page.mouse.move(dot["x"] + 3, dot["y"] + 3)
        expect(chart.locator(".chart-tip")).to_contain_text("trainstep 2: 0.6")
        page.mouse.click(dot["x"] + 3, dot["y"] + 3)
        episodes = rows("run/metrics.jsonl")[1]["episodes"]
        expect(page.locator(".pager")).to_contain_text(f"of {episodes} episodes")
        assert "set=trees&step=2" in page.url
        page.go_back()
        drawn_chart(page, "mean reward").locator(".chart-area").focus()
        for key in ("Home", "ArrowDown", "Home", "Enter"):
            page.keyboard.press(key)
        expect(page).to_have_url(re.compile("set=validation&step=0"))
        page.go_back()
        assert_counts_lead_to_their_rows(page, at_least=5)


def test_a_long_live_run_keeps_zoom_hover_and_typing_and_is_not_sent_again(page):
    def loss(step):
        return {"loss": step / 2}

    long_training("run", 10_000, loss)
    with served("run") as url:
        page.goto(at(url, page="run", run=".", metrics="loss", smooth=21))
        chart = drawn_chart(page, "loss")
        page.mouse.move(*point_at(chart, 0.3))
        page.mouse.down()
        page.mouse.move(*point_at(chart, 0.6), steps=3)
        page.mouse.up()
        expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
        page.get_by_label("Add a metric").fill("grad")
        page.mouse.move(*point_at(chart, 0.5))
        tip = chart.locator(".chart-tip")
        said = tip.text_content()
        step, value = (float(n.replace(",", "")) for n in re.findall(r"[\d,.]+", said)[:2])
        assert 4400 < step < 4600 and value == step / 2

        received = []
        page.on("response", lambda response: received.append(response))
        add_steps("run", range(10_001, 12_001), loss)
        page.wait_for_function("() => document.querySelector('.chart-plot').data[0].x[11999]")
        expect(page.locator(".run-badge")).to_have_text("stoppedstep 12,000 of 20,000")
        expect(tip).to_have_text(said)
        expect(page.get_by_label("Add a metric")).to_be_focused()
        expect(page.get_by_label("Add a metric")).to_have_value("grad")
        assert sum(int(each.headers["content-length"]) for each in received) < 100_000

        page.get_by_label("Add a metric").fill("grad_norm")
        page.keyboard.press("Enter")
        drawn_chart(page, "grad norm")
        page.get_by_role("button", name="Reset zoom").click()
        chart.locator(".chart-area").focus()
        page.keyboard.press("End")
        expect(tip).to_contain_text("step 12,000: 6,000 smoothed 5,997.5")


def test_selected_text_stays_while_the_scores_change(page):
    long_training("run", 1)
    Path("run/validation.jsonl").unlink()
    with served("run") as url:
        page.goto(url)
        card(page, "success rate").locator("b").select_text()
        add_steps("run", [2], lambda step: {"success_rate": 0.5})
        expect(page.get_by_role("heading", name="Training at step 2")).to_be_visible()
        assert page.evaluate("getSelection().toString()") == "0.750"


def test_plotly_is_loaded_only_for_curves_and_the_cards_do_not_wait_for_it(page):
    quiz("runs/essay", env=Essay, stalls=range(0, 30, 3))
    shutil.copytree(RELEASE / "train", "runs/train")
    write_report("runs/essay", "report.html", 1)
    assert "plotly.js v" not in Path("report.html").read_text()
    held = []
    page.route("**/plotly.js", lambda route: held.append(route))
    with served("runs") as url:
        page.goto(at(url, page="run", run="essay"))
        expect(page.get_by_role("heading", name="By level")).to_be_visible()
        expect(page.locator("main")).not_to_contain_text("success")
        assert held == []
        with page.expect_request("**/plotly.js"):
            page.goto(at(url, page="run", run="train"))
        expect(card(page, "success rate")).to_be_visible()
        expect(page.get_by_role("heading", name="All training")).to_be_visible()
        held[0].continue_()
        drawn_chart(page, "loss")


def test_settings_are_filtered_and_hold_no_key(unguarded_page):
    page = unguarded_page
    shutil.copytree(RELEASE / "eval", "run")
    config = Path("run/config.toml")
    own = f"[env_args]\napi_key = 'sk-a8Fk2LmQ9zXw41Tb'\nnote = '{NASTY}'\nbig = {2**62 + 1}\n"
    config.write_text(config.read_text().replace("[env_args]\n", own))
    with served("run") as url:
        page.goto(at(url, page="settings", run="."))
        page.get_by_label("Filter the settings").fill("ENV_ARGS")
        expect(page.locator("pre.setting")).to_have_text(["<secret>", NASTY, str(2**62 + 1)])
