"""What the web environments share: the actions, and a window onto the page's text view."""

import re
from collections.abc import Awaitable
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from forkgym.core.errors import suggest
from forkgym.core.messages import Message, ToolCall, well_formed
from forkgym.envs.builtin.web.page import Direction, Node, Refused, Tab
from forkgym.envs.builtin.web.view import View, render, role
from forkgym.envs.tool import tool
from forkgym.envs.tool_env import ToolEnv

Element = Annotated[int, Field(description="Its number on the page, as in [3].")]
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_DONE = "Done."


# The base of the web environments. A subclass sets `window`, and in `start` sets `tab` and calls
# `_visit`. The model sees the page once for each reply, in place of the last call's result.
class Browsing(ToolEnv):
    """The numbers in all of a reply's calls are those of the page that the agent last saw."""

    system_prompt = ""
    timeout = None  # the browser has separate deadlines, and missing one is an error
    window: int
    """How many lines of a page are shown at once."""
    tab: Tab | None = None

    async def _visit(self, address: str) -> str:
        """Begin an episode by opening an address in `self.tab`, and return the page's text."""
        await self._tab.open(address)
        self.visited = [self._tab.address]
        self.view, self.top, self.loads_seen = View(), 0, self._tab.loads
        return await self._look()

    async def _acted(self) -> None:
        """A hook that is called after each action on the page. It may end the episode."""

    @property
    def _tab(self) -> Tab:
        assert self.tab is not None
        return self.tab

    async def _look(self) -> str:
        """Read the page again, and return the window of its lines that starts at `self.top`."""
        self.view = render(await self._tab.read())
        self.loads_seen = self._tab.loads
        lines = self.view.lines
        self.top = max(0, min(self.top, len(lines) - self.window))
        shown = lines[self.top : self.top + self.window]
        if len(shown) < len(lines):
            place = f"{self.top + 1} to {self.top + len(shown)} of {len(lines)}"
            shown.append(f"(Lines {place}. Scroll for the others.)")
        return "\n".join(shown) or "(The page is empty.)"

    async def _respond(self, message: Message) -> list[Message]:
        results = await super()._respond(message)
        is_running = self._running().answer is None
        if is_running and any(not result.is_error for result in results):
            last = results[-1]
            page = await self._look()
            content = f"{last.content}\n{page}" if last.is_error else page
            results[-1] = replace(last, content=content)
        return results

    async def _invoke(self, call: ToolCall) -> tuple[str, bool]:
        text, failed = await super()._invoke(call)
        return text.removeprefix(f"{Refused.__name__}: "), failed

    async def _act(self, action: Awaitable[None]) -> str:
        """Run an action of the tab, and keep the window and the history of addresses in step."""
        loads = self._tab.loads
        await action
        if self._tab.loads != loads:
            self.top = 0
        if self._tab.address != self.visited[-1]:
            self.visited.append(self._tab.address)
        await self._acted()
        return _DONE

    def _element(self, number: int, wanted: str = "") -> Node:
        """Find an element by its number in the last view, and check its role against `wanted`."""
        if self._tab.loads != self.loads_seen:
            raise Refused("this call was not run, because an earlier one had loaded another page.")
        if not 1 <= number <= len(self.view.elements):
            raise Refused(f"the page has no element [{number}].")
        node = self.view.elements[number - 1]
        if wanted and role(node) != wanted:
            raise Refused(f"[{number}] is a {role(node)}, not a {wanted}.")
        return node

    @tool
    async def click(self, element: Element) -> str:
        """Click an element."""
        if role(node := self._element(element)) == "select":
            raise Refused(f"[{element}] is a select. Use the tool select.")
        return await self._act(self._tab.click(node))

    @tool(name="type")
    async def type_text(
        self, element: Element, text: Annotated[str, Field(max_length=1000)], enter: bool = False
    ) -> str:
        """Replace the text in a textbox, and press Enter if `enter` is true."""
        node = self._element(element, "textbox")
        if "readonly" in node.attributes:
            raise Refused(f"[{element}] is read-only. Try a click.")
        # Replace control characters, which as keys would move the focus or send the form.
        text = _CONTROLS.sub(" ", well_formed(text))
        return await self._act(self._tab.type(node, text, enter))

    @tool
    async def select(self, element: Element, option: str | list[str]) -> str:
        """Choose an option of a select by its text, or a list of them where it takes several."""
        node = self._element(element, "select")
        wanted = [option] if isinstance(option, str) else option
        if len(wanted) != 1 and "multiple" not in node.attributes:
            raise Refused(f"[{element}] takes one option.")
        texts = [each.text for each in node.options()]
        for text in wanted:
            if text not in texts:
                raise Refused(f"[{element}] has no option {text!r}. {suggest(text, texts)}")
        return await self._act(self._tab.choose(node, [texts.index(text) for text in wanted]))

    @tool
    async def scroll(self, direction: Direction, element: Element | None = None) -> str:
        """Show other lines of a long page, or scroll an element that has a scroll bar."""
        node = None if element is None else self._element(element)
        if node is None:
            lines = self.window if direction in ("up", "down") else len(self.view.lines)
            shift = lines if direction in ("down", "bottom") else -lines
            self.top = max(0, self.top + shift)
        elif node.scrolled is None:
            raise Refused(f"[{element}] has no scroll bar.")
        return await self._act(self._tab.scroll(node, direction))

    @tool
    async def back(self) -> str:
        """Go to the page before this one."""
        if len(self.visited) == 1:
            raise Refused("there is no earlier page.")
        self.visited.pop()
        return await self._act(self._tab.open(self.visited[-1]))

    async def close(self) -> None:  # type: ignore[override]
        await self._leave()

    async def _leave(self) -> None:
        tab, self.tab = self.tab, None
        if tab is not None:
            await tab.close()
