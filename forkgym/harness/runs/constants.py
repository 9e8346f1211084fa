"""Find the constants of a module that no longer have the value that its file gives them."""

import ast
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from forkgym.core import imports


def set_from_outside(module: ModuleType, files: Iterable[Path]) -> dict[str, Any]:
    """The module's and its classes' constants that were changed, as by `Quiz.tolerance = 2`.

    A constant is a number, a text or None that none of the environment's `files` assigns again.
    """
    assigned = {name for file in files for name in _assignments(imports.read(file))}
    changed = {}
    for holder, name, written in _literals(imports.read(Path(str(module.__file__)))):
        namespace = getattr(vars(module).get(holder), "__dict__", {}) if holder else vars(module)
        value = namespace.get(name, written)
        is_plain = isinstance(value, str | int | float | None)
        if is_plain and value != written and name not in assigned:
            changed[f"{holder}.{name}"] = value
    return changed


@functools.lru_cache(256)
def _literals(source: bytes) -> list[tuple[str, str, object]]:
    """The class, name and value of each constant. The class is empty at the top level."""
    body = _parsed(source).body
    found = [*_constants_in("", body)]
    for node in body:
        if isinstance(node, ast.ClassDef):
            found += _constants_in(node.name, node.body)
    return found


def _constants_in(holder: str, body: list[ast.stmt]) -> Iterator[tuple[str, str, object]]:
    last: dict[str, ast.expr | None] = {}
    for node in body:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                last[name] = value
    for name, value in last.items():
        try:
            yield holder, name, ast.literal_eval(value or "")
        except (ValueError, TypeError, SyntaxError):
            continue


@functools.lru_cache(256)
def _assignments(source: bytes) -> set[str]:
    """The names that code may change as it runs: globals, and attributes of other than `self`."""
    names: set[str] = set()
    for node in ast.walk(_parsed(source)):
        if isinstance(node, ast.Global):
            names.update(node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            is_of_an_instance = ast.unparse(node.value) == "self"
            if not is_of_an_instance:
                names.add(node.attr)
    return names


def _parsed(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # it is a script in another language
        return ast.Module([], [])
