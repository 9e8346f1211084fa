"""The panel for forking, in a browser."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

import forkgym
from forkgym.harness.viewer import report
from tests.support import faulty_server, viewing
from tests.support.faulty_server import chat
from tests.support.forking import dice_run, forking, roll_of

pytestmark = pytest.mark.long


def test_a_branch_is_typed_turn_by_turn_saved_and_deleted(unguarded_page):
    page = unguarded_page
    dice_run()
    note = f'a "b"\n{viewing.NASTY}'
    with forking() as client:
        first, second, _ = client.turns()
        page.goto(viewing.at(client.url, page="tree", turn=second, **client.about))
        panel = page.locator(".fork-panel")
        panel.get_by_role("button", name="Fork from this turn").click()
        panel.get_by_label("note").fill(note)
        panel.get_by_label("times").fill("many")
        panel.get_by_role("button", name="Play this reply").click()
        expect(panel.get_by_role("alert").first).to_contain_text("times must be JSON")

        page.goto(viewing.at(client.url, page="tree", turn=first, fork="open", **client.about))
        expect(panel.get_by_role("button", name="In place of turn 1")).to_be_visible()
        expect(panel.get_by_label("note")).to_have_value("")
        page.go_back()
        page.reload()
        expect(panel.get_by_label("note")).to_have_value(note)
        page.keyboard.press("f")
        expect(panel.get_by_label("Text")).to_be_focused()
        panel.get_by_label("times").fill("12345678901234567890")
        with page.expect_response("**/api/branches*"):  # a refresh keeps the focus
            pass
        page.keyboard.press("Control+Enter")

        expect(panel.get_by_role("button", name="After it", pressed=True)).to_be_visible()
        (rolled,) = client.ask("branches")["branches"][0]["turns"]
        (call,) = client.shown().turn(rolled).message.tool_calls
        assert call.arguments == {"times": 12345678901234567890, "note": note}
        expect(panel.get_by_label("Text")).to_be_focused()
        page.keyboard.type(roll_of(client, rolled))
        page.keyboard.press("Control+Enter")
        expect(panel.get_by_role("status").first).to_have_text("solved, reward 1.5")
        expect(page.locator(".turn.added")).to_have_count(2)

        panel.get_by_role("button", name="Save as a demonstration").click()
        expect(panel).to_contain_text("learn turns 2 to 3. It will be shown turn 1, without")
        panel.get_by_role("button", name="Save", exact=True).click()
        expect(panel).to_contain_text("Saved.")
        assert len([*forkgym.read_trees("demonstrations.jsonl")]) == 1

        panel.get_by_role("button", name="Delete").click()
        panel.get_by_role("button", name="Delete for good").click()
        expect(page.locator(".turn.added")).to_have_count(0)
        expect(panel.get_by_role("button", name="In place of turn 1")).to_be_visible()


def test_a_sampled_branch_is_followed_and_stopped_and_a_divergence_is_shown(unguarded_page):
    page = unguarded_page
    dice_run()
    call = {"id": "c", "type": "function", "function": {"name": "roll", "arguments": "{}"}}
    replies = [chat(tool_calls=[call]), chat(tool_calls=[call]), faulty_server.HANG]
    replies.append(faulty_server.HANG)
    with faulty_server.serve(lambda *_: replies.pop(0)) as url, forking() as client:
        page.goto(viewing.at(client.url, page="tree", turn=client.turns()[1], **client.about))
        panel = page.locator(".fork-panel")
        panel.get_by_role("button", name="Fork from this turn").click()
        panel.get_by_role("button", name="Let a model go on").click()
        panel.get_by_role("combobox", name="Model").select_option("endpoint")
        panel.get_by_label("Address").fill(url)
        panel.get_by_label("Model's name").fill(viewing.NASTY)
        panel.get_by_role("button", name="Sample").click()
        expect(panel.get_by_role("status")).to_have_text("Sampling turn 4…")
        expect(panel.get_by_role("button", name="In place of turn 3")).to_be_visible()
        panel.get_by_role("button", name="Stop").click()
        expect(panel.get_by_role("status")).to_have_text("unfinished, reward 0.75")
        panel.get_by_role("button", name="Sample").click()
        expect(panel.get_by_role("status")).to_have_text("Sampling turn 4…")
        page.keyboard.press("Escape")
        expect(panel.get_by_role("status")).to_have_text("unfinished, reward 0.75")

        panel.get_by_role("button", name="Save as a demonstration").click()
        panel.get_by_role("button", name="Save", exact=True).click()
        expect(panel.get_by_label("The episode has not ended")).to_be_focused()
        assert not Path("demonstrations.jsonl").exists()

        file = Path("run/dice.py")
        file.write_text(file.read_text().replace("You rolled", f"You {viewing.NASTY}"))
        panel.get_by_role("button", name="Sample").click()
        expect(panel).to_contain_text("diverged at turn 1: the environment answers differently")
        expect(panel.locator("mark")).to_have_text(["rolled", viewing.NASTY])


def test_the_panel_says_how_to_switch_forking_on_and_is_absent_from_a_report(page):
    dice_run()
    place = {"page": "tree", "run": ".", "tree": viewing.tree_keys("run")["a"], "fork": "open"}
    with viewing.served("run") as url:
        page.goto(viewing.at(url, **place))
        expect(page.locator(".fork-panel")).to_contain_text("--fork")
        expect(page.locator(".fork-panel form")).to_have_count(0)
    report.write_report("run", "report.html", 10)
    page.goto(viewing.at(Path("report.html").absolute().as_uri(), **place))
    expect(page.locator("#reader")).to_contain_text("Roll for a.")
    expect(page.locator(".fork-panel")).to_be_hidden()
