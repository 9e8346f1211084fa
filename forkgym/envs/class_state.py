"""Keep episodes apart where their state is written as a class attribute, such as `cart = []`."""

import copy
import dataclasses
import functools
import inspect
import logging
import time
from collections import deque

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
