"""The recipes by name: forkgym's own, and those of installed packages."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from forkgym.algos.parts import PARTS
from forkgym.algos.recipes import RECIPES
from forkgym.core.errors import UsageError, suggest
from forkgym.core.plugins import plugins

log = logging.getLogger(__name__)


def recipe(name: str) -> dict[str, Any]:
    """The parts of the recipe with this name. Raises `UsageError` if there is none."""
    if (found := RECIPES.get(name) or recipes().get(name)) is None:
        raise UsageError(f"Unknown algorithm {name!r}. {suggest(name, recipes())}")
    return found


@functools.cache
def recipes() -> dict[str, dict[str, Any]]:
    # An invalid recipe of an installed package is left out, with a warning.
    found = dict(RECIPES)
    for name, given in plugins("forkgym.recipes"):
        problem = "its name is taken" if name in found else _problem(given)
        if problem:
            log.warning("Warning: the installed recipe %r is left out: %s.", name, problem)
        else:
            parts = dict(given)
            found[name] = RECIPES[parts.pop("algo", "graph")] | parts
    return found


def _problem(given: Any) -> str | None:
    if not isinstance(given, Mapping) or not given.keys() <= {"algo", "shaping", *PARTS}:
        return f"it must be a dict with any of algo, {', '.join(PARTS)} and shaping"
    if given.get("algo", "graph") not in [*RECIPES]:
        return "its algo must be one of forkgym's own"
    shapers = given.get("shaping", [])
    if not isinstance(shapers, list) or not all(isinstance(name, str) for name in shapers):
        return "its shaping must be a list of names"
    parts = (given[kind] for kind in PARTS if kind in given)
    if not all(callable(part) and not isinstance(part, type) for part in parts):
        return "its parts must be objects, as in GRPO(), or functions"
    return None
