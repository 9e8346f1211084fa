"""The page `tree`, in Chromium."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import forkgym
from forkgym.core import tree_format
from forkgym.core.messages import Message, ToolCall
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn
from forkgym.harness.viewer import links, report
from forkgym.harness.viewer.reading import questions
from forkgym.harness.viewer.workbench import Workbench
from tests.support.viewing import NASTY, at, evaluated, served

STORED = Path(__file__).parents[2] / "promised" / "format-1"
MATCHES = "[...CSS.highlights.get('searched') ?? []]"


def store(tree):
    """Make `run` an unfinished evaluation that holds this tree, or add a later version of it."""
    Path("run").mkdir(exist_ok=True)
    shutil.copy(STORED / "eval" / "config.toml", "run")
    with Path("run/trees.jsonl").open("a") as file:
        file.write(tree_format.dumps(tree) + "\n")


def new_tree(**meta):
    return Tree(Task({"id": "task", "big": 2**70}), meta={"index": 0, **meta})


def say(tree, parent, reply, result=None, **fields):
    """Add a turn that has a reply, and perhaps a tool's result."""
    message = Message("assistant", reply) if isinstance(reply, str) else reply
    observation = (Message("tool", result, name="look"),) if result else ()
    rank = len(parent.children if parent else tree.roots)
    turn = Turn(parent=parent, rank=rank, message=message, observation=observation, **fields)
    return tree.add(turn)


def play(tree, name, length, parent=None):
    """Add an episode whose turns say `NAME 1`, `NAME 2` and so on, and return those turns."""
    turns = []
    for number in range(1, length + 1):
        parent = say(tree, parent, f"{name} {number}", "a line\n" * 8)
        turns.append(parent)
    parent.terminated, parent.reward = True, 1.0
    return turns


def address(url, tree, **place):
    """The address of a tree. Turns among the parameters stand for their ids."""
    ids = links.turn_ids(tree)
    named = {name: ids.get(value, value) for name, value in place.items()}
    return at(url, **{"page": "tree", "run": ".", "tree": links.tree_key("trees", tree)} | named)


def box(page, tree, turn):
    return page.locator(f".turn[data-turn='{links.turn_ids(tree)[turn]}']")


def chosen(page):
    return page.locator(".exchange.chosen")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_text_is_rendered_and_stays_inert(unguarded_page):
    page, tree = unguarded_page, new_tree()
    reply = f"**Bold** {NASTY}\n![x](http://example.com/x.png) [y](javascript:hacked=1)\n<answer>"
    call = ToolCall("python", {"code": "import os\nprint(1)\n", NASTY: 2**70})
    result = "\x1b[31mred\x1b[0m a\u202eb\ud800\n" + NASTY
    first = say(tree, None, Message("assistant", reply, (call,)), result)
    say(tree, first, "שלום עולם!")
    store(tree)
    with served("run") as url:
        page.goto(address(url, tree))
        said = chosen(page).locator(".assistant > .said")
        expect(said).to_have_text(reply.replace("**", ""), use_inner_text=True)
        expect(said.locator("strong")).to_be_visible()
        expect(page.locator(".exchange :is(a, img, script)")).to_have_count(0)
        expect(page.locator(".call .as-line")).to_have_text(["import os", "print(1)"])
        expect(page.locator(".call dd").last).to_have_text(str(2**70))
        expect(page.locator(".tool .as-red")).to_have_text("red")
        assert page.locator(".message.tool .said").inner_text() == f"red ab\n{NASTY}"
        signs = [each.get_attribute("data-sign") for each in page.locator(".unseen").all()]
        assert signs == ["\\u202e", "\\ud800"]
        for where in (".turn .turn-label", ".outline-list .turn-label", ".exchange .as-text"):
            expect(page.locator(where).last).to_have_css("direction", "rtl")

        button(page, "raw").click()
        page.reload()
        expect(said).to_have_text(reply, use_inner_text=True)
        page.get_by_text("the task's fields").click()
        expect(page.locator(".tree-title dd").last).to_have_text(str(2**70))


