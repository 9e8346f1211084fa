"""Arguments that are written as bare text, so that only the tool's schema knows their types."""

import ast
import json
import warnings
from typing import Any

from forkgym.core.syntax import schemas
from forkgym.core.syntax.schemas import Schema


def read(text: str, key: str, schema: Schema, null: str) -> Any:
    """The value of the argument `key`. `null` is how the chat template spells a null."""
    fields = schemas.properties(schema)
    return _typed(text, fields[key] if key in fields else _unnamed_field(schema), schema, null)


def write(value: Any, null: str) -> str:
    """Write text as it is, and any other value as JSON."""
    if value is None:
        return null
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parsed(text: str, *, may_be_python: bool) -> Any:
    """The value that a text spells in JSON or as a Python literal, or else the text itself."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:  # the templates write True and None as Python does
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip()) if may_be_python else text
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return text


def _unnamed_field(schema: Schema) -> Schema:
    """The schema of a parameter that a tool's schema does not list by name."""
    options = []
    for part in schemas.parts(schema, schema):
        options += part.get("patternProperties", {}).values()
        options.append(part.get("additionalProperties", False))
    return {"anyOf": options}


def _typed(text: str, field: Schema, root: Schema, null: str) -> Any:
    """Convert a parameter's text to a value, guided by the types that its schema allows.

    A value that cannot be read stays text, so that the tool's own check reports it.
    """
    types = schemas.types(field, root)
    if types == {"string"} or text in schemas.listed_values(field, root):
        return text
    if text == null and "null" in types:
        return None
    value = parsed(text, may_be_python=bool(types))
    if "string" not in types:
        return value
    # Text and other types are allowed. Take another only where nothing is lost, as 1.10's zero is.
    kind = schemas.type_of(value)
    if kind == "string" or kind not in types:
        return text
    return value if kind in ("array", "object", "boolean") or json.dumps(value) == text else text
