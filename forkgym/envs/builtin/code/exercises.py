"""Small generated functions, with their tests and with bugs to plant in them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Name, docstring, the expression returned, and bugs as replacements in it. K is a drawn number.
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
    name: str
    head: str
    """The signature and the docstring."""
    right: str
    wrong: str
    tests: list[str]
    """The wrong body fails the first of them, and another."""


def draw(rng: random.Random, split: str, count: int) -> list[Exercise]:
    """Different functions. No function of the test split occurs in training."""
    kinds = [k for i, k in enumerate(_LISTS + _TEXTS) if (i % 4 == 1) == (split == "test")]
    return [_exercise(rng, kind) for kind in rng.sample(kinds, count)]


def _exercise(rng: random.Random, kind: Sequence[str]) -> Exercise:
    name, summary, expression, bugs = kind
    argument = "xs" if kind in _LISTS else "s"
    while True:
        number = str(rng.randint(2, 7))
        good, *bad = bugs.split("|")
        right = expression.replace("K", number)
        wrong = expression.replace(good, rng.choice(bad), 1).replace("K", number)
        inputs: list[Any] = [
            rng.choices(range(12), k=rng.randint(3, 9))
            if argument == "xs"
            else " ".join(rng.choices(_WORDS, k=rng.randint(2, 8)))
            for _ in range(_CASES)
        ]
        # These expressions are this file's own, and never a model's.
        solve, fumble = (eval(f"lambda {argument}: {body}") for body in (right, wrong))
        inputs.sort(key=lambda value: solve(value) == fumble(value))
        if solve(inputs[1]) != fumble(inputs[1]) and len({str(solve(x)) for x in inputs}) > 2:
            return Exercise(
                name,
                f'def {name}({argument}):\n    """{summary.replace("K", number)}"""\n',
                f"    return {right}\n",
                f"    return {wrong}\n",
                [f"assert {name}({value!r}) == {solve(value)!r}" for value in inputs],
            )
