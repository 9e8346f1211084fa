"""Search as growth, and the credit of its trees, on worked examples."""

import math
import random

import pytest

from forkgym import Message, Task, ToolCall
from forkgym.algos.credit.expectation import Expectation
from forkgym.algos.growth import search
from forkgym.core import Tree, Turn


def drawn(token, probability, said="", calls=()):
    message = Message("assistant", said, tool_calls=calls)
    return Turn(action_ids=[token], logprobs=[math.log(probability)], message=message)


def test_a_replys_chance_is_its_probability_and_not_how_often_it_was_drawn():
    draws = [drawn(1, 0.5) for _ in range(63)] + [drawn(2, 0.5)]
    assert [turn.marks["chance"] for turn in search._distinct(draws)] == pytest.approx([0.5, 0.5])


def test_long_replies_that_never_repeat_are_merged_by_their_calls():
    calls = [(ToolCall("add", {"n": n}),) for n in (1, 1, 1, 2)]
    draws = [drawn(n, 1e-200, f"Thought {n}", each) for n, each in enumerate(calls)]
    distinct = search._distinct(draws)
    assert distinct == [draws[0], draws[3]]
    assert [turn.marks["chance"] for turn in distinct] == [0.75, 0.25]


def test_the_beam_keeps_each_states_mass_on_average():
    masses, rng, rounds = [0.6, 0.2, 0.1, 0.06, 0.04], random.Random(0), 20_000
    totals = [0.0] * len(masses)
    for _ in range(rounds):
        states = [search._State(Turn(rank=n), mass) for n, mass in enumerate(masses)]
        for state in search._within_beam(states, 3, rng):
            totals[state.turn.rank] += state.mass / rounds
    assert totals == pytest.approx(masses, rel=0.06)


def searched():
    """Two ways to one state, from which a quarter wins, and a third reply that loses at once."""
    tree = Tree(Task())

    def add(parent, chance, **fields):
        marks = {"chance": chance} | fields.pop("marks", {})
        rank = len(parent.children if parent else tree.roots)
        said = {"message": Message("assistant"), "action_ids": [1]}
        return tree.add(Turn(parent=parent, rank=rank, marks=marks, **said, **fields))

    followed = add(None, 0.3, marks={"state": 0})
    add(None, 0.1, marks={"state": 0})
    add(None, 0.6, terminated=True)
    add(None, 1.0, terminated=True, reward=9, dropped="only reported")
    add(followed, 0.25, terminated=True, reward=1)
    add(followed, 0.75, terminated=True)
    return tree


@pytest.mark.parametrize(("objective", "scale"), [("return", 1), ("log", 10)])
def test_the_credit_is_the_exact_gradient_of_the_tree(objective, scale):
    paths = Expectation(objective=objective)([searched()])
    assert [path.weight for path in paths] == pytest.approx([0.3, 0.1, 0.6, 0.1, 0.3])
    advantages = [path.advantages[0][0] / scale for path in paths]
    assert advantages == pytest.approx([0.15, 0.15, -0.1, 0.75, -0.25])


def test_an_error_is_left_out_and_its_siblings_share_its_chance():
    tree = searched()
    tree.roots[2].terminated, tree.roots[2].error = False, "The server is down."
    paths = Expectation(objective="return")([tree])
    assert [path.weight for path in paths] == pytest.approx([0.75, 0.25, 0.25, 0.75])
    assert [path.advantages[0][0] for path in paths] == [0, 0, 0.75, -0.25]
