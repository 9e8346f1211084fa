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
_LARGEST = 10_000
_DEEPEST = 24
# The simulators write to module globals, such as mpmath's precision.
_calling = threading.Lock()


def installed() -> Path:
    """The package's data folder."""
    spec = importlib.util.find_spec("bfcl_eval")
    if spec is None or spec.origin is None or importlib.util.find_spec("mpmath") is None:
        raise UsageError(
            "BFCL needs its authors' package, without its many dependencies: run "
            "pip install --no-deps bfcl-eval==2026.3.23 mpmath."
        )
    return Path(spec.origin).parent / "data"


def read_category(category: str) -> Iterator[dict[str, Any]]:
    version = importlib.metadata.version("bfcl-eval")
    if not (files := sorted(installed().glob(f"BFCL_v*_multi_turn_{category}.json"))):
        raise UsageError(f"bfcl-eval {version} has no category multi_turn_{category}.")
    answers = read_tasks(installed() / "possible_answer" / files[-1].name)
    gold = {row["id"]: row["ground_truth"] for row in answers}
    for row in read_tasks(files[-1]):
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
    call = ast.parse(text, mode="eval").body
    assert isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
    owner = next(kind for kind in map(_class, classes[::-1]) if hasattr(kind, call.func.id))
    names = list(inspect.signature(getattr(owner, call.func.id)).parameters)[1:]
    nodes = [*zip(names, call.args, strict=False), *((k.arg, k.value) for k in call.keywords)]
    arguments = {name: ast.literal_eval(node) for name, node in nodes}
    return {"name": call.func.id, "arguments": json.loads(json.dumps(arguments))}


def _backend() -> Any:
    return importlib.import_module("bfcl_eval.constants.executable_backend_config")


def _class(name: str) -> Any:
    return getattr(importlib.import_module(_backend().CLASS_FILE_PATH_MAPPING[name]), name)


@functools.cache
def schemas(name: str) -> list[ToolSchema]:
    def standard(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            key: _TYPES.get(item, item)
            if key == "type" and isinstance(item, str)
            else standard(item)
            for key, item in value.items()
        }

    file = installed() / "multi_turn_func_doc" / _backend().MULTI_TURN_FUNC_DOC_FILE_MAPPING[name]
    keys = ("name", "description", "parameters")
    return [
        {"type": "function", "function": {key: standard(row[key]) for key in keys}}
        for row in read_tasks(file)
    ]


class World:
    """One task's simulators. Calls are dispatched to their methods, and never evaluated."""

    def __init__(self, task: Mapping[str, Any]) -> None:
        # In a dict, where reseeding a branch does not reach their generators: those must draw
        # what they draw for the gold calls.
        self.simulators = {name: _class(name)() for name in task["classes"]}
        for name, simulator in self.simulators.items():
            if name not in _backend().STATELESS_CLASSES:
                config = copy.deepcopy(task["config"].get(name, {}))
                simulator._load_scenario(config, long_context=task["category"] == "long_context")
        self.simulators = copy.deepcopy(self.simulators)  # they took in records of their module's

    def call(self, name: str, arguments: Mapping[str, Any]) -> tuple[str, bool]:
        """The result as the official executor words it, and whether the call raised."""
        import mpmath

        found = (getattr(each, name, None) for each in reversed(self.simulators.values()))
        method = next(filter(inspect.ismethod, found), None)
        if method is None or name.startswith("_"):
            return f"there is no tool {name!r}.", True
        if _is_unbounded(method, arguments):
            return "an argument or the result is too large.", True
        # Or a list that is a default would carry one episode's changes into the next.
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
        return all(
            getattr(self.simulators[name], key) == value
            for name, simulator in other.simulators.items()
            for key, value in vars(simulator).items()
            if not key.startswith("_")
        )


def _is_unbounded(method: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether it would take the whole process's time or memory, which no deadline can stop."""
    sizes = {key: _size(value) for key, value in arguments.items()}
    large = {key for key, size in sizes.items() if size > _LARGEST}
    parameters = inspect.signature(method).parameters
    repeats = any(  # text times a number
        isinstance(value, str | list) and key in parameters and parameters[key].annotation is float
        for key, value in arguments.items()
    )
    numbers = [key for key in large if not isinstance(arguments[key], str)]
    if large & {"precision", "exponent", "decimal_places"} or (numbers and repeats):
        return True
    if len(str(arguments.get("base", ""))) * sizes.get("exponent", 0) > 10 * _LARGEST:
        return True
    return method.__name__ in ("cp", "mv", "mkdir") and _is_overgrown(method.__self__.root)


def _size(value: Any) -> float:
    try:
        return abs(float(value))
    except (TypeError, ValueError):
        return 0
    except OverflowError:
        return math.inf


def _is_overgrown(root: Any) -> bool:
    """Copies of a folder share its entries, so the tree can double with every few calls."""
    level, count = [root], 0
    for _ in range(_DEEPEST):
        level = [entry for folder in level for entry in getattr(folder, "contents", {}).values()]
        if (count := count + len(level)) > _LARGEST:
            return True
    return bool(level)


def _worded(result: object) -> str:
    try:
        return json.dumps(result) if isinstance(result, dict) else str(result)
    except TypeError:
        return str(result)
