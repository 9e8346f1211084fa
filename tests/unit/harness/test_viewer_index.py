"""The viewer's index, against what the trees themselves say."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import forkgym
from forkgym.core import redaction, tree_format
from forkgym.core.errors import UsageError
from forkgym.core.messages import Message, ToolCall
from forkgym.harness.metrics import stats
from forkgym.harness.viewer import episodes, links
from forkgym.harness.viewer.index import database, rows, run_index, search
from forkgym.harness.viewer.workbench import Workbench
from tests.support import written_runs
from tests.support.viewing import evaluated, tree_keys


def ask(workbench, **query):
    return episodes.episodes(workbench, {"run": ".", "by": "episodes", "size": "5000", **query})


def listed(workbench, **query):
    return [(r["tree"]["key"], r["episode"]["last_turn"]) for r in ask(workbench, **query)["rows"]]


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("varied")
    trees = written_runs.varied(folder)
    return Workbench(folder), trees


def test_each_count_of_a_summary_leads_to_as_many_rows(varied):
    workbench, trees = varied
    for step in (1, 2, 3):
        figures = stats.summarize(t for t in trees if t.meta["step"] == step).figures()

        def count(step=step, role="sample\nfork", **filters):
            return ask(workbench, set="trees", step=str(step), role=role, **filters)["episodes"]

        assert count() == figures["episodes"]
        assert count(role="fork") == figures["forks"] > 0
        assert count(outcome="error") == figures["errors"] > 0
        assert count(crash="*") == figures["crashes"] > 0
        assert count(truncated="*") == figures["truncated"] > 0
        for kind, key in [("error", "errors_by"), ("crash", "crashes_by")]:
            assert {cause: count(**{kind: cause}) for cause in figures[key]} == figures[key]
        solved = count(role="sample", outcome="solved") / count(role="sample")
        assert solved == pytest.approx(figures["success_rate_with_errors"])


def test_each_count_beside_a_filter_leads_to_as_many_rows(varied):
    workbench, _ = varied
    query = {"tool": "search", "outcome": "failed\nerror", "step": "2-3", "q": "river"}
    counts = ask(workbench, **query)["counts"]
    assert len(counts["outcome"]) > 2  # a kind's own filter does not narrow its counts
    for kind, values in counts.items():
        for value, count in values:
            assert len(listed(workbench, **query | {kind: value})) == count


def test_the_figures_so_far_are_those_of_a_summary(varied):
    workbench, trees = varied
    validated = list(forkgym.read_trees(workbench.folder / "validation_trees.jsonl"))
    summary = stats.summarize([*trees, *validated]).figures()
    summary |= summary["with_errors"]
    figures = workbench.index(".").figures()
    assert figures == pytest.approx({name: summary[name] for name in figures})


def _said(episode):
    messages = episode.last.conversation()
    calls = [call for message in messages for call in message.tool_calls]
    texts = [text for m in messages for text in (m.content, m.reasoning)]
    return texts + [value for call in calls for value in call.arguments.values()]


@given(data=st.data())
def test_a_search_finds_exactly_the_episodes_that_hold_any_piece_of_text(varied, data):
    workbench, trees = varied
    said = {
        (links.tree_key("trees", tree), links.turn_ids(tree)[episode.last]): _said(episode)
        for tree in trees
        for episode in tree.episodes()
    }
    text = data.draw(st.sampled_from(sorted({t for ts in said.values() for t in ts if t.strip()})))
    start = data.draw(st.integers(0, len(text) - 1))
    typed = text[start : start + data.draw(st.integers(4, 30))]
    wanted = " ".join(typed.split()).casefold()
    expected = {
        name
        for name, texts in said.items()
        if any(wanted in " ".join(each.split()).casefold() for each in texts)
    }
    found = set(listed(workbench, set="trees", q=typed.upper()))
    assert expected <= found
    # Names, tags and errors are searched too, and may hold a short piece by chance.
    assert found == expected or len(wanted) < 8


@pytest.mark.parametrize(
    ("said", "typed"),
    [
        ("a ValueError arose", "eerr"),
        ('it is "quoted" OR NOT', '"quoted" or'),
        ("two\n   lines", "two lines"),
        ("\x1b[31mred\x1b[0m alert", "red alert"),
        ("nul\0after", "after"),
        ("half \ud83d pair", "pair"),
        ("答案是北京", "北京"),
        ("ends with 京", "京"),
        ("Straße", "STRASSE"),
        ("cafe\u0301", "café"),
        ("100% a_b*", "% a_b*"),
    ],
)
def test_awkward_text_is_found_where_it_stands_and_nowhere_else(said, typed):
    trees = [written_runs.saying(f"t{n}", text) for n, text in enumerate(["plain", said, "other"])]
    written_runs.write("run", "train", trees)
    (row,) = ask(Workbench("run"), q=typed)["rows"]
    assert row["tree"]["task"] == "t1"
    assert row["match"]["text"].casefold() == typed.casefold()
    assert row["match"]["turn"] == row["episode"]["last_turn"]


def test_a_long_search_says_how_far_it_is_and_goes_on(varied, monkeypatch):
    whole = listed(varied[0], q="river")
    monkeypatch.setattr(search, "_FIRST_BATCH", 20)
    monkeypatch.setattr(search, "_SECONDS_A_QUESTION", 1.5)
    clock = iter(range(10**6))
    monkeypatch.setattr(search, "time", type("Clock", (), {"monotonic": clock.__next__}))
    workbench = Workbench(varied[0].folder)
    answers = [ask(workbench, q="river")]
    while answers[-1]["searched"] < 1:
        answers.append(ask(workbench, q="river"))
    assert 0 < answers[0]["episodes"] < answers[-1]["episodes"]
    assert listed(workbench, q="river") == whole


def test_the_neighbours_walk_through_the_rows(varied):
    workbench, _ = varied
    query = {"run": ".", "by": "episodes", "outcome": "error", "sort": "-turns"}
    walked, place = [], {"tree": "none"}
    while row := episodes.neighbours(workbench, query | place)["next"]:
        place = {"tree": row["tree"]["key"], "episode": row["episode"]["last_turn"]}
        walked.append(tuple(place.values()))
    assert walked == listed(workbench, **query) != []


def test_a_key_names_the_same_tree_while_an_evaluation_runs_and_after(monkeypatch):
    evaluated()
    file = Path("run/trees.jsonl")
    lines = file.read_text().splitlines(keepends=True)
    partial = tree_format.loads(lines[7])
    del partial.roots[0]
    file.write_text("".join([tree_format.dumps(partial), "\n", *lines[::-1][:50], lines[0][:99]]))
    workbench, live = Workbench("run"), tree_keys("run")
    assert len(live) == 51
    kept = set(workbench.tree(".", live["t7"]).ids.values())

    Path("draft").write_text("".join(lines))
    Path("draft").replace(file)
    parsed, indexed = [], rows.indexed
    monkeypatch.setattr(rows, "indexed", lambda *given: parsed.append(1) or indexed(*given))
    assert {task: workbench.tree(".", key).tree.task.id for task, key in live.items()} == {
        task: task for task in live
    }
    assert kept < set(workbench.tree(".", live["t7"]).ids.values())
    assert ask(workbench)["episodes"] == 120
    assert len(parsed) == 10  # those that only moved were not read again


def test_steps_that_resuming_drops_leave_the_rows_and_the_search():
    trees = [written_runs.saying("t", f"reply {word}", step=n) for n, word in enumerate("abc", 1)]
    written_runs.write("run", "train", trees)
    workbench = Workbench("run")
    dropped = ask(workbench, q="reply c")["rows"][0]["tree"]["key"]
    written_runs.write("run", "train", [trees[0], written_runs.saying("t", "reply x", step=2)])
    assert [ask(workbench, q=f"reply {word}")["episodes"] for word in "abcx"] == [1, 0, 0, 1]
    with pytest.raises(UsageError, match="no such tree"):
        workbench.tree(".", dropped)


def test_equal_trees_of_one_step_each_keep_a_row():
    written_runs.write("run", "train", [written_runs.saying("t", "same")] * 3)
    assert len(set(listed(Workbench("run")))) == 3


def test_an_index_that_was_built_in_pieces_by_two_viewers_is_whole(varied, monkeypatch):
    shutil.copytree(varied[0].folder, "run")
    monkeypatch.setattr(run_index, "_SECONDS_A_TRANSACTION", 0)
    one, other = (run_index.RunIndex(Workbench("run").run(".")) for _ in range(2))
    one.advance()
    assert 0 < other.progress()["rows"] < 1
    while other.advance() | one.advance_text() | one.advance() | other.advance_text():
        pass
    assert listed(Workbench("run"), q="river") == listed(varied[0], q="river")


def test_a_damaged_line_is_named_and_the_others_are_shown():
    written_runs.write("run", "train", [written_runs.saying(f"t{n}", "hi") for n in range(3)])
    file = Path("run/trees.jsonl")
    first, second, third = file.read_text().splitlines()
    file.write_bytes(f"\ufeff{first}\r\n\r\n{second[:50]}\r\n{third}".encode())
    answer = ask(Workbench("run"))
    assert [row["tree"]["task"] for row in answer["rows"]] == ["t0", "t2"]
    assert answer["problems"][0].startswith("trees.jsonl, line 3, is left out")


def test_the_index_is_private_outside_the_run_and_made_again_if_damaged():
    written_runs.write("run", "train", [written_runs.saying("t", "hi")])
    before = sorted(Path("run").iterdir())
    path = Workbench("run").index(".").path
    assert sorted(Path("run").iterdir()) == before
    assert path.parent.stat().st_mode & 0o077 == 0
    for file in path.parent.glob(f"{path.name}*"):
        file.unlink()
    path.write_text("garbage" * 1000)
    assert ask(Workbench("run"))["episodes"] == 1


def test_a_large_run_has_its_text_indexed_only_for_a_search(monkeypatch):
    written_runs.write("run", "train", [written_runs.saying("t", "hello")])
    monkeypatch.setattr(episodes, "_SMALL_RUN_BYTES", 10)
    workbench = Workbench("run")
    assert ask(workbench)["episodes"] == 1
    assert workbench.index(".").progress()["text"] == 0
    assert ask(workbench, q="hell")["episodes"] == 1


def test_an_index_stops_before_it_fills_the_disk_says_so_and_goes_on_later(monkeypatch):
    written_runs.write("run", "train", [written_runs.saying("t", "hello")])
    workbench = Workbench("run", in_background=True)
    with monkeypatch.context() as patched:
        patched.setattr(database, "_SMALL_BYTES", 0)
        patched.setattr(database, "_SPARE_BYTES", 10**18)
        while not (answer := ask(workbench))["problems"]:
            assert answer["indexed"] == 0
        assert "FORKGYM_CACHE" in answer["problems"][0]
    while (answer := ask(workbench))["problems"] or answer["indexed"] < 1:
        pass
    assert answer["episodes"] == 1


@pytest.mark.parametrize(
    "query", [{"step": "x"}, {"sort": "1; DROP"}, {"by": "x"}, {"start": "-1"}, {"q": "x" * 2000}]
)
def test_an_address_that_makes_no_sense_is_refused(varied, query):
    with pytest.raises(UsageError):
        ask(varied[0], **query)


def test_only_runs_below_the_folder_are_read():
    for folder in ("runs/inside", "outside"):
        written_runs.write(folder, "train", [written_runs.saying("t", "hi")])
    assert json.dumps(ask(Workbench("runs"), run="inside"))
    with pytest.raises(UsageError, match="no run"):
        ask(Workbench("runs"), run="../outside")


def test_an_index_whose_inner_pages_are_damaged_is_made_again():
    written_runs.varied("run")
    whole, path = listed(Workbench("run")), Workbench("run").index(".").path
    with database.transaction(path) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_schema WHERE name = 'trees'").fetchone()
        (size,) = db.execute("PRAGMA page_size").fetchone()
    with contextlib.closing(database.connect(path)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"garbage")
    workbench = Workbench("run")
    with pytest.raises(UsageError, match="will be made again"):
        ask(workbench)
    assert listed(workbench) == whole


def test_a_search_for_part_of_a_key_does_not_show_the_rest(monkeypatch):
    key = "sk-a8Fk2LmQ9zXw41Tb"
    monkeypatch.setattr(redaction, "_known", set())
    written_runs.write("run", "train", [written_runs.saying("t", f"mine is {key}")])
    Workbench("run").index(".", text=True)
    monkeypatch.setenv("SERVICE_API_KEY", key)  # it was not set when the run was indexed
    for typed in ("is sk-", "mine"):
        assert key[3:] not in json.dumps(ask(Workbench("run"), q=typed))


def test_a_blank_or_a_star_as_a_tools_name_is_a_filter_like_any_other():
    trees = [written_runs.saying(f"t{n}", "") for n in range(3)]
    for tree, name in zip(trees, (" ", "*", "plain"), strict=True):
        tree.roots[0].message = Message("assistant", tool_calls=(ToolCall(name, {}),))
    written_runs.write("run", "train", trees)
    workbench = Workbench("run")
    counts = ask(workbench)["counts"]["tool"]
    assert [len(listed(workbench, tool=value)) for value, _ in counts] == [1, 1, 1]
