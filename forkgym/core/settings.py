"""Settings live beside the code that reads them; this is their base and their checking."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from forkgym.core.errors import UsageError, suggest

S = TypeVar("S", bound=BaseModel)


class Settings(BaseModel):
    """Frozen, keyword-only, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_for_number(cls, value: object, info: ValidationInfo) -> object:
        # pydantic would read `steps = true` as 1.
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation != bool:  # noqa: E721
            raise ValueError("it cannot be true or false")
        return value


def checked(model: type[S], values: Mapping[str, Any], section: str = "") -> S:
    """Validate, and turn each complaint into a line that names the key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        prefix = f"{section}." if section else ""
        lines = []
        for problem in error.errors():
            key = prefix + ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ").rstrip(".")
            if problem["type"] == "extra_forbidden":
                lines.append(f"Unknown setting {key!r}. {suggest(key, _keys(model, prefix))}")
            elif problem["type"] == "missing":
                lines.append(f"{key} is required: give --{key} or set it in the config file.")
            elif problem["loc"] and not isinstance(problem["input"], Mapping):
                lines.append(f"{key} = {problem['input']!r}: {message}.")
            else:
                lines.append(f"{key.rstrip('.')}: {message}.".removeprefix(": "))
        raise UsageError("\n".join(lines)) from None


def _keys(model: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{prefix}{name}.")
