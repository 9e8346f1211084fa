"""Fit the arguments that a config gives to the type hints of the constructor that takes them."""

import contextlib
import datetime
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from forkgym.core.errors import UsageError
from forkgym.core.settings import explain

_TOML_TYPES = (str, int, float, bool, datetime.datetime, datetime.date, datetime.time, type(None))
_CONFIG = ConfigDict(arbitrary_types_allowed=True, extra="forbid")


def fit_to_hints(
    maker: Callable[..., Any], arguments: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Convert the arguments of a class or a function to its type hints, as `"3"` to 3 for `int`.

    An argument stays as it is if it holds a Python object that no config could hold, or if its hint
    is absent or cannot be resolved. A number never becomes text, since `3.10` has lost a digit by
    the time it gets here.

    Raises `UsageError` for a value that contradicts its hint. Its name there follows `prefix`.
    """
    fitted = dict(arguments)
    for name, value in arguments.items():
        validator = _validator(maker, name) if _is_plain_data(value) else None
        if validator is not None:
            fitted[name] = _converted(value, validator, prefix + name)
    return fitted


def _is_plain_data(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain_data, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    return type(value) in _TOML_TYPES


def _validator(maker: Callable[..., Any], name: str) -> TypeAdapter[Any] | None:
    """The validator of a tuple that holds only this argument, or None without a usable hint."""
    try:
        # In a tuple, because pydantic takes no config for a bare dataclass or model.
        in_tuple: Any = types.GenericAlias(tuple, (_hint(maker, name),))
        return TypeAdapter(in_tuple, config=_CONFIG)
    except Exception:  # a hint can be any expression, such as a name under TYPE_CHECKING
        return None


def _hint(maker: Callable[..., Any], name: str) -> Any:
    """Resolve one parameter's hint by itself, so that another's cannot make it fail."""
    for function in _constructors(maker):
        parameters = inspect.signature(function).parameters
        if name in parameters:
            parameter = parameters[name]
            if parameter.annotation is parameter.empty:
                return Any
            holder = types.SimpleNamespace(__annotations__={name: parameter.annotation})
            namespace = getattr(inspect.unwrap(function), "__globals__", {})
            hint = typing.get_type_hints(holder, namespace, include_extras=True)[name]
            return hint | None if parameter.default is None else hint
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            break
    return Any


def _constructors(maker: Callable[..., Any]) -> list[Callable[..., Any]]:
    """A function itself, or a class's constructor and those to which `**kwargs` may pass on."""
    if isinstance(maker, functools.partial):
        return _constructors(maker.func)
    if isinstance(maker, type):
        return [vars(base)["__init__"] for base in maker.__mro__ if "__init__" in vars(base)]
    return [maker]


def _converted(value: Any, validator: TypeAdapter[Any], key: str) -> Any:
    if not validator.pydantic_complete:  # a class in the hint has hints that cannot be resolved
        return value
    try:
        (converted,) = validator.validate_python((value,))
    except ValidationError as error:
        problem = error.errors()[0]
        field = f" ({problem['loc'][-1]})" if isinstance(value, dict) and problem["loc"][1:] else ""
        raise UsageError(f"{key} = {value!r:.80}: {explain(problem, key)}{field}.") from None
    for before, after in _paired_items(value, converted):
        if isinstance(before, bool) and type(after) in (int, float):  # pydantic reads true as 1
            raise UsageError(f"{key} = {value!r:.80}: a number cannot be true or false.")
        if isinstance(after, Iterator):  # pydantic's `Iterable`, which only one episode could read
            return value
    with contextlib.suppress(ValueError):
        if validator.validate_python((value,), strict=True) == (value,):
            return value  # it fits already, so the caller's own list or dict is passed on
    return converted


def _paired_items(before: Any, after: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each innermost item of a value, with what the conversion made of it."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before.keys() & after.keys():
            yield from _paired_items(before[key], after[key])
    elif isinstance(before, list | tuple) and isinstance(after, list | tuple):
        for old, new in zip(before, after, strict=False):
            yield from _paired_items(old, new)
    else:
        yield before, after
