"""What people ask of the tracker, each with the calls that do it.

A request names things as people do, so their ids have to be looked up first.
"""

import random
from collections.abc import Callable
from typing import Any

from forkgym.envs.builtin.tool_use.tracker import service
from forkgym.envs.builtin.tool_use.tracker.service import Filter, Service

Call = tuple[str, dict[str, Any]]
Request = tuple[str, list[Call]]
"""The text of a request, and the calls that carry it out."""

_ORDER = list(service.WORKFLOW)


def _listing(world: Service, **filter: str) -> list[Call]:
    """The `list_issues` calls that page through all the issues that match a filter."""
    count = len(world.matching(Filter.model_validate(filter)))
    cursors = [{"cursor": str(start)} if start else {} for start in range(0, count, service.PAGE)]
    return [("list_issues", {"filter": filter} | cursor) for cursor in cursors]


def _unfinished(world: Service, rng: random.Random) -> tuple[str, str, list[Call]]:
    """Draw an issue that is not done, and return its key, its title and the calls that find it."""
    key = rng.choice([key for key, issue in world.issues.items() if issue["status"] != "done"])
    title = world.issues[key]["title"]
    return key, title, _listing(world, text=title)


def _reading(world: Service, title: str) -> tuple[str, list[Call]]:
    """Return the id of the wiki page with this title, and the calls that find and read it."""
    (id,) = (id for id, page in world.pages.items() if page["title"] == title)
    return id, [("list_pages", {}), ("get_page", {"id": id})]


def assign(world: Service, rng: random.Random) -> Request:
    key, title, reads = _unfinished(world, rng)
    user = rng.choice([id for id in world.users if id != world.issues[key]["assignee"]])
    calls = [
        *reads,
        ("list_users", {}),
        ("update_issue", {"key": key, "fields": {"assignee": user}}),
    ]
    return f'Assign "{title}" to {world.users[user]}.', calls


def comment(world: Service, rng: random.Random) -> Request:
    key, title, reads = _unfinished(world, rng)
    text = f"Seen again in build {rng.randint(100, 999)}"
    return f'Comment "{text}" on "{title}".', [*reads, ("add_comment", {"key": key, "text": text})]


def label(world: Service, rng: random.Random) -> Request:
    key, title, reads = _unfinished(world, rng)
    had = world.issues[key]["labels"]
    new = rng.choice([each for each in service.LABELS if each not in had])
    write = ("update_issue", {"key": key, "fields": {"labels": [*had, new]}})
    return f'Add the label {new} to "{title}".', [*reads, ("get_issue", {"key": key}), write]


def close(world: Service, rng: random.Random) -> Request:
    key, title, calls = _unfinished(world, rng)
    resolution = rng.choice(["fixed", "duplicate", "wont_fix"])
    current = _ORDER.index(world.issues[key]["status"])
    for status in _ORDER[current + 1 :]:
        last = {"resolution": resolution} if status == "done" else {}
        calls.append(("transition_issue", {"key": key, "to": status} | last))
    return f'Close "{title}" as {resolution}.', calls


def report(world: Service, rng: random.Random) -> Request:
    component, priority = rng.choice(service.COMPONENTS), rng.choice(service.PRIORITIES)
    title = f"{component.title()} fails for account {rng.randint(1000, 9999)}"
    fields = {"title": title, "priority": priority, "assignee": world.owners[component]}
    _, reads = _reading(world, "Component owners")
    calls = [*reads, ("list_users", {})]
    text = f'File "{title}" with {priority} priority, for whoever the wiki says owns {component}.'
    return text, [*calls, ("create_issue", {"fields": fields})]


def hand_over(world: Service, rng: random.Random) -> Request:
    old = max(world.users, key=lambda id: len(world.matching(Filter(assignee=id))))
    new = rng.choice([id for id in world.users if id != old])
    keys = [k for k in world.matching(Filter(assignee=old)) if world.issues[k]["status"] != "done"]
    calls = [("list_users", {}), *_listing(world, assignee=old)]
    calls += [("update_issue", {"key": key, "fields": {"assignee": new}}) for key in keys]
    names = world.users[old], world.users[new]
    return "{} is leaving. Give all their issues that are not done to {}.".format(*names), calls


def release(world: Service, rng: random.Random) -> Request:
    id, calls = _reading(world, "Release notes")
    page = world.pages[id]
    keys = [key for key in world.matching(Filter(status="done")) if key not in page["body"]]
    body = "\n".join([page["body"], *keys])
    calls += _listing(world, status="done")
    calls.append(("update_page", {"id": id, "version": page["version"], "body": body}))
    text = "Append to the release notes the key of each done issue that they lack"
    return f"{text}: one a line, in ascending order.", calls


LEVELS: dict[int, tuple[Callable[[Service, random.Random], Request], ...]] = {
    1: (assign, comment),
    2: (label, close, report),
    3: (hand_over, release),
}
"""The functions that generate requests, by level of difficulty."""
