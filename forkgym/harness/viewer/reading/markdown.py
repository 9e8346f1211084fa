"""Markdown, rendered with care for text that only looks like it.

markdown-it finds the structure, and the nodes are then cut from the source itself. So tags,
backslashes, link addresses, list numbers and line breaks all stay as they were written. A heading
keeps its marks too, since `#### 42` is how some tasks want their answer.
"""

import itertools
import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token

from forkgym.harness.viewer.reading.code import code_block
from forkgym.harness.viewer.reading.inline import inline
from forkgym.harness.viewer.reading.nodes import Node, lines_of
from forkgym.harness.viewer.reading.preformatted import (
    COLOUR_CODE,
    is_drawn,
    is_json,
    preformatted,
)

_RULES = ["blockquote", "code", "fence", "heading", "list"]
_WITH_TABLES = MarkdownIt("zero").enable([*_RULES, "table"]).disable("inline")
_WITHOUT_TABLES = MarkdownIt("zero").enable(_RULES).disable("inline")
_MOST_CELLS = 30_000
_MOST_HIGHLIGHTED_BLOCKS = 50
_ITEM_MARK = re.compile(r"\s*(?:[-+*]|\d+[.)])[ \t]+|[ \t]*")
_TABLE_BAR = re.compile(r"((?<!\\)\|)")
_CODE = re.compile(
    r"Traceback \(most recent call last\)|@@ -\d|(def|class) \w+[(:]|import [\w.]+$"
    r"|from [\w.]+ import |#include|#!/|.*[{}]$"
)


def markdown(text: str) -> list[Node]:
    """Render a prompt or a reply. Parts that look like code or a grid are left preformatted."""
    if COLOUR_CODE.search(text) or is_json(text):
        return [preformatted(text)]
    lines = lines_of(text)
    if len(text.strip().split("\n")) == 1:
        # A single line is mostly an action or an answer, in which each mark can cost the reward.
        return [["text", *inline(text, marks="mark")]]
    # The parser pads each row to its header's length, so a short text can make millions of cells.
    possible_cells = len(lines) * max(line.count("|") for line in lines)
    parser = _WITH_TABLES if possible_cells <= _MOST_CELLS else _WITHOUT_TABLES
    # It would count a carriage return as the end of a line.
    tokens = parser.parse(text.replace("\r", " "))
    roles = _roles(tokens)
    nodes: list[Node] = []
    done = 0
    for start, end, block in _fences_and_tables(tokens, lines):
        nodes += _paragraphs(lines, range(done, start), roles)
        nodes += block
        done = end
    return nodes + _paragraphs(lines, range(done, len(lines)), roles)


def _roles(tokens: list[Token]) -> dict[int, str]:
    """For each line's number, the innermost block that it lies in, unless that is a paragraph."""
    names = {
        "list_item_open": "item",
        "blockquote_open": "quote",
        "heading_open": "heading",
        "code_block": "code",
    }
    roles: dict[int, str] = {}
    for token in tokens:
        if token.map and token.type in names:
            roles |= dict.fromkeys(range(*token.map), names[token.type])
    return roles


def _fences_and_tables(
    tokens: list[Token], lines: list[str]
) -> Iterator[tuple[int, int, list[Node]]]:
    """Yield the first line, the line after the last, and the nodes of each such block."""
    blocks = (token for token in tokens if token.type in ("fence", "table_open"))
    for count, token in enumerate(blocks):
        assert token.map
        start, end = token.map
        if token.type == "fence":
            is_highlighted = count < _MOST_HIGHLIGHTED_BLOCKS
            yield start, end, [_fence(lines[start:end], token, is_highlighted)]
        else:
            # Markdown would make a row of each line up to the next blank one.
            rows = [*itertools.takewhile(lambda line: "|" in line, lines[start:end])]
            if len(rows) > 1:
                yield start, start + len(rows), [_table(rows)]


def _fence(lines: list[str], token: Token, is_highlighted: bool) -> Node:
    """Render fenced code. A fence that was never closed stays in sight, as a sign of that."""
    opening, *body = lines
    last = body[-1].strip() if body else ""
    is_closed = last.startswith(token.markup) and not last.strip(token.markup[0])
    closing = body.pop() if is_closed else ""
    before, fence, info = opening.partition(token.markup)
    language = "".join(info.lower().split()[:1]) if is_highlighted else ""
    caption: Node
    if not is_closed or before.strip():
        caption = ["caption", opening]
    elif info.strip():
        caption = ["caption", ["hidden", before + fence], info]
    else:
        caption = ["hidden", opening]
    return ["fence", caption, code_block("".join(body), language), ["hidden", closing]]


def _table(lines: list[str]) -> Node:
    """Render a table. Unlike Markdown, keep the cells of a row that is longer than the header."""
    header, rule, *rows = lines
    body = [_row(row, "cell") for row in rows]
    return ["table", _row(header, "header"), ["hidden", rule], *body]


def _row(line: str, kind: str) -> Node:
    pieces = _TABLE_BAR.split(line)
    cells: list[Node] = []
    for number, piece in enumerate(pieces):
        is_margin = number in (0, len(pieces) - 1) and not piece.strip()
        if piece == "|" or is_margin:
            cells.append(["hidden", piece])
        else:
            cells.append([kind, *inline(piece)])
    return ["row", *cells]


def _paragraphs(lines: list[str], numbers: range, roles: dict[int, str]) -> list[Node]:
    """Render the lines between fences and tables, deciding for each run of non-blank lines."""
    nodes: list[Node] = []
    for is_blank, group in itertools.groupby(numbers, key=lambda number: lines[number].isspace()):
        run = [(lines[number], roles.get(number, "text")) for number in group]
        text = "".join(line for line, _ in run)
        if is_blank:
            nodes.append(["gap", text])
        elif _is_preformatted(run):
            nodes.append(preformatted(text))
        else:
            nodes += [_line(line, role) for line, role in run]
    return nodes


def _is_preformatted(run: list[tuple[str, str]]) -> bool:
    """Whether lines, given with their roles, are code, a stack trace or a grid without a fence."""
    for line, role in run:
        if role == "code" or line.startswith(">>> "):
            return True
        is_latex = "\\" in line
        if role == "text" and not is_latex and _CODE.match(line.rstrip()):
            return True
        if role == "text" and line.startswith(("  ", "\t")):
            return True
    words = [line.strip() for line, _ in run if len(line.split()) == 1]
    if len(words) > 2 and len({*map(len, words)}) == 1:  # rows of letters, as on a game's map
        return True
    # The spaces after a list's mark align nothing.
    texts = [line[_mark_length(line) :] if role == "item" else line for line, role in run]
    return sum(map(is_drawn, texts)) > 1


def _mark_length(line: str) -> int:
    """The length of the indent and the bullet or number with which a line of a list begins."""
    mark = _ITEM_MARK.match(line)
    return mark.end() if mark else 0


def _line(line: str, role: str) -> Node:
    """Render one line of prose."""
    if role == "item" and (length := _mark_length(line)):
        return ["item", ["bullet", line[:length]], ["text", *inline(line[length:])]]
    if role in ("heading", "quote"):
        words = line.lstrip("#> ")
        return [role, ["mark", line[: len(line) - len(words)]], *inline(words)]
    return ["text", *inline(line)]
