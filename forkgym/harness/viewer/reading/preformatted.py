"""Text whose layout matters, such as a tool's output: JSON, diffs, colour codes and grids."""

import json
import re

from rich.ansi import AnsiDecoder
from rich.color import Color, ColorSystem
from rich.style import Style

from forkgym.harness.viewer.reading.code import diff_block, has_diff
from forkgym.harness.viewer.reading.nodes import Node, append

COLOUR_CODE = re.compile(r"(\x1b\[[0-9;]{0,64}m)")
# Black and white would vanish in one theme or the other.
_COLOURS = ("grey", "red", "green", "yellow", "blue", "magenta", "cyan", "grey")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|\s+|[{\[]\s*[}\]]|[{}\[\],:]|[^\s{}\[\],:]+')
_LONGEST_INLINE_JSON = 60
_DEEPEST_INDENT = 20
_WIDEST_GRID = 200
_MOST_COLOUR_CODES = 20_000
_ALIGNED = re.compile(r"\S(?: {3,}|\t)\S|\S  \S+  \S|[\u2500-\u259f]")


def preformatted(text: str) -> Node:
    """Render a text in a font of fixed width, with its lines and spaces as they are."""
    if COLOUR_CODE.search(text):
        return [_kind_of_block(COLOUR_CODE.sub("", text)), *_coloured(text)]
    if is_json(text):
        return json_block(text)
    if has_diff(text):
        return diff_block(text)
    return [_kind_of_block(text), text]


def plain(text: str) -> Node:
    """Render a text that is too long for more. Its colours show, unless there are too many."""
    return ["pre", *_coloured(text)] if text.count("\x1b") <= _MOST_COLOUR_CODES else ["pre", text]


def is_drawn(line: str) -> bool:
    """Whether a line looks like a row of a grid, or of columns that are aligned by spaces."""
    words = line.split()
    if not words:
        return False
    if _ALIGNED.search(line):
        return True
    characters = "".join(words)
    if 2 * sum(map(str.isalnum, characters)) <= len(characters):
        return True
    return len(words) > 2 and all(len(word) <= 2 for word in words)


def _kind_of_block(text: str) -> str:
    """A grid scrolls sideways, since wrapping would break it. Other text wraps."""
    lines = text.split("\n")
    if max(map(len, lines)) > _WIDEST_GRID:
        return "pre"
    drawn = sum(map(is_drawn, lines))
    return "grid" if drawn > 1 and 2 * drawn >= len(lines) else "pre"


def _coloured(text: str) -> list[Node]:
    """Turn a terminal's colour codes into nodes. Its other codes stay in the text."""
    decoder = AnsiDecoder()
    nodes: list[Node] = []
    for piece in filter(None, COLOUR_CODE.split(text)):
        if COLOUR_CODE.fullmatch(piece):
            decoder.decode_line(piece)
            nodes.append(["hidden", piece])
        else:
            nodes.append(_styled(piece, decoder.style))
    return nodes


def _styled(text: str, style: Style) -> Node:
    kinds = {
        "strong": style.bold,
        "em": style.italic,
        "underlined": style.underline,
        "struck": style.strike,
        "on-grey": style.reverse,
    }
    if colour := _colour_name(style.color):
        kinds[colour] = True
    if background := _colour_name(style.bgcolor):
        kinds[f"on-{background}"] = True
    node: Node = text
    for kind, applies in kinds.items():
        if applies:
            node = [kind, node]
    return node


def _colour_name(colour: Color | None) -> str | None:
    """The nearest of the few colours that the page can show legibly in both of its themes."""
    number = colour.downgrade(ColorSystem.STANDARD).number if colour else None
    return None if number is None else _COLOURS[number % len(_COLOURS)]


def is_json(text: str) -> bool:
    """Whether a text is a JSON object or array."""
    if not text.lstrip().startswith(("{", "[")):
        return False
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def json_block(text: str) -> Node:
    """Colour valid JSON, and indent it if it is one long line.

    Only whitespace is added. Parsing it and writing it again would change numbers such as `1.10`,
    and drop a key that stands twice.
    """
    indents = len(text) > _LONGEST_INLINE_JSON and "\n" not in text.strip()
    tokens = _JSON_TOKEN.findall(text)
    nodes: list[Node] = []
    depth = 0

    def new_line() -> None:
        if indents:
            append(nodes, "added", "\n" + "  " * min(depth, _DEEPEST_INDENT))

    for token, following in zip(tokens, [*tokens[1:], ""], strict=True):
        if token.isspace():
            append(nodes, "hidden" if indents else "", token)
        elif token.startswith('"'):
            _append_string(nodes, token, "name" if following == ":" else "string")
        elif token in ("{", "["):
            depth += 1
            append(nodes, "", token)
            new_line()
        elif token in ("}", "]"):
            depth -= 1
            new_line()
            append(nodes, "", token)
        elif token == ",":
            append(nodes, "", token)
            new_line()
        elif token == ":":
            append(nodes, "", token)
            append(nodes, "added", " " if indents else "")
        else:
            append(nodes, "number", token)
    return ["pre", *nodes]


def _append_string(nodes: list[Node], literal: str, kind: str) -> None:
    """Add a JSON string with a line break after each escaped newline, so that output reads well."""
    start = 0
    for escape in re.finditer(r"\\.", literal):
        if escape[0] == r"\n" and escape.end() < len(literal) - 1:
            append(nodes, kind, literal[start : escape.end()])
            append(nodes, "added", "\n")
            start = escape.end()
    append(nodes, kind, literal[start:])
