"""A page as the drivers report it, and what they can do to one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

Direction = Literal["up", "down", "top", "bottom"]


class Refused(Exception):
    """The page does not allow an action. That is the model's doing, and it is told why."""


@dataclass(eq=False)
class Node:
    """A visible element. `value`, `checked` and `selected` hold their present state."""

    tag: str
    attributes: dict[str, str] = field(default_factory=dict)
    children: list["Node | str"] = field(default_factory=list)
    is_block: bool = False
    label: str = ""
    """The text of the labels that name this field."""
    look: str = ""
    """What shows where there is no text: an icon's name, or a colour."""
    listens: bool = False
    """A script reacts when it is clicked."""
    scrolled: int | None = None
    """How far, in percent, if it has a scroll bar."""
    handle: int = -1
    """How its driver finds it again."""

    @property
    def kind(self) -> str:
        """An input's type."""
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
        for child in self.children:
            if isinstance(child, Node):
                yield child
                yield from child.below()

    def options(self) -> list["Node"]:
        return [node for node in self.below() if node.tag == "option"]


class Tab(Protocol):
    """An action takes a node of the last `read`, and returns once the page has settled.

    It raises `Refused` for what the model got wrong, and `EnvError` for any other failure.
    """

    @property
    def address(self) -> str:
        """The path and the query."""

    @property
    def loads(self) -> int:
        """How many pages it has loaded, so that a change of page can be told."""

    async def open(self, address: str) -> None: ...
    async def read(self) -> Node: ...
    async def click(self, node: Node) -> None: ...
    async def type(self, node: Node, text: str, enter: bool) -> None: ...
    async def choose(self, node: Node, options: list[int]) -> None: ...
    async def scroll(self, node: Node | None, direction: Direction) -> None: ...
    async def close(self) -> None: ...
