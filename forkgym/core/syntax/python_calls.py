"""Python-style calls: `count(item="bolts")`, at the start of a line. Parsed, never evaluated."""

import ast
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.core.messages import ToolCall, ToolSchema, parameters
from forkgym.core.syntax.python_signatures import BARE_KEYWORD, keyword, literal, signature
from forkgym.core.syntax.replies import Found, name_pattern
from forkgym.core.syntax.schemas import properties, required

_USUAL_NAME = r"[^\W\d][\w.-]*"
_KEYWORD = re.compile(r"\s*\w+\s*=(?!=)")
_NOT_SPACE = re.compile(r"\S")
_LIST_END = re.compile(r"\s*\]")
_BACKTICK = re.compile("`")
_ONE_LINE_STRING = r"""(?:"(?:\\.|[^\\"\n])*"|'(?:\\.|[^\\'\n])*')"""
_STRING = (
    r'''"""(?:\\.|[^\\])*?"""|\'\'\'(?:\\.|[^\\])*?\'\'\''''
    rf"""|{_ONE_LINE_STRING}|\\["'\\]"""  # an escaped quote opens nothing
)
_STRING_OR_PARENTHESIS = re.compile(_STRING + "|[()]", re.DOTALL)
_STRING_OR_PUNCTUATION = re.compile(_STRING + "|[][(){},]", re.DOTALL)
_ANY_KEYWORD = re.compile(rf"\s*(?P<key>{_ONE_LINE_STRING}|{BARE_KEYWORD})\s*=(?!=)")
_DEEPEST = 200  # Python parses no more parentheses than this
_JSON_WORDS = {"true": True, "false": False, "null": None}


class PythonCalls:
    """The syntax `name(key=value)`, whose arguments are Python or JSON literals."""

    name = "python"

    def find(self, text: str, start: int, tools: Sequence[ToolSchema]) -> Found | None:
        schemas = parameters(tools)
        opening = rf"(?P<name>{name_pattern(_USUAL_NAME, schemas)})\("
        first_call = re.compile(rf"(?m)(?:^|(?<=</think>))[ \t]*?(?P<list>\[\s*)?`?{opening}")
        next_call = re.compile(rf"[ \t]*?(?:[,;]\s*)?{opening}")
        fences, counted = 0, 0
        for first in first_call.finditer(text, start):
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
                match = next_call.match(text, end)
            closing = _LIST_END if first["list"] else _BACKTICK
            if closer := closing.match(text, end):
                end = closer.end()
            return Found(first.start(), end, calls)
        return None

    def write(self, call: ToolCall) -> str:
        arguments = (f"{keyword(key)}={literal(value)}" for key, value in call.arguments.items())
        return f"{call.name}({', '.join(arguments)})"

    def describe(self, tools: Sequence[ToolSchema]) -> str:
        lines = [signature(tool.get("function", tool)) for tool in tools]
        # A real tool, because small models copy a made-up one.
        name, schema = next(iter(parameters(tools).items()))
        example = f"{name}({', '.join(f'{keyword(key)}=...' for key in required(schema))})"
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
    for piece in _STRING_OR_PARENTHESIS.finditer(text, start):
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
            python, keywords = _with_plain_keywords(source)
            call = ast.parse("f" + python, mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError("it is not a call")
        names = list(properties(schemas.get(name, {})))
        if name in schemas and len(call.args) > len(names):
            raise ValueError(f"{name} takes {len(names)} arguments")
        arguments = {key: _literal(node) for key, node in zip(names, call.args, strict=False)}
        for node in call.keywords:
            given = _literal(node.value)
            if node.arg is not None:  # else it is written as **{"from": 1}
                given = {keywords.get(node.arg, node.arg): given}
            if not isinstance(given, dict) or given.keys() & arguments.keys():
                raise ValueError("name each argument once")
            arguments |= given
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError) as e:
        cause = e.msg if isinstance(e, SyntaxError) else str(e)
        return ToolCall(name, error=f"it could not be read: {cause}", text=name + source)
    return ToolCall.read(name, arguments, text=name + source)


def _with_plain_keywords(source: str) -> tuple[str, dict[str, str]]:
    """Replace a call's keywords by placeholders, since Python cannot parse `from=` or `max-size=`.

    Returns the new source, and the parameter's name for each placeholder.
    """
    keywords: dict[str, str] = {}
    rewritten, copied_to, depth = [], 0, 0
    for piece in _STRING_OR_PUNCTUATION.finditer(source):
        if piece[0] in ("(", "[", "{"):
            depth += 1
        elif piece[0] in (")", "]", "}"):
            depth -= 1
        starts_argument = depth == 1 and piece[0] in ("(", ",")
        if starts_argument and (found := _ANY_KEYWORD.match(source, piece.end())):
            key, placeholder = found["key"], f"_keyword_{len(keywords)}"
            keywords[placeholder] = ast.literal_eval(key) if key[0] in "\"'" else key
            rewritten += [source[copied_to : found.start("key")], placeholder]
            copied_to = found.end("key")
    return "".join([*rewritten, source[copied_to:]]), keywords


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


PYTHON_CALLS = PythonCalls()
