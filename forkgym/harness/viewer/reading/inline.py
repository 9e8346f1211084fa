"""Code, bold and italics within one line of Markdown."""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token

from forkgym.harness.viewer.reading.nodes import Node, source_of

# Without the rules for escapes, entities, tags, links and images, all of those stay text.
_INLINE = MarkdownIt("zero").enable(["backticks", "emphasis"])
_LONGEST_LINE = 5000
_MOST_MARKS = 200
_BEFORE_EMPHASIS = re.compile(r"[\s*(\"'“>:：，。]?")  # noqa: RUF001
_AFTER_EMPHASIS = re.compile(r"[\s*)\"'”<.,:;!?：，。—-]?")  # noqa: RUF001


def inline(line: str, marks: str = "hidden") -> list[Node]:
    """Render a line. Stars that may be products, globs or pointers stay, as do all underscores.

    Args:
        line: The line, which may end in its newline.
        marks: The kind of node for the stars and backticks: `hidden`, or `mark` to show them.
    """
    count = line.count("*") + line.count("`")
    if not 2 <= count <= _MOST_MARKS or len(line) > _LONGEST_LINE:
        return [line]
    (parsed,) = _INLINE.parseInline(line.replace("\r", " ").replace("\n", " "))
    # Each emphasis that is still open: where it starts in the line, and its nodes so far.
    stack: list[tuple[int, list[Node]]] = [(0, [])]
    position = 0
    for token in parsed.children or []:
        start = position
        position += _length(token, line, start)
        written = line[start:position]
        if token.nesting == 1:
            stack.append((start, []))
        elif token.nesting == -1:
            opened, children = stack.pop()
            if _is_emphasis(line, opened, position, token.markup):
                stack[-1][1].append([token.tag, [marks, written], *children, [marks, written]])
            else:
                stack[-1][1].extend([written, *children, written])
        elif token.type == "code_inline":
            ticks = token.markup
            code = written[len(ticks) : -len(ticks)]
            stack[-1][1].append(["code", [marks, ticks], code, [marks, ticks]])
        elif written:
            stack[-1][1].append(written)
    nodes = stack[0][1]
    return nodes if source_of(nodes) == line else [line]


def _length(token: Token, line: str, start: int) -> int:
    """How many characters of the line a token stands for."""
    if token.nesting:
        return len(token.markup)
    if token.type != "code_inline":
        return len(token.content)
    length = len(token.content) + 2 * len(token.markup)
    is_exact = line.startswith(token.markup + token.content + token.markup, start)
    return length if is_exact else length + 2  # the parser drops a space at each end


def _is_emphasis(line: str, start: int, end: int, mark: str) -> bool:
    """Whether what Markdown takes for emphasis, between two places in a line, was meant as such."""
    if "_" in mark:
        return False
    before, after = line[max(start - 1, 0) : start], line[end : end + 1]
    if not (_BEFORE_EMPHASIS.fullmatch(before) and _AFTER_EMPHASIS.fullmatch(after)):
        return False
    words = line[start:end].strip("*")
    if not words or words[0] in "/.,)" or words[-1] in "/\\(":
        return False
    return mark == "**" or (words[0].isalpha() and (words[-1].isalnum() or words[-1] in ".!?:"))