def test_tools_attempts_and_rewritten_histories_are_shown(page):
    def tool(name):
        parameters = {"properties": {"city": {"type": "string", "description": "Where."}}}
        return {"function": {"name": name, "description": "Looks.", "parameters": parameters}}

    tree = new_tree(attempts=2)
    prompt = (Message("system", "Be brief."), Message("user", "Go."))
    first = say(tree, None, "one", "seen", prompt=prompt, tools=[tool("look"), tool("buy")])
    second = say(tree, first, "two", tools=[tool("look"), tool("pay")])
    third = say(tree, second, "three", history=(Message("user", "A summary."),), follows=first)
    say(tree, None, "again", prompt=prompt)
    store(tree)
    with served("run") as url:
        page.goto(address(url, tree))
        expect(page.locator(".turn").last).to_contain_text("try 2: again")
        page.get_by_text("tools on offer: look, buy").click()
        expect(page.locator(".offered-tool").first).to_have_text(
            "look Looks. city string, optional Where.", use_inner_text=True
        )
        expect(page.get_by_text("the tools change: added pay; removed buy")).to_be_visible()
        part = page.locator("details", has_text="all that the model saw")
        part.locator("summary").click()
        expect(part.locator(".said")).to_have_text([each.content for each in third.seen()])


def test_equal_siblings_stand_once_with_each_of_their_figures(page):
    tree = new_tree()
    tokens = {"action_ids": [1], "logprobs": [-1.0], "versions": [0], "terminated": True}
    for number, advantage in enumerate([0.5, -0.25, 0.5]):
        call = ToolCall("look", id=f"call-{number}")
        say(tree, None, Message("assistant", "", (call,)), advantages=[(1, advantage)], **tokens)
    say(tree, None, "other", **tokens)
    store(tree)
    with served("run") as url:
        page.goto(address(url, tree, reading="siblings"))
        expect(page.locator(".exchange")).to_have_count(2)
        rows = chosen(page).locator(".turn-figures")
        expect(rows).to_contain_text(["advantage 0.5", "advantage -0.25"])
        expect(rows.first.get_by_role("button")).to_have_text(["1", "3"])
        button(page, "Branch 2").press("Enter")
        expect(box(page, tree, tree.roots[1])).to_contain_class("chosen")
        expect(button(page, "Branch 2")).to_be_focused()


def test_a_long_episode_is_read_by_its_outline_and_asked_for_as_it_is_shown(page):
    tree = new_tree()
    trunk = play(tree, "trunk", 60)
    fork = play(tree, "fork", 40, parent=trunk[19])
    store(tree)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with served("run") as url:
        page.goto(address(url, tree, turn=trunk[9], episode=fork[-1]))
        expect(chosen(page).get_by_text("trunk 10")).to_be_in_viewport()
        lines = page.get_by_role("option")
        expect(lines.last).to_contain_text("fork 40")
        turns_asked = [each for each in asked if "/api/turn?" in each]
        assert len(set(turns_asked)) == len(turns_asked) < 30

        lines.nth(19).click()
        page.keyboard.press("ArrowDown")
        expect(chosen(page).get_by_text("fork 1")).to_be_in_viewport()
        page.keyboard.press("End")
        expect(chosen(page).get_by_text("fork 40")).to_be_in_viewport()
        expect(lines.last).to_be_in_viewport()
        expect(box(page, tree, fork[-1])).to_be_in_viewport()
        page.keyboard.press("[")
        expect(chosen(page).get_by_text("trunk 60")).to_be_in_viewport()
        page.locator(".exchange").nth(35).scroll_into_view_if_needed()
        expect(page.locator(".exchange").nth(35)).to_contain_text("trunk 36")


