"""The `@tool` decorator: a method's hints and docstring become its schema and its validation."""

import dataclasses
import inspect
import json
import re
import typing
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, overload

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from forkgym.core.errors import UsageError, describe
from forkgym.core.messages import ToolSchema

F = TypeVar("F", bound=Callable[..., Any])


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(*, name: str | None = None) -> Callable[[F], F]: ...
def tool(function: F | None = None, /, *, name: str | None = None) -> F | Callable[[F], F]:
    """Offer a method of a `ToolEnv`, blocking or async, to the model as a tool.

    The method's type hints and docstring become the schema that the model sees. Bytes in a result
    are read as UTF-8 text, and any other result that is not text is shown as JSON.

    Args:
        function: The method, when the decorator is written without parentheses.
        name: The tool's name, by default the method's.

    Returns:
        The method itself or, without `function`, a decorator.

    Raises:
        UsageError: If it decorates anything but a function, or the name is not a valid one.

    Example:
        class Calculator(forkgym.ToolEnv):
            @forkgym.tool
            def add(self, a: int, b: int) -> int:
                '''Add two numbers.'''
                return a + b
    """

    def mark(method: F) -> F:
        if not inspect.isfunction(method):
            raise UsageError('Write @tool or @tool(name="...") directly above a method.')
        if not re.fullmatch(r"[^\W\d][\w.-]*", name or method.__name__):
            raise UsageError(f"The tool name {name!r} may hold only letters, digits, _ . and -.")
        method._tool_name = name or method.__name__  # type: ignore[attr-defined]
        return method

    return mark if function is None else mark(function)


class _NoTitles(GenerateJsonSchema):
    """Titles only repeat the names, at a cost in prompt tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@dataclasses.dataclass
class Tool:
    """A `@tool` method, with the schema and the argument check that its signature gives."""

    name: str
    method: Callable[..., Any]

    @cached_property
    def _model(self) -> type[pydantic.BaseModel]:
        try:
            hints = typing.get_type_hints(self.method, include_extras=True)
            fields: dict[str, Any] = {}
            for p in list(inspect.signature(self.method).parameters.values())[1:]:
                if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
                    raise TypeError(f"{p} cannot be given by name")
                # Through an alias, so that an argument may be called `json` or `schema`.
                hint = typing.Annotated[hints.get(p.name, Any), pydantic.Field(alias=p.name)]  # type: ignore[valid-type]
                fields[f"arg_{p.name}"] = (hint, ... if p.default is p.empty else p.default)
            config = pydantic.ConfigDict(extra="forbid")
            return pydantic.create_model(self.name, __config__=config, **fields)
        except (NameError, TypeError, pydantic.PydanticUserError) as error:
            cause = describe(error).splitlines()[0]
            raise UsageError(f"The tool {self.name} has no JSON Schema: {cause}") from error

    @cached_property
    def schema(self) -> ToolSchema:
        """The tool's description for the model, from the method's type hints and docstring."""
        import docstring_parser

        doc = docstring_parser.parse(inspect.getdoc(self.method) or "")
        arguments = self._model.model_json_schema(schema_generator=_NoTitles)
        del arguments["title"], arguments["additionalProperties"]
        for param in doc.params:
            if param.description and param.arg_name in arguments["properties"]:
                arguments["properties"][param.arg_name].setdefault("description", param.description)
        description = (doc.description or "").strip()
        return {
            "type": "function",
            "function": {"name": self.name, "description": description, "parameters": arguments},
        }

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert arguments to their hinted types. Raises `ValueError` with words for the model."""
        try:
            # From JSON, so that the tool gets a copy and cannot change the recorded call.
            values = self._model.model_validate_json(json.dumps(arguments))
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
            raise ValueError("; ".join(problems)) from None
        return {name.removeprefix("arg_"): value for name, value in values}


def result_text(result: object) -> str:
    """Convert a tool's result to text: a string stays as it is, and anything else becomes JSON."""
    if isinstance(result, str):
        return result
    plain = to_jsonable_python(_without_bytes(result), fallback=_unusual)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _without_bytes(value: Any) -> Any:
    """A copy of a result in which bytes, at any depth, are text that a model can read."""
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        if b"\0" in data:
            return f"[{len(data)} bytes of binary data, which cannot be shown as text]"
        return data.decode(errors="backslashreplace")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _without_bytes(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_without_bytes(item) for item in value]
    return value


def _unusual(value: Any) -> Any:
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # such as a database row
        return _without_bytes(dict(value))
    return _without_bytes(value.tolist()) if hasattr(value, "tolist") else str(value)
