"""The text view of a page: a line for each block, and a number for each element to act on."""

import json
import re
from dataclasses import dataclass, field

from forkgym.envs.builtin.web.page import Node

BUTTONS = ("submit", "button", "reset", "image")
_BY_TAG = {"button": "button", "summary": "button", "textarea": "textbox", "select": "select"}
_BY_TYPE = {"checkbox": "checkbox", "radio": "radio"} | dict.fromkeys(BUTTONS, "button")
_DECLARED = ("button", "link", "tab", "menuitem", "option", "treeitem", "switch")
_FORMATS = {"date": "YYYY-MM-DD", "time": "HH:MM", "textarea": "textarea"}
_ARIA_STATES = ("selected", "expanded", "checked", "disabled")
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_SIGNS = re.compile(r"\[(\d+)\]")


@dataclass
class View:
    lines: list[str] = field(default_factory=list)
    elements: list[Node] = field(default_factory=list)
    """The element numbered 1 comes first."""


def render(root: Node) -> View:
    writer = _Writer()
    writer.children(root)
    writer.end_line()
    return writer.view


def role(node: Node) -> str:
    """Empty for an element that takes no action."""
    if node.tag == "input":
        return _BY_TYPE.get(node.kind, "textbox")
    if node.tag in _BY_TAG:
        return _BY_TAG[node.tag]
    if "contenteditable" in node.attributes:
        return "textbox"
    if node.attributes.get("role") in _DECLARED:
        return node.attributes["role"]
    if node.tag == "a" and "href" in node.attributes:
        return "link"
    if node.listens:
        return "clickable"
    return "" if node.scrolled is None else "area"


class _Writer:
    def __init__(self) -> None:
        self.view = View()
        self._line: list[str] = []
        self._text = ""

    def children(self, node: Node) -> None:
        for child in node.children:
            if isinstance(child, str):
                self._text += child
            else:
                self._node(child)

    def _node(self, node: Node) -> None:
        if node.is_block:
            self.end_line()
        if node.tag in _HEADINGS:
            self._word("#")
        elif node.tag in ("td", "th") and (self._line or self._text.strip()):
            self._word("|")
        kind = role(node)
        is_whole = bool(kind) and _is_whole(node, kind)
        # A container that only listens for its parts' clicks is shown by those parts.
        if kind and (is_whole or kind != "clickable" or not _only_holds_elements(node)):
            self.view.elements.append(node)
            self._word(f"[{len(self.view.elements)}] {kind}{_described(node, kind, is_whole)}")
        elif seen := node.attributes.get("alt") or node.look:
            self._word(f"({_plain(seen)})")
        if not is_whole:
            self.children(node)
        if node.is_block:
            self.end_line()

    def _word(self, word: str) -> None:
        self._line += filter(None, (_plain(self._text), word))
        self._text = ""

    def end_line(self) -> None:
        self._word("")
        if self._line and self._line != ["#"]:
            self.view.lines.append(" ".join(self._line))
            self._line = []


def _is_whole(node: Node, kind: str) -> bool:
    """Whether one entry can stand for all that is inside it."""
    if kind in ("select", "textbox", "button"):
        return True
    inner = sum(bool(role(each)) for each in node.below())
    if kind == "tab" and inner == 1:  # the link that it consists of
        return True
    blocks = sum(each.is_block and bool(each.text) for each in node.below())
    looks = sum(bool(each.look) for each in node.below())
    return kind != "area" and not inner and blocks <= 1 and looks <= 1


def _only_holds_elements(node: Node) -> bool:
    def has_text(node: Node) -> bool:
        return any(
            child.strip() if isinstance(child, str) else not role(child) and has_text(child)
            for child in node.children
        )

    return any(map(role, node.below())) and not has_text(node)


def _described(node: Node, kind: str, is_whole: bool) -> str:
    given = node.attributes
    is_field = kind in ("textbox", "select", "checkbox", "radio")
    own = given.get("value", "") if node.kind in BUTTONS else "" if is_field else node.text
    names = (given.get("aria-label"), node.label, is_whole and own, given.get("placeholder"))
    name = next(filter(None, (*names, given.get("alt"), given.get("title"))), "")
    looks = (each.look for each in (node, *(node.below() if is_whole else ())))
    look = _FORMATS.get(node.kind or node.tag) or next(filter(None, looks), "")
    words = [word for word in (name and _quoted(name), look and f"({_plain(look)})") if word]
    if kind == "textbox":
        words += [f"value={_quoted(given['value'])}"] if given.get("value") else []
    if kind == "select":
        options = node.options()
        chosen = [each.text for each in options if "selected" in each.attributes]
        is_many = "multiple" in given
        words += [f"value={_quoted(chosen if is_many else ''.join(chosen))}"]
        words += [f"options={_quoted([each.text for each in options])}"]
    words += [state for state in ("checked", "selected", "disabled", "readonly") if state in given]
    words += [state for state in _ARIA_STATES if given.get(f"aria-{state}") == "true"]
    words += [] if node.scrolled is None else [f"scrolled={node.scrolled}%"]
    return "".join(f" {word}" for word in dict.fromkeys(words))


def _quoted(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)


def _plain(text: str) -> str:
    """A page's own text must not read as an element."""
    return _SIGNS.sub(r"(\1)", " ".join(text.split()))
