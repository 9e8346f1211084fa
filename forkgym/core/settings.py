"""The base class of all settings, and their validation. Each class lives beside its reader."""

import datetime
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard, TypeVar, get_origin
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    validate_call,
)
from pydantic_core import ErrorDetails

from forkgym.core.errors import UsageError, suggest

S = TypeVar("S", bound=BaseModel)
F = TypeVar("F", bound=Callable[..., Any])


class Settings(BaseModel):
    """The base of settings classes, which are frozen, keyword-only, and refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_for_number(cls, value: object, info: ValidationInfo) -> object:
        # pydantic would read `steps = true` as 1.
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation != bool:  # noqa: E721
            raise ValueError("it cannot be true or false")
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _list_from_numbered_keys(cls, value: object, info: ValidationInfo) -> object:
        # As from `--set wrappers.0.name=turn_limit`, where no config file has that list.
        is_list = get_origin(cls.model_fields[info.field_name or ""].annotation) is list
        if not (is_list and is_numbered(value)):
            return value
        numbers = [str(number) for number in range(len(value))]
        if missing := [number for number in numbers if number not in value]:
            raise ValueError(f"there is no entry {missing[0]}. Entries are counted from 0")
        return [value[number] for number in numbers]


def is_numbered(value: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether a value is a table whose keys are all numbers, as `wrappers.0.turns=5` gives."""
    if not (isinstance(value, Mapping) and value):
        return False
    return all(isinstance(key, str) and key.isdecimal() for key in value)


def explain(problem: ErrorDetails, key: str) -> str:
    """pydantic's complaint about the setting `key`, with the remedy if text lacks its quotes."""
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    lacks_quotes = isinstance(problem["input"], int | float | datetime.date | datetime.time)
    if problem["type"] == "string_type" and lacks_quotes:
        return f"{message}. Put text in quotes, which a shell must pass on: '{key}=\"...\"'"
    return message


def checked(model: type[S], values: Mapping[str, Any], section: str = "") -> S:
    """Build settings from plain values. Raises `UsageError` with one line for each bad key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        prefix = f"{section}." if section else ""
        lines = []
        for problem in error.errors():
            key = prefix + ".".join(map(str, problem["loc"]))
            message = explain(problem, key)
            if problem["type"] == "extra_forbidden":
                lines.append(f"Unknown setting {key!r}. {suggest(key, _keys(model, prefix))}")
            elif problem["type"] == "missing":
                flag = "" if "." in key else f"give --{key} or "
                lines.append(f"{key} is required: {flag}set it in the config file.")
            elif problem["loc"] and not isinstance(problem["input"], Mapping):
                lines.append(f"{key} = {problem['input']!r}: {message}.")
            else:
                lines.append(f"{key.rstrip('.')}: {message}.".removeprefix(": "))
        raise UsageError("\n".join(lines)) from None


def checked_options(constructor: F) -> F:
    """Decorate an environment's constructor to check its arguments against their type hints.

    The check is strict, so neither `"5"` nor `true` passes for a number.
    """
    config = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
    signature = inspect.signature(constructor)

    @functools.cache
    def validator() -> Callable[..., None]:  # built on first use, to keep imports quick
        return validate_call(config=config)(functools.wraps(constructor)(lambda *_, **__: None))

    @functools.wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> None:
        signature.bind(*args, **kwargs)
        try:
            validator()(*args, **kwargs)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UsageError(
                f"env_args.{problem['loc'][0]} = {problem['input']!r:.80}: {problem['msg']}."
            ) from None
        constructor(*args, **kwargs)

    return construct  # type: ignore[return-value]


def check_url(url: str, name: str, example: str) -> None:
    """Raise `ValueError` unless `url` is an HTTP(S) address without credentials or a query.

    The message does not repeat the URL, which may hold a secret.
    """
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError(
            f"{name} is stored with the run, so it cannot hold a password or a query. A key "
            "belongs in an environment variable"
        )
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{name} must look like http://localhost:8000/{example}")


def _keys(model: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{prefix}{name}.")
