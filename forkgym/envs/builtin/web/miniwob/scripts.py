"""Scripted solutions, by the task's kind. They read the request and the text view, and no more."""

import datetime
import re
from collections.abc import Callable

from forkgym.core.messages import ToolCall
from forkgym.envs.builtin.web.scripting import Lost, Screen, Script, click, typed

Solution = Callable[[Screen], Script]
SCRIPTS: dict[str, Solution] = {}


def _solves(*kinds: str) -> Callable[[Solution], Solution]:
    """Register the decorated script in `SCRIPTS` as the solution to these kinds of task."""

    def add(solution: Solution) -> Solution:
        SCRIPTS.update(dict.fromkeys(kinds, solution))
        return solution

    return add


def _parts(pattern: str, text: str) -> tuple[str, ...]:
    """The groups of the pattern's first match. Raises `Lost` if there is no match."""
    if not (match := re.search(pattern, text)):
        raise Lost
    return match.groups()


def _quotes(screen: Screen) -> list[str]:
    return re.findall(r'"(.*?)"', screen.request)


def _submit(screen: Screen) -> Script:
    """Click the last button on show."""
    yield click(screen.all("button")[-1])


def _fill(screen: Screen, *texts: str) -> Script:
    """Type the texts into the last textboxes on show, and then click the last button."""
    for field, text in zip(screen.all("textbox")[-len(texts) :], texts, strict=True):
        yield typed(field, text)
    yield from _submit(screen)


@_solves("click-button", "unicode-test")
def _button(screen: Screen) -> Script:
    yield from screen.click("button", _quotes(screen)[0])


@_solves("click-dialog-2")
def _dialog(screen: Screen) -> Script:
    yield from screen.click("button", _quotes(screen)[0].replace("x", "Close"))


@_solves("click-link", "click-tab-2", "click-collapsible-2")
def _link(screen: Screen) -> Script:
    (word,) = _quotes(screen)
    for tab in screen.all("tab"):
        if not screen.all("clickable", word):
            yield from screen.click("tab", tab.name)
    yield from screen.click("clickable", word)


@_solves("click-checkboxes", "click-checkboxes-large", "click-option")
def _boxes(screen: Screen) -> Script:
    names = _parts("Select (.*) and click", screen.request)[0].split(", ")
    for box in screen.all("checkbox") + screen.all("radio"):
        if box.name in names:
            yield click(box)
    yield from _submit(screen)


@_solves("choose-list", "click-scroll-list")
def _list(screen: Screen) -> Script:
    (listed,) = _parts("Select (.*) from the", screen.request)
    yield from screen.select(None, listed.split(", "))
    yield from _submit(screen)


@_solves("form-sequence-3")
def _dropdown(screen: Screen) -> Script:
    yield click(screen.all("clickable")[0])
    (choice,) = _parts("Choose (.*) from", screen.request)
    yield click(screen.all("clickable", choice)[-1])
    yield from _button(screen)


@_solves("enter-text", "enter-text-dynamic", "login-user")
def _text(screen: Screen) -> Script:
    yield from _fill(screen, *_quotes(screen))


@_solves("copy-paste")
def _copy(screen: Screen) -> Script:
    empty, full = sorted(screen.all("textbox"), key=lambda box: len(box.value))
    yield typed(empty, full.value)
    yield from _submit(screen)


@_solves("read-table")
def _table(screen: Screen) -> Script:
    (key,) = _parts("value of (.*) into", screen.request)
    yield from _fill(screen, *_parts(rf"(?m)^{re.escape(key)} \| (.*)", screen.text))


@_solves("enter-date")
def _date(screen: Screen) -> Script:
    month, day, year = _parts(r"(\d+)/(\d+)/(\d+)", screen.request)
    yield from _fill(screen, f"{year}-{month}-{day}")


