"""`forkgym/ReasoningGym-v0`: the generated puzzles of reasoning-gym (arXiv 2505.24760)."""

import base64
import functools
import json
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import EnvError, UsageError, describe, require, suggest
from forkgym.core.settings import checked_options
from forkgym.core.task import Task
from forkgym.envs.adapters.game import Dice
from forkgym.envs.env import Env
from forkgym.envs.registry import register
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.choice import choose
from forkgym.envs.sandbox.warm import warm

_FIRST_SEEDS = {"test": 10**9, "train": 0}
_BY_HASH_ORDER = ("isomorphic_strings", "polynomial_multiplication", "ransom_note")
"""The generators whose puzzles depend on Python's hash seed."""


@register("forkgym/ReasoningGym-v0")
class ReasoningGym(Env):
    """Solve the puzzle. Put your final answer, and nothing else, in <answer></answer> tags."""

    timeout = None

    @checked_options
    def __init__(
        self,
        *,
        name: str = "basic_arithmetic",
        options: Mapping[str, Any] | None = None,
        train_tasks: PositiveInt = 1000,
        test_tasks: PositiveInt = 200,
        check_seconds: PositiveFloat = 10.0,
        sandbox: str | Sandbox = "bubblewrap",
    ) -> None:
        """Choose one of reasoning-gym's puzzle generators.

        Args:
            name: The generator's name in reasoning-gym.
            options: The generator's settings.
            train_tasks: How many training puzzles to generate. Repeated questions are dropped.
            test_tasks: How many test puzzles to generate. Repeated questions are dropped.
            check_seconds: The time limit for grading one answer. Beyond it, the answer scores 0.
            sandbox: Where the grader runs: `bubblewrap`, `unconfined`, `FILE.py:Class` or a
                `Sandbox`.

        Raises:
            UsageError: If reasoning-gym is not installed, `sandbox` is unknown, or the generator
                needs `PYTHONHASHSEED` and that is not set.

        Example:
            env = ReasoningGym(name="basic_arithmetic", train_tasks=500)
        """
        require("reasoning-gym", "ReasoningGym", "reasoning_gym")
        if name in _BY_HASH_ORDER and not os.environ.get("PYTHONHASHSEED", "").isdecimal():
            raise UsageError(f"{name} would differ in each run. Set PYTHONHASHSEED=0 for it.")
        self.name, self.options = name, json.dumps(options or {}, sort_keys=True)
        self.sizes = {"test": test_tasks, "train": train_tasks}
        self.check_seconds = check_seconds
        self.checker = choose(sandbox, None, ["reasoning-gym"])

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        asked = set()
        for split, first in _FIRST_SEEDS.items():
            for seed in range(first, first + self.sizes[split]):
                entry = _puzzle(self.name, self.options, seed)
                if (question := entry["question"]) not in asked:  # small puzzles repeat
                    asked.add(question)
                    answer = None if entry["answer"] is None else str(entry["answer"])
                    row = {"seed": seed, "question": question, "answer": answer}
                    yield {"id": f"{self.name}-{seed}", "split": split, **row}

    def prepare_tasks(self, rows: Sequence[Task]) -> Sequence[Task]:
        if not all(isinstance(row.get("seed"), int) for row in rows):
            raise UsageError("ReasoningGym generates its tasks, and each has a `seed`.")
        run_sync(self.checker.check())
        return rows

    def start(self, task: Task) -> str:
        if _puzzle(self.name, self.options, task["seed"])["question"] != task.get("question"):
            raise UsageError(f"With these settings, the seed of {task.id} gives another puzzle.")
        return str(task["question"])

    async def score(self, answer: str) -> float:
        """Grade an answer in the sandbox, since several graders pass the answer to `eval`."""
        entry = _puzzle(self.name, self.options, self.task["seed"])
        puzzle = base64.b64encode(pickle.dumps((self.name, json.loads(self.options), entry)))
        async with warm(self.checker, "puzzles", self.check_seconds) as program:
            verdict = await program.ask({"puzzle": puzzle.decode(), "answer": answer}, is_code=True)
        if verdict is None:
            self.add_details(check_timed_out=True, raw_reward=0.0)
            return 0.0
        if "failure" in verdict:
            raise EnvError(f"The grader of {self.name} failed: {verdict['failure']}")
        # The graders' partial credit also goes to lists of guesses, and some of it to any reply.
        self.add_details(raw_reward=verdict["score"])
        return float(verdict["score"] >= 1)

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: object) -> str:
        """Reply with the task's known answer."""
        if task["answer"] is None:
            raise NotImplementedError("the generator gives no answer to this puzzle")
        return f"<answer>{task['answer']}</answer>"


@functools.lru_cache(2**14)
def _puzzle(name: str, options: str, seed: int) -> dict[str, Any]:
    """Generate the puzzle for a seed. `options` is JSON, so that the call can be cached."""
    with Dice(seed % 2**32).as_global():
        try:
            return dict(_first(name, options)[seed])
        except IndexError:  # this generator makes all of its puzzles up front
            return dict(_generator(name, options, seed)[0])


@functools.cache
def _first(name: str, options: str) -> Any:
    return _generator(name, options, 0)


def _generator(name: str, options: str, seed: int) -> Any:
    from reasoning_gym.factory import DATASETS, create_dataset

    if name not in DATASETS:
        raise UsageError(f"reasoning-gym has no {name!r}. {suggest(name, DATASETS)}")
    try:
        return create_dataset(name, seed=seed, size=1, **json.loads(options))
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"env_args.options: {describe(error)}") from None
