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
    """A page as lines of text, with the elements that the lines give numbers to."""

    lines: list[str] = field(default_factory=list)
    elements: list[Node] = field(default_factory=list)
    """The elements that take actions. The one shown as `[1]` is at index 0."""


def render(root: Node) -> View:
    """Build the text view of the page under `root`."""
    writer = _Writer()
    writer.children(root)
    writer.end_line()
    return writer.view


def role(node: Node) -> str:
    """The word that the view shows for an element's kind, or "" if the element takes no action."""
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
    """Builds a `View` while it walks through a page's nodes."""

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
        is_container = kind == "clickable" and not is_whole and _only_holds_elements(node)
        if kind and not is_container:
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
    """Whether one numbered entry can stand for an element and all that is inside it."""
    if kind in ("select", "textbox", "button"):
        return True
    inner = sum(bool(role(each)) for each in node.below())
    if kind == "tab" and inner == 1:  # the one inner element is the tab's link
        return True
    blocks = sum(each.is_block and bool(each.text) for each in node.below())
    looks = sum(bool(each.look) for each in node.below())
    return kind != "area" and not inner and blocks <= 1 and looks <= 1


def _only_holds_elements(node: Node) -> bool:
    """Whether a node holds elements that take actions, and no text outside them."""
    return any(map(role, node.below())) and not _has_loose_text(node)


def _has_loose_text(node: Node) -> bool:
    """Whether a node has text that is not inside an element that takes actions."""
    for child in node.children:
        if isinstance(child, str):
            if child.strip():
                return True
        elif not role(child) and _has_loose_text(child):
            return True
    return False


def _name(node: Node, kind: str, is_whole: bool) -> str:
    """An element's name: the first that it has of a label, its text and some attributes."""
    given = node.attributes
    if not is_whole:
        text = ""
    elif node.kind in BUTTONS:
        text = given.get("value", "")
    elif kind in ("textbox", "select", "checkbox", "radio"):
        text = ""
    else:
        text = node.text
    fallbacks = (given.get("placeholder"), given.get("alt"), given.get("title"))
    for name in (given.get("aria-label"), node.label, text, *fallbacks):
        if name:
            return name
    return ""


def _look(node: Node, is_whole: bool) -> str:
    """The note in parentheses after an element's name: a field's format, an icon or a colour."""
    if field_format := _FORMATS.get(node.kind or node.tag):
        return field_format
    if node.look or not is_whole:
        return node.look
    return next((each.look for each in node.below() if each.look), "")


def _described(node: Node, kind: str, is_whole: bool) -> str:
    """The text after an element's number and role: its name, look, value, options and states."""
    given = node.attributes
    words = []
    if name := _name(node, kind, is_whole):
        words.append(_quoted(name))
    if look := _look(node, is_whole):
        words.append(f"({_plain(look)})")
    if kind == "textbox" and given.get("value"):
        words.append(f"value={_quoted(given['value'])}")
    if kind == "select":
        options = node.options()
        chosen = [each.text for each in options if "selected" in each.attributes]
        value: str | list[str] = chosen if "multiple" in given else "".join(chosen)
        words.append(f"value={_quoted(value)}")
        words.append(f"options={_quoted([each.text for each in options])}")
    words += [state for state in ("checked", "selected", "disabled", "readonly") if state in given]
    words += [state for state in _ARIA_STATES if given.get(f"aria-{state}") == "true"]
    if node.scrolled is not None:
        words.append(f"scrolled={node.scrolled}%")
    return "".join(f" {word}" for word in dict.fromkeys(words))


def _quoted(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)


def _plain(text: str) -> str:
    """Collapse spaces and turn `[3]` into `(3)`, so that page text cannot pass as an element."""
    return _SIGNS.sub(r"(\1)", " ".join(text.split()))
