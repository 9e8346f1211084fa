"""Evaluates call expressions against a solution. `calls.py` loads it as its function to call."""

import datetime
import sys
import types
from collections.abc import Callable
from typing import Any


def evaluator(code: str) -> Callable[[str], Any]:
    """Make a function that evaluates an expression in a fresh module of the solution's code."""
    program = compile(code, "solution.py", "exec")

    def fresh_names() -> dict[str, Any]:
        module = sys.modules["solution"] = types.ModuleType("solution")
        exec(program, vars(module))
        return vars(module)

    def evaluate(expression: str) -> Any:
        return _with_plain_times(eval(expression, fresh_names()))

    fresh_names()  # so that slow imports count towards no call's time
    return evaluate


def _with_plain_times(value: Any) -> Any:
    """A value with its dates and times spelt out, since a fingerprint knows only plain data."""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return repr(value).encode()
    if isinstance(value, dict):
        return {_with_plain_times(key): _with_plain_times(item) for key, item in value.items()}
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            return kind(map(_with_plain_times, value))
    return value
