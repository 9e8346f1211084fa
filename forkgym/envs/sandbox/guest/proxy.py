"""A stand-in for an object in the other sandbox, and the operations that it can ask for."""

import collections
import copy
import itertools
import operator
import types
from collections.abc import Callable
from typing import Any

from .plain import refill

BASES: dict[str, type] = {
    kind.__name__: kind
    for kind in (int, float, str, list, tuple, set, frozenset, dict, types.GeneratorType)
}
"""The built-in classes that `isinstance` recognises through a proxy."""
_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()
_COMPARISONS = "eq lt le gt ge".split()
IN_PLACE = [f"i{name}" for name in _ARITHMETIC]
BINARY = [*_COMPARISONS, *_ARITHMETIC, *IN_PLACE]
_OTHER_OPERATORS = "neg pos invert abs index contains getitem setitem delitem".split()
_FUNCTIONS: list[Any] = [iter, len, bool, str, repr, hash, int, float, round, format, dir, reversed]
_FORWARDED = ("__name__", "__qualname__", "__doc__", "__dict__", "__members__", "__version__")
"""The only special attributes that are fetched. The others are questions from Python or pytest."""
_BATCH = 1000
"""An iterator gives this many items one by one, and from then on this many at a time."""


def _exit(manager: Any, error: BaseException | None) -> bool:
    kind = None if error is None else type(error)
    return bool(type(manager).__exit__(manager, kind, error, None))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "get": getattr,
    "set": setattr,
    "delete": delattr,
    "refill_get": lambda holder, name, new: refill(getattr(holder, name), new),
    "refill_getitem": lambda holder, key, new: refill(holder[key], new),
    "next": lambda iterator, count: [*itertools.islice(iterator, count)],
    "enter": lambda manager: type(manager).__enter__(manager),
    "exit": _exit,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "isinstance": isinstance,
    "issubclass": issubclass,
    **{function.__name__: function for function in _FUNCTIONS},
    **{name: getattr(operator, f"__{name}__") for name in [*BINARY, *_OTHER_OPERATORS]},
}


class Handle:
    """What a proxy knows of its object. It is kept apart, so that it hides no attribute."""

    def __init__(self, ask: Callable[..., Any], kind: str, base: str) -> None:
        self.ask = ask
        self.kind = kind
        """The name of the object's class."""
        self.base = BASES.get(base)
        self.items: collections.deque[Any] = collections.deque()
        """The items of an iterator that have arrived and are not yet taken."""
        self.taken = 0


class Proxy:
    """A stand-in for an object that is not plain data. It passes each operation to its link."""

    __slots__ = ("__weakref__", "_handle_")

    def __init__(self, handle: Handle) -> None:
        object.__setattr__(self, "_handle_", handle)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return handle_of(self).base or type(self)
        if name in _FORWARDED or not name.startswith(("__", "_pytest", "pytest")):
            return handle_of(self).ask("get", self, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        handle_of(self).ask("set", self, name, value)

    def __delattr__(self, name: str) -> None:
        handle_of(self).ask("delete", self, name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return handle_of(self).ask("call", self, arguments, keywords)

    def __next__(self) -> Any:
        handle = handle_of(self)
        if not handle.items:
            handle.items.extend(handle.ask("next", self, 1 if handle.taken < _BATCH else _BATCH))
        if not handle.items:
            raise StopIteration
        handle.taken += 1
        return handle.items.popleft()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> Any:
        return handle_of(self).ask("exit", self, error)

    def __deepcopy__(self, memo: object) -> Any:
        return handle_of(self).ask("deepcopy", self)

    def __instancecheck__(self, value: object) -> Any:
        return is_proxy(value) and handle_of(self).ask("isinstance", value, self)

    def __subclasscheck__(self, value: object) -> Any:
        return is_proxy(value) and handle_of(self).ask("issubclass", value, self)


class FunctionProxy(Proxy):
    """A proxy for a function, which becomes a method when it is stored in a class."""

    __slots__ = ()

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def is_proxy(value: object) -> bool:
    return type(value) in (Proxy, FunctionProxy)


def handle_of(proxy: object) -> Handle:
    handle: Handle = object.__getattribute__(proxy, "_handle_")
    return handle


def _forwarding(operation: str) -> Callable[..., Any]:
    return lambda self, *others: handle_of(self).ask(operation, self, *others)


def _reflected(operation: str) -> Callable[..., Any]:
    return lambda self, other: handle_of(self).ask(operation, other, self)


for _name in [*BINARY, *_OTHER_OPERATORS, *(f.__name__ for f in _FUNCTIONS), "enter", "copy"]:
    setattr(Proxy, f"__{_name}__", _forwarding(_name))
for _name in _ARITHMETIC:
    setattr(Proxy, f"__r{_name}__", _reflected(_name))
