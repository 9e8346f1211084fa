"""Describe a tool as a Python signature, such as `count(item: str)`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from forkgym.core.syntax import schemas
from forkgym.core.syntax.schemas import Schema

BARE_KEYWORD = r"[\w$@./-]+"
"""The parameter names that a call writes without quotes. Python itself allows fewer."""
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_DEFINITIONS = ("$defs", "definitions")
_FURTHER_RULES = (
    "anyOf",
    "oneOf",
    "additionalProperties",
    "patternProperties",
    "if",
    "then",
    "else",
)


def signature(function: Mapping[str, Any]) -> str:
    """A tool's signature and description, followed by a line for each note on its parameters."""
    schema = function.get("parameters")
    schema = schema if isinstance(schema, Mapping) else {}
    required = schemas.required(schema)
    arguments, notes = [], []
    for name, field in schemas.properties(schema).items():
        if field is False:  # no value is allowed
            continue
        about = field if isinstance(field, Mapping) else {}
        default = "" if name in required else f" = {literal(about.get('default'))}"
        arguments.append(f"{keyword(name)}: {_type_name(field, schema)}{default}")
        if about.get("description"):
            notes.append(f"{keyword(name)}: {about['description']}")
    for section in _DEFINITIONS:
        notes += [f"{name}: {json.dumps(field)}" for name, field in schema.get(section, {}).items()]
    if rules := {key: schema[key] for key in _FURTHER_RULES if schema.get(key)}:
        notes.append(f"Its arguments follow: {json.dumps(rules)}")
    summary = f": {function['description']}" if function.get("description") else ""
    return "\n  ".join([f"{function['name']}({', '.join(arguments)}){summary}", *notes])


def keyword(name: str) -> str:
    """A parameter's name as a call writes it: in quotes if it holds a space or the like."""
    return name if re.fullmatch(BARE_KEYWORD, name) else literal(name)


def literal(value: Any) -> str:
    """A JSON value as a Python literal, with a string in double quotes."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _type_name(field: Schema, root: Schema, followed: tuple[str, ...] = ()) -> str:
    """A schema as a type hint. `followed` holds the references that led to it, to stop a cycle."""

    def name(inner: Schema) -> str:
        return _type_name(inner, root, followed)

    if not isinstance(field, Mapping):
        return "any" if field else "never"
    kind = field.get("type")
    if reference := field.get("$ref"):
        section, _, last = reference.removeprefix("#/").rpartition("/")
        if section in _DEFINITIONS:  # the notes spell it out under this name
            return str(last)
        if reference in followed:
            return "any"
        return _type_name(schemas.referred_to(reference, root), root, (*followed, reference))
    if "enum" in field or "const" in field:
        return " | ".join(map(literal, field.get("enum") or [field.get("const")]))
    options = [*map(name, field.get("anyOf") or field.get("oneOf") or ())]
    if any(option != "any" for option in options):
        return " | ".join(options)
    if isinstance(kind, list):
        return " | ".join(name({**field, "type": option}) for option in kind)
    if kind is None and field.get("allOf"):
        return " & ".join(map(name, field["allOf"]))
    if kind == "array":
        items = field.get("prefixItems") or field.get("items")  # draft 7 lists a tuple's in `items`
        if isinstance(items, list):
            return f"[{', '.join(map(name, items))}]"
        return f"list[{name(items)}]" if items else "list"
    if field.get("properties"):
        return json.dumps(field["properties"])
    return "dict" if kind == "object" else _TYPES.get(str(kind), "any")
