"""`forkgym/Tracker-v0`: carry out a request in an issue tracker and its wiki."""

import copy
import itertools
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from forkgym.core.errors import UsageError
from forkgym.core.messages import Message, ToolCall
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import Task, digest
from forkgym.envs.builtin.tool_use.tracker import service
from forkgym.envs.builtin.tool_use.tracker.requests import LEVELS
from forkgym.envs.builtin.tool_use.tracker.service import (
    ApiError,
    Changes,
    Filter,
    NewIssue,
    Record,
    Service,
)
from forkgym.envs.registry import register
from forkgym.envs.tool import tool
from forkgym.envs.tool_env import ToolEnv

Text = Annotated[str, Field(min_length=1, max_length=5000)]
_ID = re.compile(r"\b(?:T-|P-|u)\d+\b")
_WRITES = ("create_issue", "update_issue", "transition_issue", "add_comment", "update_page")
_READ_SHARE = 0.25
"""The share of the reward that is paid only if the agent read before it wrote."""


@register("forkgym/Tracker-v0")
class Tracker(ToolEnv):
    """Carry out the request in the issue tracker, and change nothing else. Then reply "Done"."""

    max_turns = 30

    @checked_options
    def __init__(
        self,
        *,
        levels: Annotated[Sequence[Literal[1, 2, 3]], Field(min_length=1)] = (1, 2, 3),
        collateral_cost: NonNegativeFloat = 0.25,
        train_tasks: PositiveInt = 1024,
        test_tasks: PositiveInt = 256,
    ) -> None:
        """Choose the kinds of request, and the cost of unwanted changes.

        Args:
            levels: The levels of difficulty to draw requests from. See `requests.LEVELS`.
            collateral_cost: The penalty for each issue or page with a change that was not asked
                for. The penalties take away no more than the episode earned.
            train_tasks: The number of training tasks.
            test_tasks: The number of test tasks.

        Raises:
            UsageError: If an option is not valid.

        Example:
            env = Tracker(levels=[1, 2])
        """
        self.levels = levels
        self.collateral_cost = collateral_cost
        self.sizes = {"train": train_tasks, "test": test_tasks}

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        kinds = [(level, kind) for level in self.levels for kind in LEVELS[level]]
        for split, size in self.sizes.items():
            for index, (level, kind) in zip(range(size), itertools.cycle(kinds)):
                for attempt in itertools.count():
                    seed = f"{split}-{index}-{attempt}"
                    world = Service(seed)
                    request, calls = kind(world, random.Random(seed))
                    writes = [arguments for name, arguments in calls if name in _WRITES]
                    bodies = [page["body"] for page in world.pages.values()]
                    # Draw again if the request has no write, or would leave a page as it is.
                    if writes and writes[0].get("body") not in bodies:
                        break
                task = {"id": f"{split}-{index}", "split": split, "level": level, "seed": seed}
                yield task | {
                    "kind": kind.__name__,
                    "request": request,
                    "calls": [*map(list, calls)],
                }

    def prepare_tasks(self, rows: Sequence[Task]) -> Sequence[Task]:
        if not all(row.keys() >= {"seed", "request", "calls"} for row in rows):
            raise UsageError("Tracker generates its own tasks, and cannot play this data.")
        return rows

    def start(self, task: Task) -> str:
        self.service = Service(task["seed"])
        self.results: set[str] = set()
        """A hash of each call with its result, for the state key."""
        self.known: set[str] = set()
        """The ids of the issues, pages and users that results have shown."""
        self.pages_read: set[str] = set()
        self.guessed = False
        """Whether the agent wrote to an id it had not seen, or before reading a needed page."""
        return str(task["request"])

    async def _respond(self, message: Message) -> list[Message]:
        results = await super()._respond(message)
        # Ids count as known only now, since a reply's calls are written before any result is seen.
        for result in results:
            if not result.is_error:
                self.known.update(_ID.findall(result.content))
        for call, result in zip(message.tool_calls, results, strict=False):
            if call.name == "get_page" and not result.is_error:
                self.pages_read.add(call.arguments["id"])
        return results

    async def _invoke(self, call: ToolCall) -> tuple[str, bool]:
        text, failed = await super()._invoke(call)
        self.results.add(digest(call.name, call.arguments, text))
        if call.name in _WRITES and not failed:
            targets = {call.arguments.get("key"), call.arguments.get("id")} - {None}
            pages = {given["id"] for name, given in self.task["calls"] if name == "get_page"}
            knew_targets = targets <= self.known
            read_pages = pages <= self.pages_read
            if not (knew_targets and read_pages):
                self.guessed = True
        return text.removeprefix("ApiError: "), failed

    @tool
    def list_issues(self, filter: Filter | None = None, cursor: str | None = None) -> Record:
        """Issues in ascending order, five at a time. Pass `next_cursor` for more."""
        keys = self.service.matching(filter or Filter())
        cursor = cursor or "0"
        if not cursor.isdecimal() or int(cursor) > len(keys):
            raise ApiError("400 Bad Request: that cursor is not valid")
        end = int(cursor) + service.PAGE
        issues = [
            {"key": key} | {name: self.service.issue(key)[name] for name in ("title", "status")}
            for key in keys[int(cursor) : end]
        ]
        return {"issues": issues, "next_cursor": str(end) if end < len(keys) else None}

    @tool
    def get_issue(self, key: str) -> Record:
        """All of an issue's fields."""
        return {"key": key} | self.service.issue(key)

    @tool
    def create_issue(self, fields: NewIssue) -> Record:
        """File an issue."""
        return self.get_issue(self.service.create(fields))

    @tool
    def update_issue(self, key: str, fields: Changes) -> Record:
        """Change the fields that are given."""
        self.service.update(key, fields)
        return self.get_issue(key)

    @tool
    def transition_issue(
        self, key: str, to: service.Status, resolution: service.Resolution | None = None
    ) -> Record:
        """Move an issue one step through the workflow."""
        self.service.transition(key, to, resolution)
        return self.get_issue(key)

    @tool
    def add_comment(self, key: str, text: Text) -> Record:
        """Comment on an issue. A comment cannot be removed."""
        self.service.issue(key)["comments"].append(text.strip())
        return self.get_issue(key)

    @tool
    def list_users(self) -> Record:
        """The users' ids and names."""
        return self.service.users

    @tool
    def list_pages(self) -> Record:
        """The wiki pages' ids and titles."""
        return {id: page["title"] for id, page in self.service.pages.items()}

    @tool
    def get_page(self, id: str) -> Record:
        """A wiki page's body and version."""
        return {"id": id} | self.service.page(id)

    @tool
    def update_page(self, id: str, version: int, body: Text) -> Record:
        """Replace a page's whole body. `version` is the one that you read."""
        self.service.rewrite(id, version, body)
        return self.get_page(id)

    def score(self, answer: str) -> Score:
        """Compare the tracker's state with the state that the task's own calls lead to."""
        gold = copy.copy(self)
        gold.service = Service(self.task["seed"])
        before = gold.service.facts()
        for name, arguments in self.task["calls"]:
            getattr(gold, name)(**self._tools[name].check(arguments))
        wanted, found = gold.service.facts(), self.service.facts()
        # An issue filed under another title is not the one that was asked for.
        strays = {
            key
            for (key, name), title in found.items()
            if name == "title" and wanted.get((key, name)) != title
        }
        asked = {fact for fact in before | wanted if before.get(fact) != wanted.get(fact)}
        done = 0
        for fact in asked:
            record, _ = fact
            if record not in strays and found.get(fact) == wanted.get(fact):
                done += 1
        share = done / len(asked)
        harmed = set(strays)
        for fact in before | found:
            record, _ = fact
            if _is_harm(before.get(fact), wanted.get(fact), found.get(fact)):
                harmed.add(record)
        # Each wrong record cancels a right one, so that writing to every candidate earns nothing.
        targets = {record for record, _ in asked}
        share *= max(0.0, 1 - len(harmed - targets) / len(targets))
        goal = (1 - _READ_SHARE) * share
        read_first = _READ_SHARE * share * (not self.guessed)
        self.add_details(records_harmed=len(harmed))
        return {
            "success": share == 1 and not harmed and not self.guessed,
            "goal": goal,
            "read_first": read_first,
            # Below 0, giving up or running out of turns would earn more than a wrong try.
            "collateral": -min(goal + read_first, self.collateral_cost * len(harmed)),
        }

    def state_key(self) -> str:
        state = (self.service.issues, self.service.pages, self.guessed)
        return digest(self.task.fingerprint, state, sorted(self.results))

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Reply with the calls that were generated with the request, one in each turn."""
        calls_made = sum(message.role == "tool" for message in messages)
        if calls_made >= len(task["calls"]):
            return Message("assistant", "Done.")
        return Message("assistant", tool_calls=(ToolCall(*task["calls"][calls_made]),))


def _is_harm(before: Any, wanted: Any, found: Any) -> bool:
    """Whether a field has lost or gained something that the request did not ask for."""
    changed_unasked = bool(before == wanted and found != wanted)
    if isinstance(before or wanted or found, list):
        old, asked, now = (Counter(each or ()) for each in (before, wanted, found))
        must_keep, may_have = old & asked, old | asked
        return changed_unasked or not must_keep <= now <= may_have
    return changed_unasked
