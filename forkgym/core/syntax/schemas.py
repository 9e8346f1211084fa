"""Read a tool's JSON Schema, in any draft from 7 on and however its parts are nested."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any] | bool
"""A JSON Schema. `True` allows any value, and `False` none."""

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def referred_to(reference: str, root: Schema) -> Schema:
    """The part of `root` that a `$ref` points to. One that points elsewhere allows any value."""
    document, *path = unquote(reference).split("/")
    if document != "#":
        return True
    found: Any = root
    try:
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        return True
    return found if isinstance(found, Mapping | bool) else True


def parts(
    schema: Schema, root: Schema, through: tuple[str, ...] = ("allOf", "anyOf", "oneOf")
) -> Iterator[Mapping[str, Any]]:
    """A schema, and once each the schemas that it takes in by `$ref` or a keyword of `through`."""
    waiting, seen = [schema], set()
    while waiting:
        part = waiting.pop(0)
        if not isinstance(part, Mapping) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if "$ref" in part:
            waiting.append(referred_to(part["$ref"], root))
        for keyword in through:
            waiting += part.get(keyword) or ()


def properties(schema: Schema) -> dict[str, Schema]:
    """The schema of each parameter that a tool's schema names, in order."""
    found: dict[str, Schema] = {}
    for part in parts(schema, schema):
        for name, field in (part.get("properties") or {}).items():
            if found.setdefault(name, field) != field:
                found[name] = {"anyOf": [found[name], field]}
    for name in required(schema):
        found.setdefault(name, True)
    return found


def required(schema: Schema) -> list[str]:
    """The names of the parameters that every call of a tool must have."""
    binding = parts(schema, schema, through=("allOf",))
    return [*dict.fromkeys(name for part in binding for name in required_by(part))]


def required_by(part: Mapping[str, Any]) -> list[str]:
    """The names that one part of a schema requires. Draft 3 has a boolean there, which is none."""
    names = part.get("required")
    return [*names] if isinstance(names, list | tuple) else []


def listed_values(field: Schema, root: Schema) -> list[Any]:
    """The values that a schema lists by `enum` or `const`."""
    values: list[Any] = []
    for part in parts(field, root):
        values += part.get("enum") or ()
        if "const" in part:
            values.append(part["const"])
    return values


def types(field: Schema, root: Schema) -> set[str]:
    """The JSON types that a schema names. It is empty for a schema that names none."""
    found = set(map(type_of, listed_values(field, root)))
    for part in parts(field, root):
        named = part.get("type") or ()
        found.update([named] if isinstance(named, str) else named)
    if "number" in found:
        found.add("integer")
    return found


def type_of(value: object) -> str:
    """JSON Schema's name for the type of a value, or "" if JSON has no such type."""
    return _JSON_TYPES.get(type(value), "")
