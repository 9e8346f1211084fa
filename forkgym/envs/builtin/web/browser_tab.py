"""A tab in Chromium, with cookies and storage of its own."""

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncIterator
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from forkgym.core.errors import EnvError
from forkgym.envs import resource_pool
from forkgym.envs.builtin.web.browser import ACTIONS, Browser, first_line
from forkgym.envs.builtin.web.page import Direction, Node, Refused
from forkgym.envs.builtin.web.site import Site

DEADLINE = 60.0
"""The seconds that one action may take. A slower action makes the episode an error."""
_EPOCH = "2017-01-01T12:00:00Z"
_REFUSALS = {
    "gone": "that element is no longer on the page.",
    "disabled": "that element is disabled.",
    "covered": "that element is covered by another.",
}
_SCROLL = """([handle, direction]) => {
  const element = forkgym.find(handle);
  const distance = /up|down/.test(direction) ? element.clientHeight : element.scrollHeight;
  element.scrollTop += /down|bottom/.test(direction) ? distance : -distance;
}"""

_FITS = """(element, text) => {
  const trial = element.cloneNode();
  trial.value = text;
  return trial.value === text;
}"""


class BrowserTab:
    """A `Tab` in the shared Chromium, which shows one site."""

    def __init__(self, program: str, site: Site, *, skipped: str = "", tick: int = 0) -> None:
        """Join the shared browser, and have its server serve the site.

        Args:
            program: The path of Chromium.
            site: The site to show.
            skipped: A CSS selector for the elements that the view leaves out.
            tick: If it is not 0, the page's clock stands still and moves by this many milliseconds
                after each action, so that the page's timers do the same in every replay.
        """
        self.loads = 0
        self._key = (Browser, program)
        self._browser = resource_pool.join(self._key, lambda: Browser(program))
        self._host = self._browser.host(site)
        self._skipped, self._tick = skipped, tick
        self._making: asyncio.Future[Any] | None = None
        self._context: Any = None
        self._page: Any = None
        self._pending: set[Any] = set()
        self._fault = ""

    @property
    def address(self) -> str:
        """The path and the query, encoded again by Python, since Chromium escapes other signs."""
        url = urlsplit(str(self._page.url))
        query = urlencode(parse_qsl(url.query, keep_blank_values=True))
        return f"{url.path}?{query}".removesuffix("?")

    @contextlib.asynccontextmanager
    async def _guarded(self) -> AsyncIterator[None]:
        """Run an action under the deadline, and turn any failure but `Refused` into `EnvError`."""
        await self._browser.wait()
        try:
            async with ACTIONS.place(), asyncio.timeout(DEADLINE):
                yield
        except Refused:
            raise
        except Exception as error:
            slow = f"it took more than {DEADLINE:g} s"
            self._note(slow if isinstance(error, TimeoutError) else first_line(error))
        if fault := self._browser.faults.get(self._host):
            raise EnvError(f"The site failed: {fault}")
        if self._fault:
            await self._browser.examine()
            raise EnvError(f"The browser failed: {self._browser.failure or self._fault}.")

    def _note(self, fault: str) -> None:
        self._fault = self._fault or fault

    async def open(self, address: str) -> None:
        async with self._guarded():
            if self._page is None:
                await self._begin()
            await self._page.goto(f"http://{self._host}{address}")

    async def _begin(self) -> None:
        self._making = asyncio.ensure_future(self._browser.context())
        self._context = await asyncio.shield(self._making)  # if cancelled, `close` must find it
        self._context.set_default_timeout(0)
        # The script goes in before the fake clock, so that it sees the real one.
        await self._context.add_init_script(_script())
        if self._tick:
            await self._context.clock.install(time=0)
            await self._context.clock.pause_at(_EPOCH)
        self._page = await self._context.new_page()
        self._page.on("domcontentloaded", self._loaded)
        self._page.on("request", lambda request: self._pending.add(request))
        self._page.on("requestfinished", lambda request: self._pending.discard(request))
        self._page.on("requestfailed", self._unanswered)

    def _loaded(self, _: object) -> None:
        self.loads += 1

    def _unanswered(self, request: Any) -> None:
        """Note a failed request as a fault, or the episode would go on in Chromium's error page."""
        self._pending.discard(request)
        is_own = urlsplit(request.url).netloc == self._host
        if request.failure != "net::ERR_ABORTED" and (is_own or request.is_navigation_request()):
            self._note(f"a page did not load ({request.failure})")

    async def run(self, script: str, argument: object = None) -> Any:
        """Run the environment's JavaScript in the page. Pass any text to it as `argument`."""
        async with self._guarded():
            return await self._page.evaluate(script, argument)

    async def read(self) -> Node:
        tree = await self.run("skipped => forkgym.read(skipped)", self._skipped)
        return _node(json.loads(tree))

    async def _find(self, node: Node) -> tuple[Any, dict[str, float]]:
        """Return a node's element and where to click it. Raises `Refused` if it takes no input."""
        found = await self._page.evaluate_handle("handle => forkgym.find(handle)", node.handle)
        if isinstance(place := await found.evaluate("element => forkgym.aim(element)"), str):
            raise Refused(_REFUSALS[place])
        return found.as_element(), place

    async def _settle(self) -> None:
        """Wait for the page to load after an action, and move a stopped clock on by one tick."""
        await self._page.wait_for_load_state()
        if self._tick:
            await self._drawn()
            await self._context.clock.run_for(self._tick)
            await self._drawn()

    async def _drawn(self) -> None:
        """Wait until a frame has been drawn and no request is pending.

        Scroll events and hovering wait for a frame, and an icon has no size until it loads.
        """
        while True:
            await self._page.evaluate("forkgym.frame()")
            if not self._pending:
                return

    async def click(self, node: Node) -> None:
        async with self._guarded():
            element, place = await self._find(node)
            if self._tick:  # under the mouse, an icon may give way to one that has yet to load
                await element.hover(position=place, force=True)
                await self._drawn()
                with contextlib.suppress(Refused):
                    element, place = await self._find(node)
            await element.click(position=place, force=True)
            await self._settle()

    async def type(self, node: Node, text: str, enter: bool) -> None:
        async with self._guarded():
            element, _ = await self._find(node)
            await element.focus()
            if node.kind in ("date", "time"):  # filled at once, since the keys depend on the locale
                if not await element.evaluate(_FITS, text):
                    raise Refused(f"that is no {node.kind} in the format that the field shows.")
                await element.fill(text, force=True)
            else:  # key by key, since pages listen for keys
                if await element.evaluate("element => element.value ?? element.innerText"):
                    await self._page.keyboard.press("ControlOrMeta+A")
                    await self._page.keyboard.press("Delete")
                await self._page.keyboard.type(text)
            if enter:
                await element.press("Enter")
            await self._settle()

    async def choose(self, node: Node, options: list[int]) -> None:
        async with self._guarded():
            element, _ = await self._find(node)
            await element.select_option(index=options, force=True)
            await self._settle()

    async def scroll(self, node: Node | None, direction: Direction) -> None:
        async with self._guarded():
            if node is not None:  # for the whole page, `Browsing` moves its window of lines
                await self._page.evaluate(_SCROLL, [node.handle, direction])
            await self._settle()

    async def close(self) -> None:
        try:
            if self._making and not self._browser.failure:
                async with asyncio.timeout(DEADLINE):
                    await (await self._making).close()
        except Exception as error:
            self._browser.fail(first_line(error))
        finally:
            if self._making:
                self._making.cancel()
            self._browser.drop(self._host)
            resource_pool.leave(self._key, self._browser)


@functools.cache
def _script() -> str:
    return resources.files(__package__).joinpath("page.js").read_text("utf-8")


def _node(fields: dict[str, Any]) -> Node:
    children = [each if isinstance(each, str) else _node(each) for each in fields["children"]]
    fields["children"] = children
    return Node(**fields)
