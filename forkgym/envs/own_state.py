"""Keep episodes apart where they would share state: in a class attribute, or in an argument."""

import copy
import dataclasses
import functools
import inspect
import logging
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from forkgym.core.errors import UsageError, describe

log = logging.getLogger(__name__)

_CONTAINERS = (list, dict, set, deque, bytearray, np.ndarray)
_SLOW_SECONDS = 0.1
_OPT_OUT = "If episodes only read it, annotate it as a ClassVar."


def copy_class_state(instance: object, base: type) -> None:
    """Give an instance its own copy of each class attribute that is a container or a dataclass.

    An attribute stays shared if it is annotated as a `ClassVar`, is listed in `shared`, or is a
    setting that `base` declares.
    """
    kind = type(instance)
    own_classes = [each for each in kind.__mro__ if each not in base.__mro__]
    names = {name for each in own_classes for name in vars(each) if not name.startswith("__")}
    names -= {*getattr(kind, "shared", ()), *vars(instance)}
    for name in sorted(names):
        value = next(vars(each)[name] for each in own_classes if name in vars(each))
        if not _is_state(value) or hasattr(base, name) or _is_class_var(name, own_classes):
            continue
        vars(instance)[name] = _copied(value, f"{kind.__name__}.{name}")


def copy_arguments(maker: object, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, with each list, dict and set copied, since it may change them.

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
    if type(value) is dict:
        return {key: _copied_containers(item) for key, item in value.items()}
    if type(value) in (list, set):
        return type(value)(map(_copied_containers, value))
    return value


def _is_state(value: object) -> bool:
    return isinstance(value, _CONTAINERS) or dataclasses.is_dataclass(type(value))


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
