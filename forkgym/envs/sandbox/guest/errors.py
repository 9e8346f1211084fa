"""Rebuild the other sandbox's exceptions here, so that `except` and `pytest.raises` match them."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

_MAX_MESSAGE = 10_000
# A test runner takes some of its own exceptions to mean that all is well.
_RUNNERS = ("_pytest", "pytest", "pluggy", "unittest", "bdb", "_guest")


def message_of(error: BaseException) -> str:
    try:
        return str(error)[:_MAX_MESSAGE]
    except Exception:
        return ""


def attributes_of(error: BaseException) -> dict[str, Any]:
    """An exception's public data, such as `args` and `errno`."""
    found = {}
    # An AttributeError's `obj` is whichever object lacked the attribute, and must not travel.
    for name in set(dir(error)) - {"obj"}:
        with contextlib.suppress(Exception):
            if not name.startswith("_") and not callable(value := getattr(error, name)):
                found[name] = value
    return found


def known_class(module: str, name: str) -> type[BaseException] | None:
    """The exception class of this name, if it is loaded here too and is safe to raise."""
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not (isinstance(found, type) and issubclass(found, Exception | SystemExit)):
        return None
    if found.__module__.startswith(_RUNNERS) or issubclass(found, ExceptionGroup):
        return None
    return found


class _Mirror(type):
    """The type of a stand-in for an exception class. Calling the stand-in calls the original."""

    def __call__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        if ask := vars(cls).get("_ask"):
            return ask("call", cls, arguments, keywords)
        return super().__call__(*arguments, **keywords)


def mirror_class(name: str, bases: list[type], ask: Callable[..., Any]) -> type:
    """Make a stand-in for an exception class that exists only in the other sandbox."""

    def method(error: BaseException, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return ask("get", error, name)

    members = {"_ask": ask, "__getattr__": method, "__str__": _message}
    return _Mirror(name, tuple(bases) or (Exception,), members)


def rebuild(kind: type[BaseException], message: str, attributes: dict[str, Any]) -> BaseException:
    """Make an exception with this message and data, without running its constructor."""
    error = kind.__new__(kind)
    _fill(error, message, attributes)
    if message_of(error) != message:
        subclass: Any = type(kind.__name__, (kind,), {"__str__": _message})
        error = subclass.__new__(subclass)
        _fill(error, message, attributes)
    return error


def _fill(error: BaseException, message: str, attributes: dict[str, Any]) -> None:
    vars(error)["_message"] = message
    for name, value in attributes.items():
        # Setting an OSError's empty `filename` would put "None" into its message.
        is_unset = value is None and hasattr(type(error), name)
        if not (is_unset or name.startswith("_")):
            with contextlib.suppress(AttributeError, TypeError):
                setattr(error, name, value)


def _message(error: BaseException) -> str:
    return str(vars(error).get("_message", ""))
