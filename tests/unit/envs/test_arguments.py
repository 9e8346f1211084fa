"""The arguments of environments and wrappers follow their constructors' type hints."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium
import pytest

import forkgym
from forkgym import UsageError
from forkgym.envs.registry import env_factory
from forkgym.envs.wrappers.named import wrapped
from forkgym.harness.config.values import parse_assignments

if TYPE_CHECKING:
    from decimal import Decimal


@dataclasses.dataclass
class Size:
    width: int = 1


class Hinted(forkgym.Env):
    def __init__(
        self,
        lenient: bool = False,
        copies: int = 1,
        version: str = "",
        folder: Path | None = None,
        day: datetime.date | None = None,
        size: Size | None = None,
        names: Sequence[str] = (),
        levels: list[int] | None = None,
        seeds: Iterable[int] = (),
        price: Decimal | None = None,
        other=None,
    ):
        self.given = {key: value for key, value in locals().items() if key != "self"}


class Derived(Hinted):
    def __init__(self, **options):
        super().__init__(**options)


def made(assignment, env=Hinted):
    return env_factory(env, parse_assignments([assignment]))().unwrapped


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        ("lenient", '"false"', False),
        ("lenient", "no", False),
        ("copies", '"3"', 3),
        ("copies", "007", 7),
        ("copies", "1e5", 100_000),
        ("version", "007", "007"),
        ("version", '"3.10"', "3.10"),
        ("folder", "a/b", Path("a/b")),
        ("day", '"2024-03-01"', datetime.date(2024, 3, 1)),
        ("size", '{width = "2"}', Size(2)),
        ("levels", '["1", 2]', [1, 2]),
        ("seeds", "[1, 2]", [1, 2]),
        ("price", '"1.50"', "1.50"),
        ("other", '"3"', "3"),
    ],
)
@pytest.mark.parametrize("env", [Hinted, Derived])
def test_a_value_is_converted_to_its_hint(env, name, typed, expected):
    assert repr(made(f"{name}={typed}", env).given[name]) == repr(expected)


@pytest.mark.parametrize("typed", ["3.10", "1e5", "1_000", "0x10", "2024-03-01", "true"])
def test_text_that_was_read_as_something_else_is_refused(typed):
    with pytest.raises(UsageError, match=r"env_args\.version = .* Put text in quotes"):
        made(f"version={typed}")


@pytest.mark.parametrize(
    "assignment",
    ["copies=2.5", "copies=true", "levels=[true]", "lenient=maybe", "names=ab", "size.widht=2"],
)
def test_a_value_that_contradicts_its_hint_is_refused(assignment):
    with pytest.raises(UsageError, match=r"env_args\.\w+ = "):
        made(assignment)


def test_python_objects_and_values_that_fit_pass_untouched():
    arguments = {"version": Path("a"), "names": [object()], "levels": [1]}
    given = env_factory(Hinted, arguments)().given
    assert all(given[name] == arguments[name] for name in arguments)
    assert given["version"] is arguments["version"] and given["names"][0] is arguments["names"][0]


def test_functions_gymnasiums_own_ids_and_wrappers_follow_hints_too():
    def make(copies: int):
        return Hinted(copies=copies)

    assert made('copies="3"', make).given["copies"] == 3
    assert made('sutton_barto_reward="false"', "CartPole-v1")._sutton_barto_reward is False
    limit = {"name": "gymnasium.wrappers:TimeLimit", "max_episode_steps": "4"}
    env = wrapped(Hinted, [limit, {"name": "turn_limit", "turns": "3"}])()
    assert isinstance(env.env, gymnasium.wrappers.TimeLimit)
    assert (env.turns, env.env._max_episode_steps) == (3, 4)
    with pytest.raises(UsageError, match="In the wrapper turn_limit: turns = True"):
        wrapped(Hinted, [{"name": "turn_limit", "turns": True}])
