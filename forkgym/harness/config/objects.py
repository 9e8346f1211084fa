"""Separate the Python objects that a caller gave from the settings that a file can hold."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from forkgym.algos.parts import PARTS
from forkgym.core.contracts import is_shaper
from forkgym.core.errors import UsageError
from forkgym.core.protocols import OWN_TEACHERS
from forkgym.harness.config.paths import with_absolute_paths
from forkgym.harness.config.values import (
    NONE,
    OBJECT,
    Values,
    deep_merge,
    object_name,
    shapers_by_label,
)


@dataclass
class LiveObjects:
    """The settings that were given as Python objects. The config holds only a label for each."""

    env: Any = None
    """A class, or a function that makes an environment."""
    model: Any = None
    """A policy, or a script that gives the next reply."""
    agent: Any = None
    """A function that plays a whole episode through an endpoint."""
    data: Any = None
    eval_data: Any = None
    """`data` and `eval_data` are rows, or anything else that tasks can be read from."""
    parts: dict[str, Any] = field(default_factory=dict)
    """Parts of the algorithm by their kind, such as `credit`, and shapers as `shaping.LABEL`."""


def either(live: Any, named: Any) -> Any:
    """The live object if there is one, and otherwise what the config names."""
    return named if live is None else live


def gathered(stored: Values, given: Mapping[str, Any]) -> tuple[Values, LiveObjects]:
    """Merge a caller's settings over a file's, and take the Python objects out of them.

    Raises `UsageError` where the file has the label of an object that was not given again.
    """
    plain: Values = {}
    live: Values = {}
    parts: Values = {}
    for key, value in given.items():
        if isinstance(value, os.PathLike):
            plain[key] = os.fspath(value)
            if key == "teacher" and plain[key] in OWN_TEACHERS:  # a `Path` drops the "./"
                plain[key] = os.path.abspath(value)
        elif key in PARTS and callable(value):
            parts[key] = _instance(value)
            plain[key] = {"name": object_name(parts[key])}
        elif key == "shaping" and value is not None:
            plain[key] = shapers_by_label(value)
            for label, section in plain[key].items():
                shaper = _instance(section)
                if is_shaper(shaper):
                    parts[f"shaping.{label}"] = shaper
                    plain[key][label] = {"name": object_name(shaper)}
        elif isinstance(value, BaseModel):
            plain[key] = value.model_dump(exclude_unset=True)
        elif _is_live(key, value):
            live[key] = value
            plain[key] = object_name(value)
        elif value is not None:
            plain[key] = value

    unset = {key for key, value in plain.items() if isinstance(value, str) and value == NONE}
    stored = {key: value for key, value in stored.items() if key not in unset}
    plain = {key: value for key, value in plain.items() if key not in unset}
    values = deep_merge(stored, with_absolute_paths(plain, Path()))
    _refuse_labels_without_objects(values, live.keys() | parts.keys())
    return values, LiveObjects(**live, parts=parts)


def _instance(part: Any) -> Any:
    """The part itself or, if it is given as a class, an instance with the default settings."""
    return part() if isinstance(part, type) else part


def _is_live(key: str, value: object) -> bool:
    """Whether a setting's value is a Python object that belongs in `LiveObjects`."""
    if key == "agent":
        return callable(value)
    return key in ("env", "model", "data", "eval_data") and not isinstance(value, str | None)


def _refuse_labels_without_objects(values: Values, given_keys: set[str]) -> None:
    shapers = {f"shaping.{label}": section for label, section in values.get("shaping", {}).items()}
    for key, value in (values | shapers).items():
        is_part = key in PARTS or key in shapers
        name = value.get("name") if is_part and isinstance(value, dict) else value
        if key in given_keys:
            continue
        if isinstance(name, str) and name.startswith(OBJECT):
            described = name.removeprefix(OBJECT)
            raise UsageError(f"{key} was the Python object {described}. Give it again.")
