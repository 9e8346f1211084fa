"""`forkgym/BFCL-v0`: the multi-turn tasks of the Berkeley Function Calling Leaderboard."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from forkgym.core.errors import UsageError, suggest
from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import GROUP, Task, digest
from forkgym.envs.builtin.tool_use import bfcl_worlds
from forkgym.envs.registry import register
from forkgym.envs.tool_env import ToolEnv

CATEGORIES = ("base", "miss_func", "miss_param", "long_context")
_MAX_STEPS = 21
"""Replies with calls in one user turn, after which the official harness gives up."""
_NEW_TOOLS = "You now have more tools. Try my last request again."


@register("forkgym/BFCL-v0")
class BFCL(ToolEnv):
    """Do what the user asks with the tools, then reply without a call.

    If a tool or a detail that you need is missing, say so instead.
    """

    max_turns = 200

    @checked_options
    def __init__(
        self,
        *,
        categories: str | Sequence[str] = CATEGORIES,
        turn_share: Annotated[float, Field(ge=0, le=1)] = 0.5,
        test_every: NonNegativeInt = 0,
    ) -> None:
        bfcl_worlds.installed()
        names = categories.split(",") if isinstance(categories, str) else categories
        self.categories = [*dict.fromkeys(n.strip().removeprefix("multi_turn_") for n in names)]
        for name in self.categories or [""]:
            if name not in CATEGORIES:
                raise UsageError(f"BFCL has no category {name!r}. {suggest(name, CATEGORIES)}")
        self.turn_share = turn_share
        self.test_every = test_every

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        for category in self.categories:
            for task in bfcl_worlds.read_category(category):
                # The categories are variants of the same scenarios, which must stay together.
                task[GROUP] = scenario = int(task["id"].rpartition("_")[2])
                if self.test_every:
                    task["split"] = "train" if scenario % self.test_every else "test"
                yield task

    def prepare_tasks(self, rows: Sequence[Task]) -> Sequence[Task]:
        if not all(row.keys() >= {"classes", "turns", "gold"} for row in rows):
            raise UsageError(
                "BFCL takes its tasks from bfcl-eval. Choose with env_args.categories."
            )
        return rows

    def start(self, task: Task) -> str:
        self.world, self.gold = bfcl_worlds.World(task), bfcl_worlds.World(task)
        self.turn = self.steps = 0
        self.results: list[str] = []
        self.called = False
        """In this user turn."""
        self.verdicts: list[bool] = []
        self.trail = task.id
        return str(task["turns"][0])

    def _tool_schemas(self) -> list[ToolSchema]:
        later = {
            n
            for turn, names in self.task["withheld"].items()
            if int(turn) > self.turn
            for n in names
        }
        offered = (schema for name in self.task["classes"] for schema in bfcl_worlds.schemas(name))
        return [schema for schema in offered if schema["function"]["name"] not in later]

    async def _invoke(self, call: ToolCall) -> tuple[str, bool]:
        text, failed = await self._worker.call(self.world.call, call.name, call.arguments)
        self.results.append(_as_compared(text, failed))
        self.called = True
        self.trail = digest(self.trail, call.name, call.arguments)
        return text, failed

    async def _respond(self, message: Message) -> list[Message]:
        replies = await super()._respond(message)
        self.steps = self.steps + 1 if message.tool_calls else 0
        if self.steps == _MAX_STEPS:
            await self._hook(self._end_turn)
            self.finish()
        return replies

    def respond(self, message: Message) -> str | None:
        self._end_turn()
        if self.turn < len(self.task["turns"]):
            return str(self.task["turns"][self.turn] or _NEW_TOOLS)
        self.finish()
        return None

    def _end_turn(self) -> None:
        """The official check. It passes a turn without gold calls, whatever was done in it."""
        if gold := self.task["gold"][self.turn]:
            wanted = [_as_compared(*self.gold.call(c["name"], c["arguments"])) for c in gold]
            has_results = Counter(wanted) <= Counter(self.results)
            self.verdicts.append(self.called and has_results and self.world.same_as(self.gold))
            graded = sum(map(bool, self.task["gold"]))
            self.reward(self.turn_share * self.verdicts[-1] / graded, "turns")
            self.add_details(turns_passed=sum(self.verdicts) / graded)
        self.turn, self.called = self.turn + 1, False
        self.trail = digest(self.trail, "turn")

    def score(self, answer: str) -> Score:
        valid = self.turn == len(self.task["turns"]) and all(self.verdicts)
        return {"success": valid, "verdict": (1 - self.turn_share) * valid}

    def state_key(self) -> str:
        # The user's turns are fixed, so what the agent says between its calls changes nothing.
        return digest(self.trail, self.steps)

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """The gold calls of each user turn."""
        gold = task["gold"][sum(message.role == "user" for message in messages) - 1]
        if messages[-1].role == "tool" or not gold:
            return Message("assistant", "Done." if gold else "I cannot do that yet.")
        return Message("assistant", tool_calls=tuple(ToolCall(**call) for call in gold))


def _as_compared(text: str, failed: bool) -> str:
    return f"raised {text}" if failed else text
