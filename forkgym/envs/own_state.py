"""Keep episodes apart where they would share state: in a class attribute, or in an argument."""

import copy
import dataclasses
import enum
import functools
import inspect
import logging
import sys
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel

from forkgym.core import imports
from forkgym.core.errors import UsageError, describe

log = logging.getLogger(__name__)

_CONTAINERS = (list, dict, set, deque, bytearray, np.ndarray)
_SLOW_SECONDS = 0.1
_OPT_OUT = "If episodes only read it, annotate it as a ClassVar."


def copy_class_state(instance: object, base: type) -> None:
    """Give an instance its own copy of each class attribute that may hold state.

    An attribute stays shared if it is annotated as a `ClassVar`, is listed in `shared`, or is a
    setting that `base` declares.
    """
    kind = type(instance)
    own_classes = [each for each in kind.__mro__ if each not in base.__mro__]
    names = {name for each in own_classes for name in vars(each) if not name.startswith("__")}
    names -= {*getattr(kind, "shared", ()), *vars(instance)}
    for name in sorted(names):
        value = next(vars(each)[name] for each in own_classes if name in vars(each))
        is_state = _is_state(value)
        if not (is_state or _is_own_object(value)):
            continue
        if hasattr(base, name) or _is_class_var(name, own_classes):
            continue
        try:
            vars(instance)[name] = _copied(value, f"{kind.__name__}.{name}")
        except UsageError:
            if is_state:  # any other object holds a lock or a connection, and is made to be shared
                raise


def copy_arguments(maker: object, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, with each container and record copied, since it may change them.

    An argument that `maker` lists in `shared` stays the same object. So do those of built-in
    environments, which only read them, and may be given a whole corpus.
    """
    if str(getattr(maker, "__module__", "")).startswith("forkgym."):
        return dict(arguments)
    shared = getattr(maker, "shared", ())
    return {
        name: value if name in shared else _copied_containers(value)
        for name, value in arguments.items()
    }


def _copied_containers(value: Any) -> Any:
    """Copy containers and records at any depth. Other objects, such as clients, stay the same."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_copied_containers, value))
    if isinstance(value, dict):
        own = copy.copy(value)
        for key, item in value.items():
            own[key] = _copied_containers(item)
        return own
    if isinstance(value, deque):
        return deque(map(_copied_containers, value), value.maxlen)
    if _is_record(value) and hasattr(value, "__dict__"):
        own = copy.copy(value)
        vars(own).update(_copied_containers(vars(value)))
        return own
    return value


def _is_record(value: object) -> bool:
    return isinstance(value, BaseModel | SimpleNamespace) or dataclasses.is_dataclass(type(value))


def _is_state(value: object) -> bool:
    if type(value) is tuple:
        return any(map(_is_state, value))
    return isinstance(value, _CONTAINERS) or _is_record(value)


def _is_own_object(value: object) -> bool:
    """Whether a value is an instance of one of the user's classes, and neither code nor an enum."""
    if callable(value) or hasattr(value, "__get__") or isinstance(value, enum.Enum):
        return False
    return _is_own_module(type(value).__module__)


@functools.cache
def _is_own_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (file is not None and imports.is_own(Path(file)))


def _is_class_var(name: str, classes: list[type]) -> bool:
    # As text, since an annotation may be a string that cannot be evaluated here.
    return any("ClassVar" in str(inspect.get_annotations(each).get(name)) for each in classes)


def _copied(value: object, label: str) -> object:
    began = time.thread_time()
    try:
        own = copy.deepcopy(value)
    except Exception as error:
        raise UsageError(
            f"Each episode gets a copy of {label}, but it cannot be copied ({describe(error)}). "
            + _OPT_OUT
        ) from None
    if time.thread_time() - began > _SLOW_SECONDS:
        _warn_of_slow_copy(label)
    return own


@functools.cache
def _warn_of_slow_copy(label: str) -> None:
    log.warning("Each episode gets a copy of %s, which is slow. %s", label, _OPT_OUT)
