"""A policy that acts at random on what a page's text view offers."""

import random

from forkgym.envs.builtin.web.scripting import Screen
from tests.support import kit

TEXTS = (
    "",
    "2",
    "12345",
    "tent",
    "red kettle",
    "a&b=c+%41 <b>\"é😀'",
    "x\ny\0\ud800",
    " 30 ",
    "a*~b",
    "é" * 1000,
)


def random_call(page, rng, texts=TEXTS):
    elements = Screen("", page).all()
    if not elements or rng.random() < 0.1:
        direction = rng.choice(["up", "down", "top", "bottom"])
        return kit.call(*rng.choice([("back", {}), ("scroll", {"direction": direction})]))
    element = rng.choice(elements)
    given = {"element": element.number}
    if element.role == "textbox":
        return kit.call("type", given | {"text": rng.choice(texts), "enter": rng.random() < 0.5})
    if element.role == "select":
        return kit.call("select", given | {"option": rng.choice(element.options)})
    return kit.call("click", given)


def random_policy(task, messages):
    page = next(m.content for m in reversed(messages) if m.role != "assistant" and not m.is_error)
    return random_call(page, random.Random(f"{task.id} {len(messages)}"))
