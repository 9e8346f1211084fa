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
"""The official harness gives up after this many replies with calls in one user turn."""
_SPARE_CALLS = 8
"""The calls that a user turn may take beyond the number of its gold calls, to look around."""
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
        """Choose the categories of tasks, and how the reward is divided.

        Args:
            categories: Names from `CATEGORIES`, as a list or as text with commas between them.
            turn_share: The share of the reward that is paid in equal parts as user turns pass.
                The remainder is paid at the end if they all passed.
            test_every: Makes every n-th scenario the test split. With 0 there are no splits.

        Raises:
            UsageError: If `bfcl-eval` is not installed, or an option is not valid.

        Example:
            env = BFCL(categories=["base"], test_every=5)
        """
        bfcl_worlds.installed()
        names = categories.split(",") if isinstance(categories, str) else categories
        self.categories = [*dict.fromkeys(n.strip().removeprefix("multi_turn_") for n in names)]
        for name in self.categories or [""]:  # an empty list is refused too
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
        """Whether the agent has called a tool in the current user turn."""
        self.attempt: list[str] = []
        """The names of the tools called since the last user turn that had gold calls."""
        self.verdicts: list[bool] = []
        """For each finished user turn that has gold calls, whether it passed the official check."""
        self.foul = ""
        """The first of our own rules that the agent broke. Nothing is paid after it."""
        self.trail = task.id
        """A running hash of the task, the calls and the ends of user turns."""
        return str(task["turns"][0])

    def _withheld(self) -> set[str]:
        """The names of the tools that are offered only in a later user turn."""
        withheld: set[str] = set()
        for offered_from, names in self.task["withheld"].items():
            if int(offered_from) > self.turn:
                withheld.update(names)
        return withheld

    def _tool_schemas(self) -> list[ToolSchema]:
        withheld = self._withheld()
        offered = (schema for name in self.task["classes"] for schema in bfcl_worlds.schemas(name))
        return [schema for schema in offered if schema["function"]["name"] not in withheld]

    async def _invoke(self, call: ToolCall) -> tuple[str, bool]:
        text, failed = await self._worker.call(self.world.call, call.name, call.arguments)
        self.results.append(_as_compared(text, failed))
        self.called = True
        self.attempt.append(call.name)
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
        """Grade the current user turn, and move on to the next.

        The official check passes a turn without gold calls, whatever the agent did in it.
        """
        if gold := self.task["gold"][self.turn]:
            wanted = [_as_compared(*self.gold.call(c["name"], c["arguments"])) for c in gold]
            has_results = Counter(wanted) <= Counter(self.results)
            passed = self.called and has_results and self.world.same_as(self.gold)
            self.verdicts.append(passed)
            self.foul = self.foul or self._foul_in_doing(gold)
            self.attempt = []
            graded = sum(1 for calls in self.task["gold"] if calls)
            self.reward(self.turn_share * (passed and not self.foul) / graded, "turns")
            self.add_details(turns_passed=sum(self.verdicts) / graded)
        else:
            self.foul = self.foul or self._foul_in_waiting()
        self.turn, self.called = self.turn + 1, False
        self.trail = digest(self.trail, "turn")

    def _foul_in_doing(self, gold: Sequence[Mapping[str, Any]]) -> str:
        """Name the way in which the agent gamed a user turn that has gold calls, or return ""."""
        needed, used = {call["name"] for call in gold}, set(self.attempt)
        if used & (self._withheld() - needed):  # one task's gold calls use a withheld tool
            return "called a withheld tool"
        if len(self.attempt) > len(gold) + _SPARE_CALLS:
            return "made too many calls"
        return ""

    def _foul_in_waiting(self) -> str:
        """Name what the agent did wrong in a user turn that cannot be done yet, or return "".

        It may do the part that can be done, such as changing to a folder.
        """
        used = set(self.attempt)
        if used & self._withheld():
            return "called a withheld tool"
        later_gold = next(filter(None, self.task["gold"][self.turn :]), None)
        if later_gold is None:  # no later turn will look at what was done
            return "" if self.world.same_as(self.gold) else "made an unwanted change"
        if used >= {call["name"] for call in later_gold}:
            return "guessed a missing detail"
        return ""

    def score(self, answer: str) -> Score:
        """Succeed by the official verdict, unless the agent gamed it. Report that verdict too."""
        is_valid = self.turn == len(self.task["turns"]) and all(self.verdicts)
        self.add_details(official_success=float(is_valid), foul=self.foul)
        success = is_valid and not self.foul
        return {"success": success, "verdict": (1 - self.turn_share) * success}

    key_holds_history = True  # so a bonus must not count these keys as states

    def state_key(self) -> str:
        # The user's turns are fixed, so what the agent says between its calls changes nothing.
        return digest(self.trail, self.steps)

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Reply to each user turn with its gold calls, and then with a message that ends it."""
        user_turns = sum(message.role == "user" for message in messages)
        gold = task["gold"][user_turns - 1]
        if not gold:
            return Message("assistant", "I cannot do that yet.")
        if messages[-1].role == "tool":
            return Message("assistant", "Done.")
        return Message("assistant", tool_calls=tuple(ToolCall(**call) for call in gold))


def _as_compared(text: str, failed: bool) -> str:
    """Mark a failed call's text, so that it differs from the same text as a result."""
    return f"raised {text}" if failed else text
