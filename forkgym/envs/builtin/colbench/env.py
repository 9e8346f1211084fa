"""`forkgym/ColBench-v0`: ask a user what a function should do, and then write it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import EnvError, UsageError
from forkgym.core.messages import Message
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import Task
from forkgym.envs.builtin.code.problems import attempt_in, fenced
from forkgym.envs.builtin.colbench.results import result_of, run_calls
from forkgym.envs.builtin.colbench.user import Requester
from forkgym.envs.builtin.data_env import DataEnv
from forkgym.envs.data import fields
from forkgym.envs.registry import register
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.choice import choose
from forkgym.envs.tool import tool
from forkgym.envs.tool_env import ToolEnv
from forkgym.envs.wrappers.simulated_user import Player

TURNS = 10
_REFERENCE_SLACK = 10
"""How many times a call's time limit the reference gets, so that load does not change a task."""


@register("forkgym/ColBench-v0")
class ColBench(DataEnv, ToolEnv):
    """A user wants a Python function, and has left out details that only they know.

    Ask about them in plain replies, which the user answers briefly. Then call `submit` with the
    whole function. You have 10 replies in all, and one submission.
    """

    max_turns = TURNS

    @checked_options
    def __init__(
        self,
        *,
        user: Player | None = None,
        data: Any = None,
        sandbox: str | Sandbox = "bubblewrap",
        limits: Mapping[str, Any] | None = None,
        packages: Sequence[str] = (),
    ) -> None:
        """Make the back-end half of ColBench (arXiv 2503.15478).

        Args:
            user: Who plays the user, which is required: the settings of a chat endpoint, a
                function of the brief and the messages, or `FILE.py:function`.
            data: Rows with a `problem_description`, a `ground_truth` function and `test_cases`.
            sandbox: "bubblewrap", "unconfined", a `Sandbox`, or a subclass as "FILE.py:Class".
            limits: The sandbox limits to change. `seconds` is for each call, and 1 by default.
            packages: Further installed packages that code in the sandbox may import.

        Raises:
            UsageError: If there is no user, or an argument has the wrong type or value.

        Example:
            env = ColBench(data="test.jsonl", user={"model": "m", "base_url": url})
        """
        if user is None:
            raise UsageError("ColBench needs a user: set env_args.user.model (and .base_url).")
        self._use(data)
        self.user = Requester(user)
        self.sandbox = choose(sandbox, limits, packages, seconds=1)

    def load_tasks(self) -> Iterable[Mapping[str, Any]]:
        if self._family.source is None:
            raise UsageError("ColBench comes without tasks. Give your copy of them with --data.")
        return super().load_tasks()

    def prepare_tasks(self, rows: Sequence[Task]) -> list[Task]:
        run_sync(self.sandbox.check())
        return fields.convert(rows, _read)

    async def start(self, task: Task) -> str:
        seconds = _REFERENCE_SLACK * self.sandbox.limits.seconds
        code = _code_in(task["ground_truth"], task)
        reports = await run_calls(self.sandbox, code, task["test_cases"], seconds)
        self.expected = [result_of(report) for report in reports]
        # Otherwise a package that the sandbox lacks would pass for the model's failure.
        lacking = [each.error for each in reports if "ModuleNotFoundError" in each.error]
        if lacking:
            raise EnvError(f"The task's function needs env_args.packages: {lacking[0]}")
        if not any(self.expected):
            cause = reports[0].error or "It returns None."
            raise EnvError(f"The task's own function gives no result for any test. {cause}")
        self.replies = 0
        request: str = task["problem_description"]
        self.user.open(request, task["ground_truth"])
        return request

    async def _respond(self, message: Message) -> list[Message]:
        self.replies += 1
        return await super()._respond(message)

    async def respond(self, message: Message) -> str | None:
        if self.replies >= TURNS:
            self.finish(message.content)
            return None
        return await self.user.answer(message.content, int(self.np_random.integers(2**31)))

    @tool
    def submit(self, code: str) -> str:
        """Hand in the function, which ends the conversation.

        Args:
            code: The Python source of the whole function, with its imports.
        """
        self.finish(code)
        return "Submitted."

    async def score(self, answer: str) -> Score:
        code, calls = _code_in(answer, self.task), self.task["test_cases"]
        reports = await run_calls(self.sandbox, code, calls, self.sandbox.limits.seconds)
        passed = sum(
            expected is not None and result_of(report) == expected
            for report, expected in zip(reports, self.expected, strict=True)
        )
        self.add_details(
            questions=len(self.user.messages) // 2,
            passable_share=1 - self.expected.count(None) / len(calls),
        )
        return {"tests": passed / len(calls), "success": passed == len(calls)}

    @staticmethod
    def privileged(task: Mapping[str, Any]) -> str:
        """Give the wanted function, as a note that the policy does not see."""
        return fenced(_code_in(task["ground_truth"], task))

    # There is no `oracle`. It would submit what it had never been told, and the default recipe,
    # which imitates an oracle, would learn to guess.


def _read(row: Task) -> dict[str, Any]:
    """Read a row. Its tests are call expressions, in a list or by name."""
    tests = fields.nested(fields.first(row, "test_cases"))
    given = tests.values() if isinstance(tests, Mapping) else fields.listed(tests)
    calls = [call for call in given if call is not None]  # Parquet fills in other rows' names
    if not calls:
        raise fields.missing(row, "test_cases")
    if not all(isinstance(call, str) for call in calls):
        raise ValueError("each of the 'test_cases' must be a call as text, such as 'add(1, 2)'")
    return {
        "problem_description": fields.needed(row, "problem_description"),
        "ground_truth": fields.needed(row, "ground_truth"),
        "test_cases": calls,
    }


def _code_in(text: str, task: Mapping[str, Any]) -> str:
    """The code in a text's fenced block, or else the text itself."""
    if not re.search(r"^```", text, re.MULTILINE):
        return text
    functions = re.findall(r"^def (\w+)", task["ground_truth"], re.MULTILINE)
    return attempt_in(text, functions) or text
