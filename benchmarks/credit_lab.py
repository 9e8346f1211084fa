"""How well each recipe estimates a gradient that is known exactly. No language model is used.

    python benchmarks/credit_lab.py                 # the recipe `graph`, in seconds a cell
    python benchmarks/credit_lab.py all --csv FILE  # every recipe of growth and credit

docs/lab.md explains the games and the figures.
"""

import argparse
import csv

import numpy as np
from lab.games import GAMES
from lab.measure import RetryFailures, estimate
from lab.policy import Table
from lab.rollouts import KEYS

from forkgym.algos import Flat
from forkgym.algos.parts import Expectation, SearchGrowth
from forkgym.algos.recipes import CREDIT_RECIPES as RECIPES

DEFAULT = "graph"
SEARCH_BY_RETURN = {
    "growth": SearchGrowth(until_solved=False, most_draws=16),
    "credit": Expectation(objective="return"),
}
# With as many episodes as `graph` has, since RLOO gains from a larger group too.
YARDSTICK = RECIPES["rloo"] | {"growth": Flat(episodes=RECIPES[DEFAULT]["growth"].episodes)}
COLUMNS = ("recipe", "game", "keys", "cosine", "cosine_margin", "ratio", "ratio_margin")


def cells(name, game, table, yardstick, turns):
    recipe = fitted(name, RECIPES[name], game)
    measured = {}
    for keys in KEYS:
        # A recipe that reads no keys gives the very same estimates with each kind.
        trial = estimate(recipe, table, keys, turns // 20).gradients.tobytes()
        if trial not in measured:
            found = estimate(recipe, table, keys, turns)
            cosine, ratio = found.figures() / np.array([1, yardstick.figures()[1]])
            spreads = found.resampled(1)
            spreads[:, 1] /= yardstick.resampled(2)[:, 1]
            margins = 1.96 * spreads.std(0)
            measured[trial] = (cosine, margins[0], ratio, margins[1])
        yield (name, game, keys, *measured[trial])


def fitted(name, recipe, game):
    if name == "passk":  # `paid` has rewards other than 0 and 1
        recipe = recipe | {"credit": recipe["credit"].model_copy(update={"outcome": "success"})}
    if name == "search":  # the logarithm has another gradient on purpose
        recipe = recipe | SEARCH_BY_RETURN
    return recipe | {"growth": RetryFailures()} if game == "retries" else recipe


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipes", nargs="*", default=[DEFAULT], help="their names, or `all`")
    parser.add_argument("--games", nargs="+", default=[*GAMES], choices=GAMES)
    parser.add_argument("--turns", type=int, default=60_000, help="sampled in each cell")
    parser.add_argument("--csv", help="a file for every cell")
    options = parser.parse_args()
    names = [*RECIPES] if options.recipes == ["all"] else options.recipes
    if unknown := [name for name in names if name not in RECIPES]:
        parser.error(f"unknown recipe {unknown[0]!r}; choose from {', '.join(RECIPES)}")
    if options.turns < 10_000:
        parser.error("--turns must be 10000 or more, or a cell has too few batches")

    rows = []
    print("The cosine is with the true gradient. The ratio is of signal-to-noise, to that of RLOO")
    print(f"with {YARDSTICK['growth'].episodes} episodes a task. Margins are 95%.")
    print(f"{'recipe':<13}{'game':<9}{'keys':<12}{'cosine':<14}ratio")
    for game in options.games:
        table = Table(GAMES[game])
        # Measured once for all recipes, so it can afford more turns.
        yardstick = estimate(fitted("", YARDSTICK, game), table, "none", 4 * options.turns, seed=1)
        for name in names:
            for row in cells(name, game, table, yardstick, options.turns):
                print("{:<13}{:<9}{:<11}{:6.3f} ±{:.3f}{:6.2f} ±{:.2f}".format(*row), flush=True)
                rows.append(row)
    for name in names:
        own = [row for row in rows if row[0] == name]
        fair = np.mean([row[5] for row in own if row[2] != "privileged"])
        least = min(row[3] for row in own)
        print(f"{name:<13}least cosine {least:.3f}, mean ratio without privileged keys {fair:.2f}")
    if options.csv:
        with open(options.csv, "w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(COLUMNS)
            writer.writerows([*row[:3], *(f"{value:.4f}" for value in row[3:])] for row in rows)


if __name__ == "__main__":
    main()
