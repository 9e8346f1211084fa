"""Python-style calls: `count(item="bolts")`, at the start of a line. Parsed, never evaluated."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.core.messages import ToolCall, ToolSchema, parameters
from forkgym.core.syntax.replies import Found

_NAME = r"(?P<name>[^\W\d][\w.-]*)\("
_FIRST = re.compile(rf"(?:^|(?<=</think>))[ \t]*(?P<list>\[\s*)?`?{_NAME}", re.MULTILINE)
_NEXT = re.compile(rf"[ \t]*(?:[,;]\s*)?{_NAME}")
_KEYWORD = re.compile(r"\s*\w+\s*=(?!=)")
_NOT_SPACE = re.compile(r"\S")
_LIST_END = re.compile(r"\s*\]")
_BACKTICK = re.compile("`")
_PIECE = re.compile(
    r'''"""(?:\\.|[^\\])*?"""|\'\'\'(?:\\.|[^\\])*?\'\'\''''
    r"""|"(?:\\.|[^\\"\n])*"|'(?:\\.|[^\\'\n])*'|[()]|\\["'\\]""",  # an escaped quote opens nothing
    re.DOTALL,
)
_DEEPEST = 200  # Python parses no more parentheses than this
_JSON_WORDS = {"true": True, "false": False, "null": None}
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}


class PythonCalls:
    """The syntax `name(key=value)`, whose arguments are Python or JSON literals."""

    name = "python"

    def find(self, text: str, start: int, tools: Sequence[ToolSchema]) -> Found | None:
        schemas = parameters(tools)
        fences, counted = 0, 0
        for first in _FIRST.finditer(text, start):
            if first["name"] not in schemas:
                fences += text.count("```", counted, first.start())
                counted = first.start()
                in_code_block = fences % 2 == 1
                if in_code_block or not _meant_as_call(text, first):
                    continue
            calls = []
            match: re.Match[str] | None = first
            end = first.end()
            while match:
                end = _call_end(text, match.end())
                calls.append(_read(match["name"], text[match.end() - 1 : end], schemas))
                match = _NEXT.match(text, end)
            closing = _LIST_END if first["list"] else _BACKTICK
            if closer := closing.match(text, end):
                end = closer.end()
            return Found(first.start(), end, calls)
        return None

    def write(self, call: ToolCall) -> str:
        arguments = ", ".join(f"{key}={_show(value)}" for key, value in call.arguments.items())
        return f"{call.name}({arguments})"

    def describe(self, tools: Sequence[ToolSchema]) -> str:
        lines = [_signature(tool.get("function", tool)) for tool in tools]
        # A real tool, because small models copy a made-up one.
        name, schema = next(iter(parameters(tools).items()))
        example = f"{name}({', '.join(f'{key}=...' for key in schema.get('required', ()))})"
        usage = f"Reply with a call, as in {example}, or with your final answer."
        return "\n".join(["Tools:", *lines, usage])


def _meant_as_call(text: str, match: re.Match[str]) -> bool:
    """Whether an unknown name is a mistaken tool, and not an answer like `sqrt(2)` or code."""
    if _KEYWORD.match(text, match.end()):
        return True
    # Without a keyword, it must start with a string or have no arguments, and be the whole reply.
    if not text.startswith(('"', "'", ")"), match.end()):
        return False
    if _NOT_SPACE.search(text, 0, match.start()):
        return False
    return not _NOT_SPACE.search(text, _call_end(text, match.end()))


def _call_end(text: str, start: int) -> int:
    """The position just after a call's closing parenthesis. An unclosed call ends with its line."""
    depth = 1
    for piece in _PIECE.finditer(text, start):
        if piece[0] == "(":
            depth += 1
        elif piece[0] == ")":
            depth -= 1
        if depth == 0:
            return piece.end()
        if depth > _DEEPEST:
            break
    line_end = text.find("\n", start)
    # An unclosed triple-quoted string runs to the end, so that its lines are not taken for calls.
    in_string = any(text.count(quote * 3, start, line_end) % 2 for quote in "\"'")
    return len(text) if line_end < 0 or in_string else line_end


def _read(name: str, source: str, schemas: Mapping[str, dict[str, Any]]) -> ToolCall:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as "\d" in a regular expression
            call = ast.parse("f" + source, mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError("it is not a call")
        names = list(schemas.get(name, {}).get("properties", {}))
        if name in schemas and len(call.args) > len(names):
            raise ValueError(f"{name} takes {len(names)} arguments")
        arguments = {key: _literal(node) for key, node in zip(names, call.args, strict=False)}
        for keyword in call.keywords:
            if keyword.arg is None or keyword.arg in arguments:
                raise ValueError("name each argument once")
            arguments[keyword.arg] = _literal(keyword.value)
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError) as e:
        cause = e.msg if isinstance(e, SyntaxError) else str(e)
        return ToolCall(name, error=f"it could not be read: {cause}", text=name + source)
    return ToolCall.read(name, arguments, text=name + source)


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    try:
        return ast.literal_eval(_JsonWords().visit(node))
    except ValueError:
        raise ValueError("arguments must be plain values, with text in quotes") from None


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _signature(function: Mapping[str, Any]) -> str:
    schema = function.get("parameters") or {}
    arguments, notes = [], []
    for name, field in schema.get("properties", {}).items():
        optional = name not in schema.get("required", ())
        default = f" = {_show(field.get('default'))}" if optional else ""
        arguments.append(f"{name}: {_type_name(field)}{default}")
        if field.get("description"):
            notes.append(f"\n  {name}: {field['description']}")
    notes += [f"\n  {name}: {json.dumps(field)}" for name, field in schema.get("$defs", {}).items()]
    summary = f": {function['description']}" if function.get("description") else ""
    return f"{function['name']}({', '.join(arguments)}){summary}{''.join(notes)}"


def _type_name(field: Mapping[str, Any]) -> str:
    kind = field.get("type")
    if "$ref" in field:
        return str(field["$ref"]).rsplit("/", 1)[-1]
    if "enum" in field or "const" in field:
        return " | ".join(map(_show, field.get("enum") or [field.get("const")]))
    if "anyOf" in field or isinstance(kind, list):
        options = field.get("anyOf") or [{"type": option} for option in field["type"]]
        return " | ".join(map(_type_name, options))
    if kind == "array":
        return f"list[{_type_name(field['items'])}]" if field.get("items") else "list"
    if kind == "object":
        return json.dumps(field["properties"]) if field.get("properties") else "dict"
    return _TYPES.get(str(kind), "any")


PYTHON_CALLS = PythonCalls()