def test_folds_and_zoom_are_kept_in_the_address(page):
    tree = new_tree()
    episodes = [play(tree, f"e{number}", 30) for number in range(20)]
    store(tree)
    with served("run") as url:
        page.goto(address(url, tree, turn=episodes[1][1]))
        button(page, "fit").click()
        expect(page.locator(".turn")).to_have_count(600)
        expect(box(page, tree, episodes[-1][-1])).to_be_in_viewport()
        button(page, "Reset the zoom").click()
        button(page, "one episode").click()
        expect(page.locator(".turn")).to_have_count(19 + 30)
        box(page, tree, episodes[1][1]).locator(".fold").click()
        page.keyboard.press("-")
        expect(button(page, "Reset the zoom")).to_have_text("80%")
        page.locator(".canvas").hover()
        page.keyboard.down("Control")
        page.mouse.wheel(0, -200)
        page.keyboard.up("Control")
        expect(page).to_have_url(re.compile(r"zoom=1\.31"))

        page.reload()
        expect(page.locator(".turn")).to_have_count(19 + 2)
        expect(box(page, tree, episodes[1][1])).to_contain_text("28 more")
        expect(button(page, "Reset the zoom")).to_have_text("132%")
        page.go_back()
        expect(page.locator(".turn")).to_have_count(19 + 30)
        page.go_forward()
        expect(page.locator(".turn")).to_have_count(19 + 2)
        page.keyboard.press("j")  # into the fold, which opens
        expect(box(page, tree, episodes[1][2])).to_contain_class("chosen")


def test_an_unknown_tree_or_turn_is_named_and_no_other_is_shown(page):
    tree = new_tree()
    play(tree, "only", 2)
    store(tree)
    with served("run") as url:
        page.goto(address(url, tree))
        expect(chosen(page)).to_be_visible()
        page.goto(address(url, tree, turn="gone"))
        expect(page.locator("main .notice")).to_contain_text("This tree has no turn gone.")
        expect(chosen(page)).to_be_hidden()
        page.get_by_role("link", name="Read the tree from its start.").click()
        expect(chosen(page)).to_contain_text("only 1")
        page.goto(address(url, tree, turn=tree.roots[0], episode="gone"))
        expect(page.locator("main .notice")).to_contain_text("lacks the episode")
        page.goto(at(url, page="tree", run=".", tree="gone"))
        expect(page.locator("main .notice")).to_contain_text("no such tree")
        expect(page.locator(".canvas")).to_be_hidden()


def test_a_match_is_marked_and_brought_into_sight_wherever_it_hides(page):
    tree = new_tree()
    prompt = (Message("system", "Mind the\n  walrus."), Message("user", "Go."))
    first = say(tree, None, "start", prompt=prompt)
    turns = play(tree, "filler", 12, parent=first)
    turn = turns[9]
    turn.message = Message("assistant", "So:\na **bold** claim", reasoning="an otter swims")
    huge = "hay\n" * 200_000 + "a \x1b[31mneedle\x1b[0m (here)\n" + "hay\n" * 20_000
    turn.observation = (Message("tool", huge),)
    turn.details = {"note": "one heron"}
    turn.history = (Message("user", "a forgotten lynx"),)
    store(tree)
    is_in_sight = f"""() => {{
        const [range] = {MATCHES};
        const {{ x, y, height }} = range?.getClientRects()[0] ?? {{}};
        const found = height && document.elementFromPoint(x + 1, y + height / 2);
        return found && range.intersectsNode(found);
    }}"""
    searches = ["THE walrus", "otter", "a **bold** claim", "a needle (here)", "heron", "lynx"]
    with served("run") as url:
        for searched in searches:
            page.goto(address(url, tree, turn=turn, q=searched))
            page.reload()
            expect(chosen(page)).to_be_attached()
            assert page.evaluate(f"{MATCHES}.length") == 1, searched
            page.wait_for_timeout(100)  # the sections around it load, and must not push it away
            assert page.evaluate(is_in_sight), searched


def test_a_growing_tree_is_redrawn_and_the_reader_is_left_alone(page):
    tree = new_tree()
    turns = play(tree, "first", 12)
    turns[5].details = {"note": "kept open"}
    store(tree)
    state = """() => [
        document.querySelector(".exchange.chosen").getBoundingClientRect().top,
        getSelection().toString(),
        document.activeElement.textContent,
        document.querySelector(".chosen details").open,
    ]"""
    with served("run") as url:
        page.goto(address(url, tree, turn=turns[5]))
        chosen(page).get_by_text("details: note").click()
        chosen(page).get_by_text("first 6").select_text()
        with page.expect_response(re.compile(r"api/tree\?.*version=")) as unchanged:
            page.locator("#reader").evaluate("reader => reader.scrollBy(0, 37)")
        assert [*unchanged.value.json()] == ["version"]
        before = page.evaluate(state)
        assert before[1:] == ["first 6", "details: note", True]
        play(tree, "second", 3)[-1].reward = 0.0
        store(tree)
        expect(page.locator(".turn")).to_have_count(15)
        top, *rest = page.evaluate(state)
        assert top == pytest.approx(before[0], abs=1) and rest == before[1:]