@_solves("choose-date")
def _calendar(screen: Screen) -> Script:
    month, day, year = map(int, _parts(r"(\d+)/(\d+)/(\d+)", screen.request))
    yield from screen.click("textbox")
    while f"{datetime.date(year, month, day):%B %Y}" not in screen.text:
        yield from screen.click("clickable", "Prev")
    yield from screen.click("link", str(day))
    yield from _submit(screen)


@_solves("use-spinner")
def _spinner(screen: Screen) -> Script:
    number = int(_parts(r"(-?\d+)", screen.request)[0])
    arrow = 0 if number > 0 else 1  # the first button counts up, and the second down
    for _ in range(abs(number)):
        yield click(screen.all("button")[arrow])
    yield from _submit(screen)


@_solves("use-autocomplete")
def _autocomplete(screen: Screen) -> Script:
    start, end, *_ = *_quotes(screen), ""  # `end` is empty if the request quotes only a start
    yield from screen.type(None, start)
    yield click(next(item for item in screen.all("clickable") if item.name.endswith(end)))
    yield from _submit(screen)


@_solves("scroll-text-2")
def _scroll(screen: Screen) -> Script:
    (end,) = _parts("(top|bottom)", screen.request)
    yield ToolCall("scroll", {"direction": end, "element": screen.all("textbox")[0].number})
    yield from _submit(screen)


@_solves("button-delay")
def _delay(screen: Screen) -> Script:
    yield from screen.click("button", "ONE")
    seconds = int(_parts(r"(\d+)", screen.request)[0])
    for _ in range(seconds - 1):  # every action moves the page's clock by a second
        yield ToolCall("scroll", {"direction": "top"})
    yield from screen.click("button", "TWO")


@_solves("find-greatest")
def _cards(screen: Screen) -> Script:
    values = []
    for place in range(len(screen.all("clickable"))):
        yield click(screen.all("clickable")[place])
        values.append(int(screen.all("clickable")[place].name))
    if (best := values.index(max(values))) != len(values) - 1:
        yield click(screen.all("clickable")[best])
    yield from _submit(screen)


@_solves("email-inbox-forward")
def _forward(screen: Screen) -> Script:
    sender, receiver = _parts(r"by (\w+) and forward that email to (\w+)", screen.request)
    (number,) = _parts(rf"\[(\d+)\] clickable\n{sender}\n", screen.text)
    yield ToolCall("click", {"element": int(number)})
    yield from screen.click("clickable", "Forward")
    yield from screen.type(None, receiver)
    yield click(next(each for each in screen.all("clickable") if each.look == "icon send"))


@_solves("terminal")
def _terminal(screen: Screen) -> Script:
    yield from screen.type(None, "ls", enter=True)
    files = _parts(r"ls\n(.*)", screen.text)[0].split()
    wanted = "".join(re.findall(r"extension \.(\S+)", screen.request))
    name = next(file for file in files if file.partition(".")[2] == wanted)
    yield from screen.type(None, f"rm {name}", enter=True)


@_solves("click-menu-2")
def _menu(screen: Screen) -> Script:
    _, label, *_ = *_quotes(screen), ""  # `label` is empty if the request shows an icon instead
    yield from screen.click("button", "Menu")
    yield from screen.click("menuitem", "Playback")
    items = screen.all("menuitem")
    yield click(next(i for i in items if i.name == label or f"({i.look})" in screen.request))


@_solves("use-colorwheel-2")
def _colour(screen: Screen) -> Script:
    yield from _fill(screen, *_parts(r"#(\w{6})", screen.request))


@_solves("social-media")
def _post(screen: Screen) -> Script:
    (user,) = _parts(r"(@\w+)", screen.request)
    (action,) = _quotes(screen)
    icon = action.lower() if action in ("Reply", "Retweet", "Like") else "more"
    (number,) = _parts(rf"(?s){user}\b.*?\[(\d+)\] clickable \(icon {icon}", screen.text)
    yield ToolCall("click", {"element": int(number)})
    yield click(next(each for each in screen.all("clickable") if each.name.startswith(action)))
