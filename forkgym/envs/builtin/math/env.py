"""`forkgym/Math-v0`: maths problems, with Python as a tool."""

import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import EnvError, UsageError, require
from forkgym.core.messages import Message, ToolCall, ToolSchema, clipped, exchange
from forkgym.core.settings import checked_options
from forkgym.core.task import Task
from forkgym.envs.builtin.data_env import DataEnv
from forkgym.envs.builtin.math import answers, comparison, problems
from forkgym.envs.builtin.math.notation import as_latex
from forkgym.envs.builtin.math.verification import verify
from forkgym.envs.data import fields
from forkgym.envs.env import Env
from forkgym.envs.registry import register
from forkgym.envs.sandbox import guest
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.choice import choose
from forkgym.envs.sandbox.files import Folder
from forkgym.envs.sandbox.guest.frames import SAVED
from forkgym.envs.tool import tool
from forkgym.envs.tool_env import ToolEnv

_WITHOUT_TOOL = r"Solve the problem. End with the final answer in \boxed{}."
_OPERATIONS = {"plus": int.__add__, "minus": int.__sub__, "times": int.__mul__}


@register("forkgym/Math-v0")
class Math(DataEnv, ToolEnv):
    r"""Solve the problem. You may run Python. End with the final answer in \boxed{}."""

    @checked_options
    def __init__(
        self,
        *,
        data: Any = None,
        tool: bool = True,
        instruction: str = "",
        lowest_terms: bool = False,
        examples: bool = False,
        max_chars: PositiveInt = 2000,
        check_seconds: PositiveFloat = 5.0,
        sandbox: str | Sandbox = "bubblewrap",
        limits: Mapping[str, Any] | None = None,
        packages: Sequence[str] = (),
    ) -> None:
        """Make an environment of maths problems, in which the model may run Python.

        Args:
            data: The problems, such as a file of GSM8K or MATH. Without data, the tasks are
                generated arithmetic.
            tool: Whether the model may run Python. Without it, the first reply is the answer.
            instruction: Text that follows each problem, in place of the system prompt's advice.
            lowest_terms: Whether a fraction counts only in lowest terms, as in MATH-500's grader.
            examples: Whether to show two worked examples in the prompt.
            max_chars: The length at which the output of a Python call is cut.
            check_seconds: The time that math-verify has to check an answer, which fails after it.
            sandbox: "bubblewrap", "unconfined", a `Sandbox`, or a subclass as "FILE.py:Class".
            limits: The limits to change for the Python tool, such as `{"seconds": 30}`.
            packages: Installed packages that the model's code may import, besides sympy.

        Raises:
            UsageError: If an argument is invalid, or the `[math]` extra is not installed.

        Example:
            env = Math(data="gsm8k_test.jsonl", packages=["numpy"])
        """
        require("math", "Math", "math_verify")
        self._use(data)
        self.max_chars = max_chars
        self.check_seconds = check_seconds
        self.has_tool = tool
        self.instruction = instruction
        self.lowest_terms = lowest_terms
        if instruction:
            self.system_prompt = "You may run Python." if tool else ""
        elif not tool:
            self.system_prompt = _WITHOUT_TOOL
        if examples and not tool:
            raise UsageError("The worked examples call the tool, so they need env_args.tool.")
        self.sandbox = choose(sandbox, limits, ["cloudpickle", "sympy", *packages])
        self.checker = choose(sandbox, None, ["math-verify"])
        if examples:
            self.worked_examples = _EXAMPLES

    def _generate(self, split: str, index: int) -> dict[str, Any]:
        rng = random.Random(f"{split}-{index}")
        a, b = rng.randint(100, 999), rng.randint(100, 999)
        word = rng.choice([*_OPERATIONS])
        return {"question": f"What is {a} {word} {b}?", "answer": _OPERATIONS[word](a, b)}

    def prepare_tasks(self, rows: Sequence[Task]) -> list[Task]:
        run_sync(self.sandbox.check())
        return fields.convert(rows, problems.read_problem)

    def start(self, task: Task) -> str:
        self.files: Folder = {}
        """The tool's files, including the pickled variables, which only the sandbox ever opens."""
        if self.instruction:
            return f"{task['question']}\n{self.instruction}"
        return str(task["question"])

    def _tool_schemas(self) -> list[ToolSchema]:
        return super()._tool_schemas() if self.has_tool else []

    async def _respond(self, message: Message) -> list[Message]:
        if self.has_tool:
            return await super()._respond(message)
        return await Env._respond(self, message)  # a call of the absent tool is no way to it

    @tool
    async def python(self, code: str) -> str:
        """Run Python and see what it prints. Variables last between calls."""
        # The seed only serves until there are saved variables, which hold the generator's state.
        stdin = f"{self.np_random.integers(2**63)}\n{code}"
        result = await self.sandbox.arun(
            guest.command("frames", "notebook"), stdin=stdin, files=self.files
        )
        if not result.stdout and result.stopped != "disk":
            raise EnvError(f"Python did not start: {result.stderr[-300:] or result.ending}")
        # The first character only signals that Python started.
        output = clipped(result.stdout[1:].rstrip(), self.max_chars)
        if result.stopped or result.exit_code != SAVED:
            ending = result.ending or "exit code 0"
            return f"{output}\n[{ending}; variables and files are as they were before]".lstrip()
        self.files = result.files
        return output or "[no output]"

    async def score(self, answer: str) -> float:
        given = answers.stated(answer)
        expects_list = all("," in as_latex(right) for right in self.task["answers"])
        if given and expects_list and "," not in given:
            # `100,200` was read as one number with a separator of thousands.
            given = answers.stated(re.sub(r"(?<=\d),(?=\d)", ", ", answer))
        self.add_details(answer=given)
        if not given or (self.lowest_terms and comparison.is_unreduced(given)):
            return 0.0
        for right in map(as_latex, self.task["answers"]):
            if given == right:
                return 1.0
            is_literal = comparison.is_literal(right)
            if is_literal and comparison.same_text(right, given):
                return 1.0
            value = comparison.comparable(given, right, self.task["question"])
            if value is None or is_literal:
                continue
            verdict = await verify(self.checker, right, value, self.check_seconds)
            if verdict:
                return 1.0
            if verdict is None:
                self.add_details(check_timed_out=True)
        return 0.0

    @staticmethod
    def answer(task: Mapping[str, Any]) -> str:
        """Give the reference answer, which probes score."""
        return str(task["answers"][0])

    @staticmethod
    def privileged(task: Mapping[str, Any]) -> str:
        """Give the answer, as a note that the policy does not see."""
        return f"The answer is {task['answers'][0]}."

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Call the tool once, if there is one, and give the known answer."""
        has_tool = messages[0].role == "system" and messages[0].content != _WITHOUT_TOOL
        if has_tool and messages[-1].role != "tool":
            return Message("assistant", tool_calls=(ToolCall("python", {"code": "x = 6 * 7\nx"}),))
        return Message("assistant", f"\\boxed{{{task['answers'][0]}}}")


_EXAMPLES = (
    Message("user", "A box holds 6 eggs. Mia buys 4 boxes and uses 5 eggs. How many are left?"),
    *exchange("python", {"code": "6 * 4 - 5"}, "19"),
    Message("assistant", "\\boxed{19}"),
    Message("user", "What is 812 plus 145?"),
    *exchange("python", {"code": "812 + 145"}, "957"),
    Message("assistant", "\\boxed{957}"),
)
