"""The credit lab's own parts, and what it shows of `graph` and of a search."""

import asyncio
import dataclasses
import sys

import numpy as np
import pytest

import forkgym
from forkgym.agents import ScriptedPolicy
from forkgym.algos.parts import Best, Expectation, SearchGrowth
from forkgym.algos.recipes import RECIPES
from tests.support import kit

sys.path.insert(0, str(kit.ROOT / "benchmarks"))
from lab import games, measure, rollouts
from lab.policy import Table

DEFAULT = RECIPES["graph"]


@pytest.mark.parametrize("game", ["paid", "slippery", "clue"])
def test_the_exact_gradient_is_the_slope_of_the_exact_value(game):
    table = Table(games.GAMES[game])
    gradient, logits = table.gradient(), np.log(table.chances)
    direction = np.random.default_rng(0).normal(size=logits.shape)

    def value(step):
        moved = np.exp(logits + step * direction)
        table.chances = moved / moved.sum(1, keepdims=True)
        return table.value()

    assert (value(1e-5) - value(-1e-5)) / 2e-5 == pytest.approx(gradient @ direction.ravel())


@pytest.mark.parametrize("game", ["spread", "slippery", "clue", "retries"])
def test_graph_points_the_right_way(game):
    recipe = DEFAULT | ({"growth": measure.RetryFailures()} if game == "retries" else {})
    cosine, _ = measure.estimate(recipe, Table(games.GAMES[game]), "seen", 30_000).figures()
    assert cosine > 0.98


def searching(credit):
    return RECIPES["search"] | {
        "growth": SearchGrowth(until_solved=False, most_draws=16),
        "credit": credit,
    }


@pytest.mark.parametrize(("game", "keys"), [("slippery", "seen"), ("paid", "none")])
def test_a_searchs_expected_return_points_the_right_way_also_with_luck(game, keys):
    recipe = searching(Expectation(objective="return"))
    cosine, _ = measure.estimate(recipe, Table(games.GAMES[game]), keys, 60_000).figures()
    assert cosine > 0.97


def test_imitating_a_searchs_best_rewards_luck_and_its_expected_return_does_not():
    class Gamble(games.Choices):
        """A safe action earns 0.6, and the others 1 three times in ten."""

        def step(self, state, action):
            return [(1.0, None, 0.6)] if action == 0 else [(0.3, None, 1.0), (0.7, None, 0.0)]

    table = Table(Gamble(1, (0,)))
    expected, logarithm, best = (
        measure.estimate(searching(credit), table, "seen", 20_000).figures()[0]
        for credit in (Expectation(objective="return"), Expectation(), Best())
    )
    assert expected > 0.9 and max(logarithm, best) < -0.5


def test_a_key_that_forgets_what_was_revealed_misleads_it():
    class Forgetful(games.Clue):
        def privileged(self, state):
            return state[:2]

    cosine, _ = measure.estimate(DEFAULT, Table(Forgetful()), "privileged", 20_000).figures()
    assert cosine < 0.9


def test_the_labs_moves_build_the_trees_that_the_real_ones_do():
    class Three(forkgym.Env):
        def start(self, task):
            self.turns = 0
            return "Go"

        def respond(self, message):
            self.turns += 1
            return "Go" if self.turns < 3 else self.finish()

        def score(self, answer):
            return 0

    def shape(tree):
        return [(len(t.lineage()), t.rank, t.origin, t.blind, t.done) for t in tree.turns()]

    table = Table(dataclasses.replace(games.GAMES["every"], turns=3))
    for growth in (RECIPES["progress"]["growth"], RECIPES["murphy"]["growth"]):
        (real,) = kit.grow(growth, Three, ScriptedPolicy(lambda *_: "x"))
        (own,) = asyncio.run(growth([rollouts.TASK], rollouts.Rollouts(table, "seen", 0)))
        assert shape(own) == shape(real)