def test_a_turn_made_in_the_viewer_is_dashed_and_enters_no_stored_value(page, monkeypatch):
    tree = new_tree()
    first, _ = play(tree, "stored", 2)
    store(tree)
    stored = Workbench("run").tree(".", links.tree_key("trees", tree))
    added = say(tree, first, "typed", terminated=True, reward=-5.0)
    ids = links.turn_ids(tree)
    values = {turn: 1.0 for turn in ids if turn is not added}
    grown = dataclasses.replace(stored, tree=tree, ids=ids, values=values, added={added})
    monkeypatch.setattr(Workbench, "tree", lambda *_: grown)
    with served("run") as url:
        page.goto(address(url, tree, turn=added))
        expect(box(page, tree, added)).to_have_css("border-top-style", "dashed")
        expect(box(page, tree, first)).to_have_css("border-top-style", "solid")
        headings = page.locator(".exchange > header")
        expect(headings).to_contain_text(["value 1", "value -5"])


def test_a_stored_training_run_is_read_down_to_its_tokens(page):
    shutil.copytree(STORED / "train", "run")
    tree, turn = next(
        (tree, turn)
        for tree in forkgym.read_trees("run")
        for turn in tree.roots
        if turn.advantages and turn.advantages[0][1]
    )
    with served("run") as url:
        page.goto(address(url, tree, turn=turn))
        expect(page.locator(".turn")).to_have_count(len([*tree.turns()]))
        button(page, "advantage").click()
        expect(box(page, tree, turn)).to_have_attribute("title", re.compile("advantage"))
        button(page, "tokens").click()
        chosen(page).locator("pre.tokens").press("ArrowRight")
        readout = page.locator(".token-readout").inner_text()
        shown = [float(part.split()[-1]) for part in readout.rpartition(": ")[2].split(", ")]
        assert shown == pytest.approx([turn.logprobs[0], turn.advantages[0][1]], abs=1e-3)
        expect(chosen(page).locator("pre.tokens")).to_contain_text(turn.prompt[-1].content)


def test_a_report_holds_every_turn_and_says_which_tokens_it_lacks(page, monkeypatch):
    tree = new_tree()
    tokens = {"action_ids": [7, 8], "logprobs": [-1.0, -2.0], "versions": [0, 0]}
    for name in ("first", "second"):
        say(tree, None, name, prompt=(Message("user", "Shared prompt."),), **tokens)
    store(tree)
    monkeypatch.setattr(questions, "REPORTED_TOKEN_BYTES", 1)
    report.write_report("run", "report.html", 1)
    shutil.rmtree("run")
    page.goto(address(Path("report.html").absolute().as_uri(), tree, turn=tree.roots[1]))
    expect(chosen(page).locator(".said")).to_have_text(["Shared prompt.", "second"])
    button(page, "tokens").click()
    expect(chosen(page)).to_contain_text("only for a tree's first episodes")
    button(page, "Previous branch").click()
    expect(chosen(page).locator("mark")).to_have_text(["7", "8"])


def test_a_report_takes_fewer_trees_than_would_make_it_too_large(monkeypatch):
    evaluated()
    monkeypatch.setattr(report, "MOST_TREE_BYTES", 50_000)
    line = report.write_report("run", "report.html", 200)
    count = int(re.search(r"with (\d+) of 60 trees\. More would make it too large", line)[1])
    assert 3 < count < 20
    assert Path("report.html").read_text().count("&quot;task_fields") == count


def test_a_narrow_window_shows_the_reader_first(page):
    tree = new_tree()
    turns = [play(tree, f"e{number}", 6) for number in range(30)][-1]
    turns[3].observation = (Message("tool", ("# " * 90 + "\n") * 3 + "x" * 50),)
    store(tree)
    page.set_viewport_size({"width": 400, "height": 800})
    with served("run") as url:
        page.goto(address(url, tree, turn=turns[3]))
        expect(chosen(page).get_by_text("e29 4")).to_be_in_viewport()
        button(page, "tree").click()
        expect(box(page, tree, turns[3])).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") == 400
