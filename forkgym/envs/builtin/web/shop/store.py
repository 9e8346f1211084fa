"""The shop's server: one customer's cart and order, behind pages of plain links and forms."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

from forkgym.envs.builtin.web.shop import catalogue
from forkgym.envs.builtin.web.shop.catalogue import Product
from forkgym.envs.builtin.web.site import Request, Response

PAGE = 10
MAX_QUANTITY = 9
ADDRESS = {"name": "Full name", "street": "Street", "postcode": "Postcode"}
SHIPPING = ("Standard", "Express")
_ORDERS: dict[str, Callable[[Product], float]] = {
    "Best match": lambda product: 0,
    "Lowest price": lambda product: product.cents,
    "Best rating": lambda product: -product.rating,
}


@dataclass(frozen=True, order=True)
class Line:
    """A line of the cart: a product's id and its chosen options. Equal lines share a quantity."""

    product: int
    options: tuple[tuple[str, str], ...]


@dataclass
class Store:
    """The shop's `Site` for one customer: it answers requests, and holds the cart and the order."""

    size: int
    """The number of products in the catalogue."""
    delivery: dict[str, str]
    """What the checkout form holds: the saved address, or what was last sent."""
    cart: dict[Line, int] = field(default_factory=dict)
    is_ordered: bool = False

    def __call__(self, request: Request) -> Response:
        fields = request.fields
        match request.method, request.path.split("/")[1:]:
            case "GET", [""]:
                return self._page("home")
            case "GET", ["search"]:
                return self._search(fields)
            case "GET", ["product", id] if product := self._product(id):
                return self._page("product", product=product, chosen={})
            case "POST", ["product", id] if product := self._product(id):
                return self._add(product, fields)
            case "GET", ["cart"]:
                return self._page("cart")
            case "POST", ["cart"]:
                lines = enumerate(self.cart.items())
                self.cart = dict(line for n, line in lines if str(n) != fields.get("remove"))
                return _to("/cart")
            case "GET", ["checkout"]:
                return self._page("checkout") if self.cart else _to("/cart")
            case "POST", ["checkout"]:
                return self._order(fields)
            case "GET", ["thanks"] if self.is_ordered:
                return self._page("thanks")
        return Response(b"<h1>Not found</h1>", 404)

    def _product(self, id: str) -> Product | None:
        is_known = re.fullmatch("[0-9]{1,9}", id) and int(id) < self.size
        return catalogue.products(self.size)[int(id)] if is_known else None

    def _search(self, fields: Mapping[str, str]) -> Response:
        limit = fields.get("max_price", "").strip().removeprefix("$")
        is_price = re.fullmatch(r"[0-9]{1,7}(\.[0-9]{1,2})?", limit)
        found = _matches(
            self.size,
            catalogue.words(fields.get("q", "")),
            fields.get("department", ""),
            round(float(limit) * 100) if is_price else math.inf,
            "in_stock" in fields,
            fields.get("sort", ""),
        )
        pages = max(1, math.ceil(len(found) / PAGE))
        asked_page = _number(fields.get("page", ""), least=1, most=10**6) or 1
        page = min(pages, asked_page)
        return self._page(
            "results",
            fields=fields,
            found=found[(page - 1) * PAGE : page * PAGE],
            count=len(found),
            page=page,
            pages=pages,
            link=lambda page: f"/search?{urlencode({**fields, 'page': page})}",
            error="The highest price must be a number." if limit and not is_price else "",
        )

    def _add(self, product: Product, fields: Mapping[str, str]) -> Response:
        line = Line(product.id, tuple((name, fields.get(name, "")) for name in product.options))
        room = MAX_QUANTITY - self.cart.get(line, 0)
        quantity = _number(fields.get("quantity", ""), 1, room)
        missing = [name for name, value in line.options if value not in product.options[name]]
        if not product.in_stock:
            error = "This product is sold out."
        elif missing:
            error = f"Choose: {', '.join(missing)}."
        elif quantity is None:
            error = f"The quantity must be a whole number. The cart holds up to {MAX_QUANTITY}."
        else:
            self.cart[line] = self.cart.get(line, 0) + quantity
            return _to("/cart")
        return self._page("product", product=product, chosen=fields, error=error)

    def _order(self, fields: Mapping[str, str]) -> Response:
        if not self.cart:
            return _to("/cart")
        self.delivery = {name: fields.get(name, "").strip() for name in (*ADDRESS, "shipping")}
        if missing := [label for name, label in ADDRESS.items() if not self.delivery[name]]:
            return self._page("checkout", error=f"Fill in: {', '.join(missing)}.")
        if not re.fullmatch("[0-9]{5}", self.delivery["postcode"]):
            return self._page("checkout", error="A postcode has five digits.")
        self.is_ordered = True
        return _to("/thanks")

    def bought(self) -> list[tuple[Product, dict[str, str], int]]:
        """The cart's lines: the product, its options and its quantity."""
        products = catalogue.products(self.size)
        return [(products[line.product], dict(line.options), n) for line, n in self.cart.items()]

    def _page(self, name: str, **values: Any) -> Response:
        values = {"fields": {}, "error": "", "lines": self.bought()} | values
        total = catalogue.dollars(sum(product.cents * n for product, _, n in values["lines"]))
        template = _templates().get_template(f"{name}.html")
        return Response(template.render(values, total=total, delivery=self.delivery).encode())


@functools.lru_cache(1024)
def _matches(
    size: int, words: frozenset[str], department: str, cents: float, in_stock: bool, order: str
) -> list[Product]:
    """Find the products that pass the filters and have any of the words, if words are given.

    They are sorted by `order`, and then by how many of the words they have.
    """
    found = [
        product
        for product in catalogue.products(size)
        if (not words or not words.isdisjoint(product.words))
        and department in ("", product.department)
        and product.cents <= cents
        and (product.in_stock or not in_stock)
    ]
    first = _ORDERS.get(order, _ORDERS["Best match"])
    return sorted(found, key=lambda product: (first(product), -len(words & product.words)))


def _number(text: str, least: int, most: int) -> int | None:
    """Parse a whole number, or return None if the text is not one from `least` to `most`."""
    is_whole = re.fullmatch("[0-9]{1,9}", text.strip())
    return int(text) if is_whole and least <= int(text) <= most else None


def _to(location: str) -> Response:
    """A redirect to `location`."""
    return Response(status=303, location=location)


@functools.cache
def _templates() -> Any:
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.globals.update(
        departments=[*catalogue.DEPARTMENTS], orders=[*_ORDERS], address=ADDRESS, shipping=SHIPPING
    )
    return templates
