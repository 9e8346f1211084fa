"""Rendered text, as a tree of nodes from which the page builds its elements.

A node is a text, or a list of a kind and its children, as in `["strong", "yes"]`. The page knows a
fixed list of kinds (assets/reading/rendered.js), and a node has no attributes. So no text can make
the page run or load anything.

Rendering only ever wraps text: the texts in the nodes, read in order, are exactly the source. Marks
that the page does not show, such as the stars around bold text, are kept in nodes of the kind
`hidden`. Whitespace that rendering adds is in nodes of the kind `added`. From the same nodes the
page can therefore show the raw text, and find whatever a search has matched.
"""

import re
from typing import Any

Node = str | list[Any]


def source_of(nodes: list[Node]) -> str:
    """The text that some nodes were rendered from."""
    pieces = []
    for node in nodes:
        if isinstance(node, str):
            pieces.append(node)
        elif node[0] != "added":
            pieces.append(source_of(node[1:]))
    return "".join(pieces)


def lines_of(text: str) -> list[str]:
    """A text's lines with their newlines. Unlike `str.splitlines`, only a newline ends a line."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def append(nodes: list[Node], kind: str, text: str) -> None:
    """Add a text of some kind, or of none, and join it to the last node if that is alike."""
    if not text:
        return
    last = nodes[-1] if nodes else None
    if not kind and isinstance(last, str):
        nodes[-1] = last + text
    elif isinstance(last, list) and last[0] == kind:
        last[-1] += text
    else:
        nodes.append([kind, text] if kind else text)
