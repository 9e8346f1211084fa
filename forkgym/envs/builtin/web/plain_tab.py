"""A tab with no browser, for pages of plain links and forms. Its state is data, so it copies."""

from typing import Any
from urllib.parse import parse_qsl, urlencode, urljoin, urlsplit

from forkgym.core.errors import EnvError
from forkgym.core.loading import located
from forkgym.envs.builtin.web.page import Direction, Node
from forkgym.envs.builtin.web.site import Request, Site
from forkgym.envs.builtin.web.view import BUTTONS

_BLOCKS = frozenset(
    """article aside br div dl dd dt fieldset footer form h1 h2 h3 h4 h5 h6 header hr legend li
    main nav ol p section table tbody thead tr ul""".split()
)
_UNSEEN = ("script", "style", "template", "-comment")
_FIELDS = ("input", "select")


class PlainTab:
    """A `Tab` that calls the site directly, parses its HTML and sends its forms."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.address = "/"
        self.loads = 0
        self._root = Node("body")

    async def open(self, address: str) -> None:
        url = urlsplit(address)
        fields = dict(parse_qsl(url.query, keep_blank_values=True))
        self._load(Request("GET", url.path, fields), address)

    def _load(self, request: Request, address: str) -> None:
        from selectolax.lexbor import LexborHTMLParser

        try:
            response = self.site(request)
        except Exception as error:
            raise EnvError(f"The site failed: {located(error)}") from error
        if response.location:
            url = urlsplit(response.location)
            fields = dict(parse_qsl(url.query, keep_blank_values=True))
            return self._load(Request("GET", url.path, fields), response.location)
        self._root = _node(LexborHTMLParser(response.body.decode()).body)
        self.address, self.loads = address, self.loads + 1
        return None

    async def read(self) -> Node:
        return self._root

    async def click(self, node: Node) -> None:
        if node.tag == "a":
            await self.open(urljoin(self.address, node.attributes["href"]))
        elif node.kind == "checkbox":
            _mark(node, "checked", "checked" not in node.attributes)
        elif node.kind == "radio":
            for other in self._form(node).below():
                if other.kind == "radio" and other.attributes["name"] == node.attributes["name"]:
                    _mark(other, "checked", other is node)
        elif node.tag == "button":
            await self._submit(self._form(node), node)

    async def type(self, node: Node, text: str, enter: bool) -> None:
        node.attributes["value"] = text
        if enter:  # Enter presses the form's first button
            form = self._form(node)
            await self._submit(form, next(each for each in form.below() if each.tag == "button"))

    async def choose(self, node: Node, options: list[int]) -> None:
        for index, option in enumerate(node.options()):
            _mark(option, "selected", index in options)

    async def scroll(self, node: Node | None, direction: Direction) -> None:
        """Do nothing: without a layout, no element has a scroll bar."""

    async def close(self) -> None:
        """Do nothing, since this tab holds no resources."""

    def _form(self, node: Node) -> Node:
        forms = (each for each in self._root.below() if each.tag == "form")
        return next(form for form in forms if node in form.below())

    async def _submit(self, form: Node, button: Node) -> None:
        fields = {
            node.attributes["name"]: value
            for node in form.below()
            if "name" in node.attributes and (value := _sent(node, button)) is not None
        }
        path = form.attributes["action"]
        if form.attributes.get("method", "get") == "post":
            self._load(Request("POST", path, fields), path)
        else:
            await self.open(f"{path}?{urlencode(fields)}")


def _sent(node: Node, button: Node) -> str | None:
    """The value that a form sends for a field when `button` is pressed, or None to send none."""
    given = node.attributes
    if node.tag == "select":
        option = next(each for each in node.options() if "selected" in each.attributes)
        return option.attributes.get("value", option.text)
    if node.kind in ("checkbox", "radio"):
        return given.get("value", "on") if "checked" in given else None
    is_button = node.tag == "button" or node.kind in BUTTONS
    if is_button and node is not button:
        return None
    return given.get("value", "")


def _mark(node: Node, name: str, is_on: bool) -> None:
    """Set or clear a boolean attribute, such as `checked`."""
    node.attributes.pop(name, None)
    if is_on:
        node.attributes[name] = ""


def _node(element: Any) -> Node:
    """Convert a parsed HTML element, and all that is visible inside it, to a `Node`."""
    tag = element.tag
    node = Node(tag, {name: value or "" for name, value in element.attributes.items()})
    node.is_block = tag in _BLOCKS
    for child in element.iter(include_text=True):
        if (name := child.tag) == "-text":
            node.children.append(child.text_content)
        elif name not in _UNSEEN:
            node.children.append(_node(child))
    if tag == "select" and not any("selected" in each.attributes for each in node.options()):
        _mark(node.options()[0], "selected", True)
    if tag == "label":  # its text becomes the name of the field inside it
        texts = [child for child in node.children if isinstance(child, str)]
        field = next(child for child in node.below() if child.tag in _FIELDS)
        field.label, node.children = " ".join("".join(texts).split()), [field]
    return node
