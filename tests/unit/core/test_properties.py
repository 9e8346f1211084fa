"""What holds for every tree, pack, fork, call and task file."""

import csv
import json
import math
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

import forkgym
from forkgym import Message, Task, ToolCall
from forkgym.core import tree_format
from forkgym.core.syntax.named import SYNTAXES
from forkgym.core.syntax.replies import parse_reply, write_reply
from forkgym.core.tree import Tree, Turn, compact
from forkgym.envs import CallCost, TurnLimit, read_tasks
from forkgym.harness.config.values import parse_assignments
from tests.support import strategies as s
from tests.support.calls import TOOLS
from tests.support.envs import Counter


def plain(tree):
    places = {turn: place for place, turn in enumerate(tree.turns())}
    links = ("parent", "extends", "reuses")
    return [
        {k: places.get(v) if k in links else v for k, v in vars(turn).items() if k != "children"}
        for turn in places
    ]


@given(s.trees())
def test_a_stored_tree_comes_back_whole(tree):
    line = tree_format.dumps(tree)
    back = tree_format.loads(line)
    assert (plain(back), back.task, line.splitlines()) == (plain(tree), tree.task, [line])


@given(s.trees(), st.randoms())
def test_a_tree_is_written_alike_whichever_of_its_turns_keep_arrays(tree, rng):
    line = tree_format.dumps(tree)
    for turn in tree.turns():
        if rng.random() < 0.5:
            compact(turn)
    assert tree_format.dumps(tree) == line


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("form", ["list", "array", "with a gap", "candidate"])
def test_a_log_probability_that_is_not_finite_is_not_written_as_a_missing_one(value, form):
    turn = Turn(action_ids=[3, 4], logprobs=[-1.0, value], versions=[0, 0])
    if form == "array":
        compact(turn)
    if form == "with a gap":
        turn.logprobs[0] = None
    if form == "candidate":
        turn.logprobs, turn.top_logprobs = [-1.0, -1.0], [[(3, -1.0)], [(4, value)]]
    with pytest.raises(ValueError, match="not finite"):
        tree_format.dumps(Tree(Task(), [turn]))


@given(s.trees())
def test_episodes_cover_the_tree_and_its_graph_has_an_edge_for_each_turn(tree):
    turns = list(tree.turns())
    assert {turn for episode in tree.scored() for turn in episode.turns} == set(turns)
    for episode in tree.scored():
        assert episode.returns(1)[0] == pytest.approx(episode.reward, abs=1e-6)
    assert tree.to_networkx().number_of_edges() == len(turns)


class Replayed(Counter):
    fork_mode = "replay"


moves = st.lists(st.sampled_from(["add(1)", "roll()", "add('x')", "echo('a')\nroll()"]), max_size=4)


@given(st.sampled_from([Counter, Replayed]), st.integers(0, 9), moves, moves, moves)
def test_a_fork_is_its_originals_future_whatever_its_siblings_do(kind, seed, past, other, future):
    env = TurnLimit(CallCost(kind(), cost=0.5), turns=9)
    env.reset(seed=seed, options={"task": {}})
    for move in past:
        env.step(move)
    copy, sibling = forkgym.fork(env), forkgym.fork(env, seed=1)
    for move in other:
        sibling.step(move)
    sibling.close()
    assert [*map(copy.step, [*future, "3"])] == [*map(env.step, [*future, "3"])]
    copy.close()
    env.close()


typed = {"text": s.texts, "count": st.integers(), "flag": st.booleans(), "items": st.lists(s.data)}
calls = st.builds(ToolCall, st.just("f"), st.fixed_dictionaries({}, optional=typed))


@pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=SYNTAXES)
@given(calls=st.lists(calls, min_size=1, max_size=3).map(tuple))
def test_calls_are_read_as_they_were_written(syntax, calls):
    text = write_reply(Message("assistant", "So.", calls), syntax)
    read = parse_reply(text, syntax, TOOLS)
    assert (read.tool_calls, read.content, read.text) == (calls, "So.", text)


cells = s.soup(*",;|\"'\t\n\\ ", "007", "é").filter(lambda text: not {*text} & {*"\0\r\ufeff"})


@given(
    st.lists(cells, min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8-sig", "utf-16"]),
)
def test_a_tables_cells_are_kept_as_typed(answers, delimiter, encoding):
    rows = [{"question": "Why?", "answer": answer} for answer in answers]
    with open("tasks.csv", "w", encoding=encoding, newline="") as file:
        # A space after a separator is part of a cell only inside quotes.
        quoting = csv.QUOTE_ALL if any(a.startswith(" ") for a in answers) else csv.QUOTE_MINIMAL
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter, quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)
    assert read_tasks("tasks.csv") == rows


@given(st.lists(s.data, min_size=1, max_size=3), st.booleans())
def test_json_rows_are_kept(answers, by_line):
    rows = [{"question": "Why?", "answer": answer} for answer in answers]
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    Path("tasks.json").write_text(lines if by_line else json.dumps(rows, indent=1), "utf-8")
    assert read_tasks("tasks.json") == rows


@given(st.booleans() | st.integers() | s.numbers | s.texts.filter(lambda text: text != "<none>"))
def test_a_setting_written_as_toml_is_that_value(value):
    written = tomli_w.dumps({"key": value}).strip()
    assert parse_assignments([f"section.{written}"]) == {"section": {"key": value}}
