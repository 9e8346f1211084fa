"""`Node`, an element of a page, and `Tab`, the interface of the drivers that act on a page."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

Direction = Literal["up", "down", "top", "bottom"]


class Refused(Exception):
    """An action that the page does not allow. It is the model's doing, so the model is told why."""


@dataclass(eq=False)
class Node:
    """A visible element of a page.

    The attributes `value`, `checked` and `selected` hold the element's present state.
    """

    tag: str
    attributes: dict[str, str] = field(default_factory=dict)
    children: list["Node | str"] = field(default_factory=list)
    is_block: bool = False
    label: str = ""
    """The text of the labels that name this field."""
    look: str = ""
    """The look of an element that has no text: an icon's name, or a colour."""
    listens: bool = False
    """Whether a script reacts when the element is clicked."""
    scrolled: int | None = None
    """How far the element is scrolled, in percent, or None if it has no scroll bar."""
    handle: int = -1
    """The number by which the driver finds the element again."""

    @property
    def kind(self) -> str:
        """The `type` of an `<input>`, or "" for any other element."""
        return self.attributes.get("type", "text").lower() if self.tag == "input" else ""

    @property
    def text(self) -> str:
        return " ".join("".join(self._pieces()).split())

    def _pieces(self) -> Iterator[str]:
        for child in self.children:
            if isinstance(child, str):
                yield child
            elif child.is_block or child.tag in ("td", "th"):
                yield from (" ", *child._pieces(), " ")
            else:
                yield from child._pieces()

    def below(self) -> Iterator["Node"]:
        """Yield all the elements inside this one, in document order."""
        for child in self.children:
            if isinstance(child, Node):
                yield child
                yield from child.below()

    def options(self) -> list["Node"]:
        return [node for node in self.below() if node.tag == "option"]


class Tab(Protocol):
    """A driver that loads pages and acts on them: a `PlainTab` or a `BrowserTab`.

    An action takes a node of the last `read`, and returns once the page has settled. It raises
    `Refused` for what the model got wrong, and `EnvError` for any other failure.
    """

    @property
    def address(self) -> str:
        """The path and the query of the current page."""

    @property
    def loads(self) -> int:
        """How many pages the tab has loaded, so that a caller can notice a change of page."""

    async def open(self, address: str) -> None: ...
    async def read(self) -> Node: ...
    async def click(self, node: Node) -> None: ...
    async def type(self, node: Node, text: str, enter: bool) -> None: ...
    async def choose(self, node: Node, options: list[int]) -> None: ...
    async def scroll(self, node: Node | None, direction: Direction) -> None: ...
    async def close(self) -> None: ...
