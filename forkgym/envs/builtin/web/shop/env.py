"""`forkgym/Shop-v0`: buy what a customer asks for in a generated online shop."""

import itertools
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from forkgym.core.errors import UsageError, require
from forkgym.core.messages import Message
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import Task, digest
from forkgym.envs.builtin.web import scripting
from forkgym.envs.builtin.web.browser import find_chromium
from forkgym.envs.builtin.web.browser_tab import BrowserTab
from forkgym.envs.builtin.web.browsing import Browsing
from forkgym.envs.builtin.web.plain_tab import PlainTab
from forkgym.envs.builtin.web.scripting import Screen, Script
from forkgym.envs.builtin.web.shop import catalogue, orders
from forkgym.envs.builtin.web.shop.store import ADDRESS, SHIPPING, Store
from forkgym.envs.registry import register

_TEST_EVERY = 5
"""Every fifth product is kept for the test split's requests."""


@register("forkgym/Shop-v0")
class Shop(Browsing):
    """You are using an online shop. Act on its numbered elements, and place one order that meets
    the request. A reply without a call gives up."""

    max_turns = 40

    @checked_options
    def __init__(
        self,
        *,
        levels: Annotated[Sequence[Literal[1, 2, 3]], Field(min_length=1)] = (1, 2, 3),
        driver: Literal["plain", "chromium"] = "plain",
        chromium: str | os.PathLike[str] | None = None,
        products: Annotated[int, Field(ge=100, le=100_000)] = 600,
        window: PositiveInt = 40,
        train_tasks: PositiveInt = 1024,
        test_tasks: PositiveInt = 256,
    ) -> None:
        """Choose the kinds of request, the size of the shop, and how its pages are loaded.

        Args:
            levels: The levels of request. Level 1 is one product, sent to the saved address.
                Level 2 adds requirements and an address to fill in. Level 3 is two such products.
            driver: `"plain"` parses the HTML with no browser, and forks by copy. `"chromium"`
                uses a browser, and forks by replay.
            chromium: The browser's program, for the driver `"chromium"`. The default is
                `$FORKGYM_CHROMIUM`, or one on `PATH`.
            products: The number of products in the catalogue.
            window: How many lines of a page are shown at once.
            train_tasks: The number of training tasks.
            test_tasks: The number of test tasks.

        Raises:
            UsageError: If a needed extra or Chromium is missing, or an option is not valid.

        Example:
            env = Shop(levels=[1], products=200)
        """
        require("shop", "Shop", "jinja2", "selectolax")
        if chromium and driver != "chromium":
            raise UsageError("env_args.chromium is used only with env_args.driver = 'chromium'.")
        self.program: str | Literal[False] = False
        """The path of Chromium, or False with the plain driver."""
        if driver == "chromium":
            self.program = find_chromium(chromium, "That driver", "browser")
        self.fork_mode = "replay" if self.program else "copy"
        self.levels, self.products, self.window = levels, products, window
        self.sizes = {"train": train_tasks, "test": test_tasks}

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        for split, size in self.sizes.items():
            pool = [
                product
                for product in catalogue.products(self.products)
                if product.in_stock and (product.id % _TEST_EVERY == 0) == (split == "test")
            ]
            for index, level in zip(range(size), itertools.cycle(self.levels)):
                id = f"{split}-{index}"
                task = {"id": id, "split": split, "level": level, "products": self.products}
                yield task | orders.request(level, pool, random.Random(id))

    def prepare_tasks(self, rows: Sequence[Task]) -> Sequence[Task]:
        needed = {"level", "products", "request", "wishes", "delivery"}
        if not all(row.keys() >= needed for row in rows):
            raise UsageError("Shop generates its own tasks, and cannot play this data.")
        return rows

    async def start(self, task: Task) -> str:
        await self._leave()
        saved = task["delivery"] if task["level"] == 1 else dict.fromkeys(ADDRESS, "")
        self.store = Store(task["products"], saved | {"shipping": SHIPPING[0]})
        self.seen: set[str] = set()
        """A hash of each window of a page that the agent has seen, for the state key."""
        self.top_seen = -1
        self.tab = BrowserTab(self.program, self.store) if self.program else PlainTab(self.store)
        return f"{task['request']}\n\n{await self._visit('/')}"

    async def _look(self) -> str:
        before = (self.loads_seen, self.top_seen)
        page = await super()._look()
        # Only a new page or a scroll counts as seen: what the agent types tells it nothing new,
        # and nor does an option that it chooses.
        if before != (self.loads_seen, self.top):
            self.seen.add(digest(page))
        self.top_seen = self.top
        return page

    async def _acted(self) -> None:
        if self.store.is_ordered:
            self.finish()

    def score(self, answer: str) -> Score:
        self.add_details(ordered=self.store.is_ordered)
        return orders.grade(self.task, self.store)

    def state_key(self) -> str:
        server = (repr(self.store.cart), self.store.delivery, self.store.is_ordered)
        tab = (self.visited, self.view.lines, self.top)
        return digest(self.task.fingerprint, server, tab, sorted(self.seen))

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Buy the products that the request was drawn from, finding them in the text view."""
        return scripting.next_reply(lambda screen: _shopper(task, screen), messages)


def _shopper(task: Mapping[str, Any], screen: Screen) -> Script:
    for wish in task["wishes"]:
        query = " ".join((wish["kind"], *wish["features"]))
        yield from screen.type("Search", query, enter=True)
        yield from screen.type("Highest price", str(wish["max_price"]), enter=True)
        while not (yield from screen.seek("link", wish["product"])):
            yield from screen.click("link", "Next")
        yield from screen.click("link", wish["product"])
        _, _, (other_option, _) = catalogue.DEPARTMENTS[wish["department"]]
        for name in ("Colour", other_option):
            field = yield from screen.element("select", name)
            yield from screen.select(name, wish["options"].get(name, field.options[1]))
        if wish["quantity"] > 1:
            yield from screen.type("Quantity", str(wish["quantity"]))
        yield from screen.click("button", "Add to cart")
    yield from screen.click("link", "Checkout")
    if task["level"] > 1:
        for name, label in ADDRESS.items():
            yield from screen.type(label, task["delivery"][name])
        yield from screen.click("radio", task["delivery"]["shipping"])
    yield from screen.click("button", "Place order")
