"""The tracker's data and rules. It refuses a request as a REST service would."""

import random
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from forkgym.envs.builtin.tool_use.directory import PEOPLE

Record = dict[str, Any]
Status = Literal["open", "in_progress", "in_review", "done"]
Priority = Literal["low", "medium", "high"]
Resolution = Literal["fixed", "duplicate", "wont_fix"]

PAGE = 5
"""The number of issues in one page of a listing."""
WORKFLOW = {
    "open": ["in_progress"],
    "in_progress": ["open", "in_review"],
    "in_review": ["in_progress", "done"],
    "done": ["open"],
}
"""For each status, the statuses that an issue can move to."""
COMPONENTS = ("billing", "search", "login", "export", "upload", "reports")
LABELS = ("bug", "security", "design", "docs", "speed")
FAULTS = (
    "crashes",
    "times out",
    "loses data",
    "shows a blank page",
    "ignores the locale",
    "is slow",
)
PRIORITIES = ("low", "medium", "high")


class ApiError(Exception):
    """A refusal by the service. Its message starts with an HTTP status, such as `404 Not Found`."""


# These classes are arguments of tools. A docstring on one would enter the schema that models read.
class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Filter(_Body):
    status: Status | None = None
    assignee: str | None = Field(None, description="A user id.")
    label: str | None = None
    text: str | None = Field(None, description="Part of the title.")


class Changes(_Body):
    assignee: str | None = Field(None, description="A user id.")
    priority: Priority | None = None
    labels: list[str] | None = Field(None, description="Replaces all labels.")


class NewIssue(Changes):
    title: Annotated[str, Field(min_length=1, max_length=200)]
    priority: Priority


class Service:
    """The users, issues and wiki pages of one tracker, generated from a seed."""

    def __init__(self, seed: str) -> None:
        rng = random.Random(seed)
        ids = (f"u{number}" for number in rng.sample(range(100, 1000), 4))
        self.users = dict(zip(ids, rng.sample(PEOPLE, 4), strict=True))
        titles = rng.sample([f"{c.title()} {fault}" for c in COMPONENTS for fault in FAULTS], 28)
        self.issues: dict[str, Record] = {}
        for number, title in zip(sorted(rng.sample(range(100, 1000), 28)), titles, strict=True):
            status = rng.choice([*WORKFLOW])
            self.issues[f"T-{number}"] = {
                "title": title,
                "status": status,
                "resolution": "fixed" if status == "done" else None,
                "assignee": rng.choice([*self.users]),
                "priority": rng.choice(PRIORITIES),
                "labels": sorted(rng.sample(LABELS, rng.randint(1, 2))),
                "comments": [],
            }
        self.owners = {component: rng.choice([*self.users]) for component in COMPONENTS}
        owners = "\n".join(f"{c}: {self.users[id]}" for c, id in self.owners.items())
        notes = "\n".join(rng.sample(sorted(self.issues), 2))
        pages = {
            "Component owners": owners,
            "Release notes": notes,
            "Onboarding": "Ask anyone.",
        }
        self.pages: dict[str, Record] = {
            f"P-{number}": {"title": title, "body": body, "version": rng.randint(1, 30)}
            for number, (title, body) in zip(
                rng.sample(range(10, 100), 3), pages.items(), strict=True
            )
        }

    def issue(self, key: str) -> Record:
        return _found(self.issues, key, "issue")

    def page(self, id: str) -> Record:
        return _found(self.pages, id, "page")

    def matching(self, filter: Filter) -> list[str]:
        """The keys of the issues that meet every condition that the filter sets."""
        return [
            key
            for key, issue in self.issues.items()
            if filter.status in (None, issue["status"])
            and filter.assignee in (None, issue["assignee"])
            and filter.label in (None, *issue["labels"])
            and (filter.text or "").lower() in issue["title"].lower()
        ]

    def create(self, fields: NewIssue) -> str:
        issue: Record = {
            "status": "open",
            "resolution": None,
            "assignee": None,
            "labels": [],
            "comments": [],
        }
        issue |= self._checked(fields)
        key = f"T-{1000 + len(self.issues)}"
        self.issues[key] = issue
        return key

    def update(self, key: str, fields: Changes) -> None:
        if self.issue(key)["status"] == "done":
            raise ApiError("409 Conflict: a done issue cannot be edited")
        self.issue(key).update(self._checked(fields))

    def transition(self, key: str, to: str, resolution: str | None) -> None:
        issue = self.issue(key)
        if to not in (allowed := WORKFLOW[issue["status"]]):
            raise ApiError(
                f"409 Conflict: from {issue['status']} it can go to {' or '.join(allowed)}"
            )
        if (to == "done") != (resolution is not None):
            raise ApiError("422 Unprocessable: resolution is required for done, and only for done")
        issue.update(status=to, resolution=resolution)

    def rewrite(self, id: str, version: int, body: str) -> None:
        if version != self.page(id)["version"]:
            raise ApiError("409 Conflict: that is not the page's current version")
        self.page(id).update(body=body, version=version + 1)

    def facts(self) -> dict[tuple[str, str], Any]:
        """The fields that are not empty, by record id and field name, for comparing two states."""
        facts = {(key, name): value for key, i in self.issues.items() for name, value in i.items()}
        for id, page in self.pages.items():
            facts[id, "body"] = [line.strip() for line in page["body"].splitlines() if line.strip()]
        kept: dict[tuple[str, str], Any] = {}
        for (id, name), value in facts.items():
            # Being open is left out: it is the default, which a new issue meets with no work.
            is_default = name == "status" and value == "open"
            if value and not is_default:
                kept[id, name] = list(value) if isinstance(value, list) else value
        return kept

    def _checked(self, fields: Changes) -> Record:
        """The fields that were given, once their assignee and labels are known to exist."""
        given = fields.model_dump(exclude_none=True)
        if fields.assignee not in (None, *self.users):
            raise ApiError(f"422 Unprocessable: assignee {fields.assignee!r} is no user id")
        if unknown := set(fields.labels or ()) - set(LABELS):
            raise ApiError(f"422 Unprocessable: no label is called {min(unknown)!r}")
        if "labels" in given:
            given["labels"] = sorted(set(given["labels"]))
        return given


def _found(records: dict[str, Record], id: str, kind: str) -> Record:
    if id not in records:
        raise ApiError(f"404 Not Found: there is no {kind} {id!r}")
    return records[id]
