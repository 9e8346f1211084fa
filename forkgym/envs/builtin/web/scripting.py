"""Scripted agents that see only the text view. A script is a generator of calls."""

import functools
import json
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from forkgym.core.messages import Message, ToolCall

T = TypeVar("T")
Steps = Generator[ToolCall, None, T]
Script = Steps[None]

_STRING = r'"(?:[^"\\]|\\.)*"'
_LIST = rf"\[(?:{_STRING}(?:, )?)*\]"
_ELEMENT = re.compile(
    rf"\[(?P<number>\d+)\] (?P<role>\w+)(?: (?P<name>{_STRING}))?(?: \((?P<look>[^)]*)\))?"
    rf"(?: value=(?P<value>{_STRING}|{_LIST}))?(?: options=(?P<options>{_LIST}))?"
    r"(?P<states>(?: (?:checked|disabled|readonly|selected|expanded|scrolled=\d+%))*)"
)
_WINDOW = re.compile(r"\(Lines (?P<first>\d+) to (?P<last>\d+) of (?P<total>\d+)\..*\)$")


class Lost(Exception):
    """Raised to give up when the page lacks what a script looks for."""


@dataclass
class Element:
    """A numbered element, as it is read back from the text view."""

    number: int
    role: str
    name: str = ""
    look: str = ""
    value: Any = ""
    options: list[str] = field(default_factory=list)
    states: str = ""


@dataclass
class Screen:
    """What a script sees: the task's request, and the page, which is updated after each call."""

    request: str
    text: str
    """The lines that were last shown."""

    def all(self, role: str = "", name: str | None = None) -> list[Element]:
        """The elements on show that have this role and this name, where either is given."""
        return [e for e in _elements(self.text) if role in ("", e.role) and name in (None, e.name)]

    def seek(self, role: str, name: str | None) -> Steps[bool]:
        """Scroll until an element with this role and name shows, and return whether one does."""
        if not self.all(role, name):
            window = _WINDOW.search(self.text)
            if window and window["first"] != "1":
                yield ToolCall("scroll", {"direction": "top"})
        while not self.all(role, name):
            window = _WINDOW.search(self.text)
            if not window or window["last"] == window["total"]:
                return False
            yield ToolCall("scroll", {"direction": "down"})
        return True

    def element(self, role: str, name: str | None = None) -> Steps[Element]:
        """Scroll to the first element with this role and name. Raises `Lost` if there is none."""
        if not (yield from self.seek(role, name)):
            raise Lost
        return self.all(role, name)[0]

    def click(self, role: str, name: str | None = None) -> Script:
        element = yield from self.element(role, name)
        yield click(element)

    def type(self, name: str | None, text: str, enter: bool = False) -> Script:
        textbox = yield from self.element("textbox", name)
        yield typed(textbox, text, enter)

    def select(self, name: str | None, option: str | list[str]) -> Script:
        element = yield from self.element("select", name)
        yield ToolCall("select", {"element": element.number, "option": option})


@functools.lru_cache(1024)
def _elements(text: str) -> list[Element]:
    found = []
    for match in _ELEMENT.finditer(text):
        given = {key: json.loads(match[key]) for key in ("name", "value", "options") if match[key]}
        given |= {"look": match["look"] or "", "states": match["states"]}
        found.append(Element(int(match["number"]), match["role"], **given))
    return found


def click(element: Element) -> ToolCall:
    return ToolCall("click", {"element": element.number})


def typed(element: Element, text: str, enter: bool = False) -> ToolCall:
    pressed = {"enter": True} if enter else {}
    return ToolCall("type", {"element": element.number, "text": text, **pressed})


def next_reply(script: Callable[[Screen], Script], messages: Sequence[Message]) -> Message:
    """Return a script's next call as a reply, or a reply that gives up if the script has none.

    A policy keeps no state, so the script is run again through the pages that it has seen.
    """
    start = max(index for index, message in enumerate(messages) if message.role == "user")
    request, _, page = messages[start].content.partition("\n\n")
    screen = Screen(request, page)
    calls = script(screen)
    try:
        call = next(calls)
        for message in messages[start:]:
            if message.role == "tool":
                if not message.is_error:
                    screen.text = message.content
                call = next(calls)
    except (StopIteration, Lost):
        return Message("assistant", "I give up.")
    return Message("assistant", tool_calls=(call,))
