"""BFCL's tasks and simulators, from the user's own `bfcl-eval` package."""

import ast
import copy
import decimal
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import math
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.messages import ToolSchema
from forkgym.envs.data.tasks import read_tasks

_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
"""JSON Schema's names for the types that BFCL names as Python does."""
_LARGEST = 10_000
"""The limit on a costly numeric argument, and on the entries of the simulated file system."""
_DEEPEST = 24
"""The limit on the depth of the simulated file system."""
# Calls run one at a time, since the simulators write to module globals, such as mpmath's precision.
_calling = threading.Lock()


def installed() -> Path:
    """Return the data folder of `bfcl-eval`. Raises `UsageError` if it or mpmath is missing."""
    spec = importlib.util.find_spec("bfcl_eval")
    if spec is None or spec.origin is None or importlib.util.find_spec("mpmath") is None:
        raise UsageError(
            "BFCL needs its authors' package, without its many dependencies: run "
            "pip install --no-deps bfcl-eval==2026.3.23 mpmath."
        )
    return Path(spec.origin).parent / "data"


def read_category(category: str) -> Iterator[dict[str, Any]]:
    """Read the tasks of one category, each with the gold calls of its user turns."""
    version = importlib.metadata.version("bfcl-eval")
    if not (files := sorted(installed().glob(f"BFCL_v*_multi_turn_{category}.json"))):
        raise UsageError(f"bfcl-eval {version} has no category multi_turn_{category}.")
    questions_file = files[-1]
    answers = read_tasks(installed() / "possible_answer" / questions_file.name)
    gold = {row["id"]: row["ground_truth"] for row in answers}
    for row in read_tasks(questions_file):
        classes = row["involved_classes"]
        yield {
            "id": row["id"],
            "category": category,
            "data_version": version,
            "turns": ["\n".join(said["content"] for said in turn) for turn in row["question"]],
            "classes": classes,
            "config": {k: v for k, v in row["initial_config"].items() if k in classes},
            "withheld": row.get("missed_function", {}),
            "gold": [[_read_call(text, classes) for text in turn] for turn in gold[row["id"]]],
        }


def _read_call(text: str, classes: list[str]) -> dict[str, Any]:
    """Parse a gold call, which is written in Python, into a name and arguments by keyword."""
    call = ast.parse(text, mode="eval").body
    assert isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
    owner = next(kind for kind in map(_class, classes[::-1]) if hasattr(kind, call.func.id))
    names = list(inspect.signature(getattr(owner, call.func.id)).parameters)[1:]  # without `self`
    positional = zip(names, call.args, strict=False)
    by_keyword = ((keyword.arg, keyword.value) for keyword in call.keywords)
    nodes = [*positional, *by_keyword]
    arguments = {name: ast.literal_eval(node) for name, node in nodes}
    return {"name": call.func.id, "arguments": json.loads(json.dumps(arguments))}


def _backend() -> Any:
    return importlib.import_module("bfcl_eval.constants.executable_backend_config")


def _class(name: str) -> Any:
    return getattr(importlib.import_module(_backend().CLASS_FILE_PATH_MAPPING[name]), name)


@functools.cache
def schemas(name: str) -> list[ToolSchema]:
    """The tool schemas of the simulator class `name`, with JSON Schema's type names."""

    def standard(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        converted: dict[str, Any] = {}
        for key, item in value.items():
            if key == "type" and isinstance(item, str):
                converted[key] = _TYPES.get(item, item)
            else:
                converted[key] = standard(item)
        return converted

    file = installed() / "multi_turn_func_doc" / _backend().MULTI_TURN_FUNC_DOC_FILE_MAPPING[name]
    keys = ("name", "description", "parameters")
    return [
        {"type": "function", "function": {key: standard(row[key]) for key in keys}}
        for row in read_tasks(file)
    ]


class World:
    """One task's simulators. Calls are dispatched to their methods, and never evaluated."""

    def __init__(self, task: Mapping[str, Any]) -> None:
        # The simulators are kept in a dict, where reseeding a branch does not reach their random
        # generators. They must draw the same numbers as they do for the gold calls.
        self.simulators = {name: _class(name)() for name in task["classes"]}
        for name, simulator in self.simulators.items():
            if name not in _backend().STATELESS_CLASSES:
                config = copy.deepcopy(task["config"].get(name, {}))
                simulator._load_scenario(config, long_context=task["category"] == "long_context")
        # Copy them, since loading a scenario gave them records that belong to their module.
        self.simulators = copy.deepcopy(self.simulators)

    def call(self, name: str, arguments: Mapping[str, Any]) -> tuple[str, bool]:
        """Run a tool. Return its result, worded as by the official executor, and a failure flag."""
        import mpmath

        found = (getattr(each, name, None) for each in reversed(self.simulators.values()))
        method = next(filter(inspect.ismethod, found), None)
        if method is None or name.startswith("_"):
            return f"there is no tool {name!r}.", True
        if _is_unbounded(method, arguments):
            return "an argument or the result is too large.", True
        # Pass copies of mutable defaults, or they would carry one episode's changes into the next.
        defaults = {
            key: parameter.default
            for key, parameter in inspect.signature(method).parameters.items()
            if isinstance(parameter.default, list | dict)
        }
        with _calling, mpmath.workprec(mpmath.mp.prec), decimal.localcontext():
            try:
                return _worded(method(**copy.deepcopy(defaults | dict(arguments)))), False
            except Exception as error:
                return str(error), True

    def same_as(self, other: "World") -> bool:
        """Whether every public attribute of `other`'s simulators has the same value here."""
        return all(
            getattr(self.simulators[name], key) == value
            for name, simulator in other.simulators.items()
            for key, value in vars(simulator).items()
            if not key.startswith("_")
        )


def _is_unbounded(method: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether a call would use up the process's time or memory, which no deadline can stop."""
    sizes = {key: _size(value) for key, value in arguments.items()}
    large = {key for key, size in sizes.items() if size > _LARGEST}
    parameters = inspect.signature(method).parameters
    if large & {"precision", "exponent", "decimal_places"}:
        return True
    # Text or a list that is given in place of a number is repeated when it is multiplied.
    float_parameters = {key for key in parameters if parameters[key].annotation is float}
    may_repeat = any(isinstance(arguments.get(key), str | list) for key in float_parameters)
    has_large_number = any(not isinstance(arguments[key], str) for key in large)
    if may_repeat and has_large_number:
        return True
    digits_of_power = len(str(arguments.get("base", ""))) * sizes.get("exponent", 0)
    if digits_of_power > 10 * _LARGEST:
        return True
    return method.__name__ in ("cp", "mv", "mkdir") and _is_overgrown(method.__self__.root)


def _size(value: Any) -> float:
    """The magnitude of a number, which may be written as text, or 0 for any other value."""
    try:
        return abs(float(value))
    except (TypeError, ValueError):
        return 0
    except OverflowError:
        return math.inf


def _is_overgrown(root: Any) -> bool:
    """Whether the simulated file system has too many entries or is too deep.

    Copies of a folder share its entries, so the tree can double with every few calls.
    """
    level, count = [root], 0
    for _ in range(_DEEPEST):
        level = [entry for folder in level for entry in getattr(folder, "contents", {}).values()]
        count += len(level)
        if count > _LARGEST:
            return True
    return bool(level)


def _worded(result: object) -> str:
    try:
        return json.dumps(result) if isinstance(result, dict) else str(result)
    except TypeError:
        return str(result)
