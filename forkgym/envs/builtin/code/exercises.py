"""Small generated functions, with their tests and with bugs to plant in them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Each row has a name, a docstring, the expression returned, and its bugs as "right|wrong|wrong":
# a piece of the expression and what may replace it. K stands for a drawn number.
_LISTS = (
    ("count_above", "How many numbers are greater than K.", "sum(n > K for n in xs)", "> |>= |< "),
    ("sum_below", "The sum of the numbers under K.", "sum(n for n in xs if n < K)", "< |<= |> "),
    ("first_few", "The first K items.", "xs[:K]", ":K|K:|1:K"),
    ("last_few", "The last K items.", "xs[-K:]", "-K:|K:|:-K"),
    ("scaled", "Each number times K.", "[n * K for n in xs]", "* |+ |// "),
    ("multiples", "The multiples of K, in order.", "[n for n in xs if n % K == 0]", "== |!= |< "),
    ("capped", "The numbers, each cut to at most K.", "[min(n, K) for n in xs]", "min|max"),
    ("largest", "The K largest, largest first.", "sorted(xs, reverse=True)[:K]", "True|False"),
    ("spread", "The range of the numbers, plus K.", "max(xs) - min(xs) + K", "- min|+ min|- max"),
    ("without", "The items that are not K.", "[n for n in xs if n != K]", "!= |== |> "),
    ("every_nth", "Items K apart, from the first.", "xs[::K]", "::K|1::K|K::"),
    ("shifted", "Each number minus K.", "[n - K for n in xs]", "n - K|K - n|n + K"),
)
_TEXTS = (
    ("longer", "The words over K letters.", "[w for w in s.split() if len(w) > K]", "> |>= |< "),
    ("shout", "The text in capitals, and K of '!'.", "s.upper() + '!' * K", "upper|lower|title"),
    ("shorten", "The first K characters, then a dot.", "s[:K] + '.'", ":K|K:|:-K"),
    ("backwards", "The last K words, last first.", "s.split()[::-1][:K]", "::-1|::1|:-1"),
)
_WORDS = "a an oak elm pine fern birch cedar willow walnut juniper hawthorn".split()
_CASES = 8


@dataclass(frozen=True)
class Exercise:
    """A generated function, with a right body, a body that has a bug, and tests."""

    name: str
    head: str
    """The signature and the docstring."""
    right: str
    wrong: str
    tests: list[str]
    """Assert statements. The wrong body fails at least the first two."""


def draw(rng: random.Random, split: str, count: int) -> list[Exercise]:
    """Draw `count` different functions. No function of the test split occurs in training."""
    kinds = _LISTS + _TEXTS
    held_out = kinds[1::4]
    if split == "test":
        choices = list(held_out)
    else:
        choices = [kind for kind in kinds if kind not in held_out]
    return [_exercise(rng, kind) for kind in rng.sample(choices, count)]


def _random_input(rng: random.Random, argument: str) -> list[int] | str:
    if argument == "xs":
        return rng.choices(range(12), k=rng.randint(3, 9))
    return " ".join(rng.choices(_WORDS, k=rng.randint(2, 8)))


def _exercise(rng: random.Random, kind: Sequence[str]) -> Exercise:
    """Draw K, a bug and inputs, until two inputs expose the bug and the right outputs vary."""
    name, summary, expression, bugs = kind
    argument = "xs" if kind in _LISTS else "s"
    while True:
        number = str(rng.randint(2, 7))
        good, *bad = bugs.split("|")
        right = expression.replace("K", number)
        wrong = expression.replace(good, rng.choice(bad), 1).replace("K", number)
        inputs: list[Any] = [_random_input(rng, argument) for _ in range(_CASES)]
        # `eval` is safe here: the expressions come from this file, and never from a model.
        solve, buggy = (eval(f"lambda {argument}: {body}") for body in (right, wrong))
        # The inputs that expose the bug go first.
        inputs.sort(key=lambda value: solve(value) == buggy(value))
        exposed_twice = solve(inputs[1]) != buggy(inputs[1])
        if exposed_twice and len({str(solve(x)) for x in inputs}) > 2:
            return Exercise(
                name,
                f'def {name}({argument}):\n    """{summary.replace("K", number)}"""\n',
                f"    return {right}\n",
                f"    return {wrong}\n",
                [f"assert {name}({value!r}) == {solve(value)!r}" for value in inputs],
            )
