"""`forkgym/Code-v0`: write a program, read what its visible tests say, and revise it."""

import logging
import random
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from forkgym.core.concurrency import run_sync
from forkgym.core.messages import Message
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import Task
from forkgym.envs.builtin.benchmark import Benchmark
from forkgym.envs.builtin.code import attempts, exercises, problems
from forkgym.envs.data import fields
from forkgym.envs.registry import register
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.choice import choose

log = logging.getLogger(__name__)


@register("forkgym/Code-v0")
class Code(Benchmark):
    """Solve the programming problem in Python. Reply with the whole solution in a fenced block.

    If a test fails, you will be told, and may try again.
    """

    @checked_options
    def __init__(
        self,
        *,
        data: Any = None,
        attempts: PositiveInt = 3,
        visible_tests: NonNegativeInt | None = None,
        partial_credit: bool = False,
        tolerance: NonNegativeFloat = 1e-6,
        skip_untested: bool = False,
        examples: bool = False,
        sandbox: str | Sandbox = "bubblewrap",
        limits: Mapping[str, Any] | None = None,
        packages: Sequence[str] = (),
    ) -> None:
        """Make an environment in which the model writes Python and may revise it after feedback.

        Args:
            data: The problems, such as a file of HumanEval, MBPP, APPS or CodeContests. Without
                data, the tasks are generated one-line functions.
            attempts: The most replies in an episode.
            visible_tests: How many of the first tests give feedback. By default they are the
                task's samples, or else its first test. One test always stays hidden.
            partial_credit: Whether an attempt's score is the share of tests that it passes.
                Otherwise the score is 1 if it passes them all, and 0 if not.
            tolerance: The relative and absolute tolerance for decimals in a program's output.
            skip_untested: Whether to leave out rows without tests, instead of refusing them.
            examples: Whether to show two worked examples in the prompt.
            sandbox: "bubblewrap", "unconfined", a `Sandbox`, or a subclass as "FILE.py:Class".
            limits: The sandbox limits to change, such as `{"seconds": 30}`.
            packages: Further installed packages that code in the sandbox may import.

        Raises:
            UsageError: If an argument has the wrong type or value.

        Example:
            env = Code(data="HumanEval.jsonl.gz", attempts=1)
        """
        self._use(data)
        self.attempts = attempts
        self.visible_tests = visible_tests
        self.partial_credit = partial_credit
        self.tolerance = tolerance
        self.skip_untested = skip_untested
        self.sandbox = choose(sandbox, limits, packages)
        if examples:
            self.worked_examples = _EXAMPLES

    def _generate(self, split: str, index: int) -> dict[str, Any]:
        (exercise,) = exercises.draw(random.Random(f"{split}-{index}"), split, 1)
        return {
            "prompt": exercise.head,
            "entry_point": exercise.name,
            "solution": exercise.right,
            "tests": exercise.tests,
        }

    def prepare_tasks(self, rows: Sequence[Task]) -> list[Task]:
        run_sync(self.sandbox.check())
        tasks = fields.convert(rows, self._read)
        if left_out := sum("tests" not in task for task in tasks):
            log.warning("%d of %d rows have no tests, and are left out.", left_out, len(tasks))
        return [task for task in tasks if "tests" in task]

    def _read(self, row: Task) -> dict[str, Any]:
        """Read a row's problem. A row without tests gives no fields if it may be skipped."""
        try:
            return problems.read_problem(row)
        except problems.UntestedError:
            if self.skip_untested:
                return {}
            raise

    def start(self, task: Task) -> str:
        self.scores: list[float] = []
        wanted = task["visible"] if self.visible_tests is None else self.visible_tests
        self.visible: int = min(wanted, len(task["tests"]) - 1)  # one always stays hidden
        if not task["entry_points"]:
            return f"{task['prompt']}\n\nRead from standard input and write to standard output."
        if task["prefix"].strip() == task["prompt"].strip():
            return f"Complete this function.\n\n{problems.fenced(task['prompt'])}"
        if not self.visible:
            return f"{task['prompt']}\n\nDefine: {', '.join(task['entry_points'])}."
        shown = "\n".join(task["tests"][: self.visible])
        return f"{task['prompt']}\n\nIt must pass:\n{shown}"

    async def respond(self, message: Message) -> str:
        marks = attempts.Marks(self.visible, thorough=self.partial_credit)
        code = problems.attempt_in(message.content, self.task["entry_points"])
        if code is None:
            marks.unloaded = "The reply has no fenced block of code."
        elif self.task["entry_points"]:
            await attempts.run_calls(self.sandbox, self.task, code, marks)
        else:
            await attempts.run_program(self.sandbox, self.task, code, marks, self.tolerance)
        share = marks.failures.count(None) / len(self.task["tests"])
        score = share if self.partial_credit else float(share == 1)
        # The reward is the change in score, so that an episode's rewards add up to its last
        # attempt's score, and repeating an attempt earns nothing.
        previous_score = self.scores[-1] if self.scores else 0
        self.reward(score - previous_score, "tests")
        self.scores.append(score)
        self.add_details(attempt_score=score, solved_at_first_attempt=self.scores[0] == 1)
        self.add_details(timed_out=marks.timed_out)
        if not marks.feedback or len(self.scores) == self.attempts:
            self.finish()
        return marks.feedback or "No visible test failed."

    def score(self, answer: str) -> Score:
        # `respond` has already paid for the tests.
        return {"success": self.scores[-1] == 1, "tests": 0.0}

    @staticmethod
    def privileged(task: Mapping[str, Any]) -> str:
        """Give the reference solution, as a note that the policy does not see."""
        return str(Code.oracle(task, ()).content)

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Reply with the benchmark's reference solution."""
        if not task["solution"]:
            raise NotImplementedError("the task has no reference solution")
        return Message("assistant", problems.fenced(task["solution"]))


_SQUARES = 'def squares(xs):\n    """The square of each number."""\n'
_EXAMPLES = (
    Message("user", f"Complete this function.\n\n{problems.fenced(_SQUARES)}"),
    Message("assistant", problems.fenced("def squares(xs):\n    return [n * n for n in xs]")),
    Message("user", "Write a function to add two numbers.\n\nIt must pass:\nassert add(1, 2) == 3"),
    Message("assistant", problems.fenced("def add(a, b):\n    return a + b")),
)
