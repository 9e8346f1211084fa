"""Any valid JSON Schema, and any name, can be described and called in every syntax."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkgym import ToolCall
from forkgym.core.syntax.named import SYNTAXES
from forkgym.core.syntax.replies import parse_reply
from tests.support.calls import every_syntax

PYTHON = SYNTAXES["python"]
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
NAMES = ["from", "None", "max-size", "$filter", "a.b", "2fa", "a b", "a/b", "a=b", "a>b", "f(x)",
         'a"b', "a,b", "ids[]", "\u00b5m", " a", "a:b", "_keyword_1"]  # fmt: skip


def tools(schema, name="f"):
    return [{"type": "function", "function": {"name": name, "parameters": schema}}]


def read(syntax, text, offered):
    return parse_reply(text, syntax, offered).tool_calls


@every_syntax
@pytest.mark.parametrize("name", NAMES)
def test_a_tool_and_a_parameter_may_have_any_name(syntax, name):
    offered = tools({"properties": {name: TEXT, "n": WHOLE}, "required": [name]}, name)
    call = ToolCall(name, {name: "7", "n": 7})
    assert syntax.describe(offered)
    assert read(syntax, f"{syntax.write(call)}\n{syntax.write(call)}", offered) == (call, call)


@every_syntax
@given(name=st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=6))
def test_a_parameter_of_any_characters_is_read_back(syntax, name):
    call = ToolCall("f", {name: "7"})
    assert read(syntax, syntax.write(call), tools({"properties": {name: TEXT}})) == (call,)


FIELDS = [
    (True, "any", [1]),
    ({"type": "array", "items": [WHOLE, TEXT]}, "[int, str]", [1, "a"]),
    ({"type": "array", "prefixItems": [WHOLE, True], "items": False}, "[int, any]", [1, 2]),
    ({"type": "array", "items": True}, "list[any]", [1]),
    ({"type": ["array", "null"], "items": TEXT}, "list[str] | None", None),
    ({"type": ["string", "array"]}, "str | list", ["a"]),
    ({"type": ["string", "number"]}, "str | float", "1.10"),
    ({"anyOf": [{"const": "auto"}, WHOLE, False]}, '"auto" | int | never', 7),
    ({"oneOf": [TEXT, {"type": "boolean"}]}, "str | bool", True),
    ({"allOf": [TEXT]}, "str", "7"),
    ({"const": "7"}, '"7"', "7"),
    ({"enum": ["1", 2]}, '"1" | 2', 2),
    ({"$ref": "#/definitions/Zip"}, "Zip", "12345"),
    ({"$ref": "#/properties/a~1b"}, "str", "7"),
    ({"$ref": "#/$defs/Loop"}, "Loop", 7),
    ({"anyOf": [WHOLE, {"$ref": "#/properties/x"}]}, "int | int | any", 7),
    ({"$ref": "other.json#/Zip"}, "any", 7),
]


@every_syntax
@pytest.mark.parametrize(("field", "hint", "value"), FIELDS)
def test_a_parameter_may_have_any_schema(syntax, field, hint, value):
    schema = {
        "properties": {"x": field, "a/b": TEXT, "gone": False},
        "required": ["x"],
        "definitions": {"Zip": TEXT},
        "$defs": {"Loop": {"anyOf": [WHOLE, {"$ref": "#/$defs/Loop"}]}},
    }
    described, call = syntax.describe(tools(schema)), ToolCall("f", {"x": value})
    assert syntax is not PYTHON or f"f(x: {hint}, a/b: str = None)\n" in described
    assert read(syntax, syntax.write(call), tools(schema)) == (call,)


@every_syntax
@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"x": TEXT}}}}, "f(x: str = None)"),
        ({"allOf": [{"properties": {"x": TEXT}}, {"required": ["x"]}]}, "f(x: str)"),
        ({"oneOf": [{"properties": {"x": TEXT}, "required": ["x"]}, True]}, "f(x: str = None)"),
        ({"required": ["y"], "patternProperties": {"x": TEXT}}, "f(y: any)"),
        ({"additionalProperties": TEXT}, '{"additionalProperties": {"type": "string"}}'),
    ],
)
def test_parameters_are_found_wherever_the_schema_keeps_them(syntax, schema, shown):
    described, call = syntax.describe(tools(schema)), ToolCall("f", {"x": "7"})
    assert syntax is not PYTHON or shown in described
    assert read(syntax, syntax.write(call), tools(schema)) == (call,)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('f(from="a, in=b", max-size = -1)', {"from": "a, in=b", "max-size": -1}),
        ('f("a", **{"max-size": 1})', {"from": "a", "max-size": 1}),
        ("f(from={'a': 1, 'b': (2, 3)})", {"from": {"a": 1, "b": [2, 3]}}),
        ('f("a", from="b")', None),
        ("f(from=dict(a=1))", None),
    ],
)
def test_python_reads_keywords_that_python_itself_would_not(text, arguments):
    (call,) = read(PYTHON, text, tools({"properties": {"from": True, "max-size": WHOLE}}))
    assert (None if call.error else call.arguments) == arguments
