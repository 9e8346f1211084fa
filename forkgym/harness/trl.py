"""An environment in the form that TRL's `GRPOTrainer` takes."""

import functools
import inspect
import json
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from forkgym.agents.rendering import chat_dicts
from forkgym.core.concurrency import run_sync
from forkgym.core.errors import EnvError, UsageError
from forkgym.core.messages import Message, ToolCall, ToolSchema, observation_text
from forkgym.core.syntax import schemas
from forkgym.core.syntax.replies import parse_reply
from forkgym.core.task import Task, derive_seed
from forkgym.envs.driver import Driver, StepResult
from forkgym.envs.forking.seeds import reseed
from forkgym.harness.config.schema import Budgets
from forkgym.harness.tasksets.taskset import TaskSet

log = logging.getLogger(__name__)

_HINTS = {"string": str, "integer": int, "number": float, "boolean": bool}
_HINTS |= {"array": list, "object": dict}
_ACT: ToolSchema = {
    "name": "act",
    "description": "Say or do something, and see what follows.",
    "parameters": {"properties": {"text": {"type": "string"}}, "required": ["text"]},
}


@dataclass
class Factory:
    """Called, it makes one of TRL's environments. It can be pickled if its arguments can."""

    given: tuple[Any, ...]
    """The arguments of a `TaskSet`."""
    act: bool
    seed: int
    max_turns: int | None

    def __call__(self) -> "Episodes":
        return self._kind(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Factory, (self.given, self.act, self.seed, self.max_turns)

    @functools.cached_property
    def taskset(self) -> TaskSet:
        taskset = TaskSet(*self.given)
        run_sync(taskset.load())
        return taskset

    @functools.cached_property
    def splits(self) -> tuple[list[Task], list[Task]]:
        division = self.taskset.for_training(64, self.seed)
        return division.train, division.validation

    @functools.cached_property
    def example(self) -> StepResult:
        train, _ = self.splits
        driver, outcome = self.begin(train[0])
        run_sync(driver.close())
        return outcome

    def begin(self, task: Task) -> tuple[Driver, StepResult]:
        """Reset a new environment with a task. A task's episodes start alike, and then diverge."""
        env, chosen = run_sync(self.taskset.begin(task))
        driver = Driver(env)
        try:
            outcome = run_sync(driver.reset(derive_seed(self.seed, task.key) % 2**31, chosen))
        except BaseException:
            run_sync(driver.close())
            raise
        reseed(env, secrets.randbits(31))
        return driver, outcome

    def dataset(self, held_out: bool) -> Any:
        from datasets import Dataset

        before = self.example.messages[:-1]
        prompt = chat_dicts.with_native_calls(before, json_arguments=False)
        prompt.append({"role": "user", "content": ""})  # TRL appends what `reset` returns
        count = len(self.splits[held_out])
        rows = Dataset.from_dict({"task": [*range(count)], "held_out": [held_out] * count})
        # Not a column, in which every example call would get the arguments of all the others.
        return rows.with_transform(functools.partial(_with_prompt, prompt))

    @functools.cached_property
    def _kind(self) -> type["Episodes"]:
        tools = [*self.example.tools, _ACT] if self.act else [*self.example.tools]
        functions = [tool.get("function", tool) for tool in tools]
        methods = {function["name"]: _method(function) for function in functions}
        for name in methods:
            if name in ("reset", "get_reward") or name[0] == "_":
                raise UsageError(f"TRL cannot offer a tool called {name!r}.")
        if len(methods) < len(tools):
            raise UsageError("The environment has a tool 'act' of its own.")
        return type(self.taskset.kind.__name__, (Episodes,), methods)


class Episodes:
    """One of TRL's environments. TRL makes a tool of every public method but `reset`."""

    def __init__(self, factory: Factory) -> None:
        self._factory = factory
        self._driver: Driver | None = None
        self._reward: float | None = None
        self._turns_left = 0
        self._crashed = False
        self._fatal: Exception | None = None

    def reset(self, task: int, held_out: bool, **_: Any) -> str:
        self._close()
        example, self._reward, self._fatal = self._factory.example, 0.0, None
        self._crashed = False
        usual = self._factory.taskset.fitted(Budgets()).max_turns
        self._turns_left = self._factory.max_turns or usual
        try:
            self._driver, outcome = self._factory.begin(self._factory.splits[held_out][task])
        except EnvError as error:
            return self._fail(error)
        if (outcome.tools, outcome.messages[:-1]) != (example.tools, example.messages[:-1]):
            self._close()
            raise UsageError("TRL needs the same tools and system prompt for every task.")
        return outcome.messages[-1].content

    def _step(self, message: Message) -> str:
        if self._driver is None:
            return "The episode has ended."
        try:
            outcome = run_sync(self._driver.step(message))
        except EnvError as error:
            return self._fail(error)
        except Exception as error:  # TRL would show it to the model, and go on
            self._fatal = error
            return self._fail(error)
        if outcome.reason == "crash":
            self._crashed = True
            log.warning("An episode counts as a failure: %s", outcome.details["crash"])
        self._reward = (self._reward or 0) + outcome.reward
        self._turns_left -= 1
        if outcome.terminated or outcome.truncated or not self._turns_left:
            self._close()
        return observation_text(outcome.messages)

    def _finish(self, last: Mapping[str, Any]) -> float | None:
        if last["role"] == "assistant" and not last.get("tool_calls"):
            self._step(parse_reply(last.get("content") or "", None, ()))
            if self._driver and not self._factory.act:
                _warn_once(
                    "A reply did not end the episode, and TRL has no next turn. Set act=True."
                )
        self._close()
        if self._fatal:
            raise self._fatal
        return self._reward

    def _fail(self, error: Exception) -> str:
        """End the episode without a reward, so that TRL leaves it out of its baseline."""
        log.warning("An episode is not scored: %s", error)
        self._reward = None
        self._close()
        return "The episode has ended."

    def _close(self) -> None:
        driver, self._driver = self._driver, None
        if driver:
            run_sync(driver.close())


def forkgym_reward(
    completions: Sequence[Sequence[Mapping[str, Any]]], environments: Sequence[Episodes], **_: Any
) -> list[float | None]:
    """TRL's reward function: end each episode with its final reply, and return its total reward.

    An environment's `get_reward` would not do, since it never sees the final answer.
    """
    rewards = [env._finish(said[-1]) for env, said in zip(environments, completions, strict=True)]
    # A crash was never graded, and must not escape the penalty for a wrong answer.
    worst = min([0.0, *(reward for reward in rewards if reward is not None)])
    return [
        worst if env._crashed else reward for env, reward in zip(environments, rewards, strict=True)
    ]


def _with_prompt(prompt: list[chat_dicts.Wire], batch: dict[str, Any]) -> dict[str, Any]:
    return batch | {"prompt": [json.loads(json.dumps(prompt)) for _ in batch["task"]]}


def _method(function: Mapping[str, Any]) -> Callable[..., str]:
    """Make the method that TRL offers as one tool.

    transformers reads a tool's schema from the method's signature and docstring, so both are built
    from the schema.
    """
    name, schema = function["name"], function.get("parameters") or {}

    def method(self: Episodes, /, **arguments: Any) -> str:
        if function is _ACT:
            return self._step(Message("assistant", str(arguments["text"])))
        return self._step(Message("assistant", tool_calls=(ToolCall.read(name, arguments),)))

    listed = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)]
    lines, hints = [], {}
    for key, own in schema.get("properties", {}).items():
        hints[key] = _hint(own)
        default = inspect.Parameter.empty if key in schemas.required_by(schema) else None
        try:
            kind = inspect.Parameter.KEYWORD_ONLY
            listed.append(inspect.Parameter(key, kind, default=default, annotation=hints[key]))
        except ValueError:
            raise UsageError(
                f"TRL cannot offer {name}, whose argument is called {key!r}."
            ) from None
        rest = {k: v for k, v in own.items() if k not in ("type", "description", "enum", "title")}
        if "$ref" in json.dumps(own):
            rest["$defs"] = schema["$defs"]
        about = [own.get("description") or key, json.dumps(rest) if rest else ""]
        lines.append(f"    {key}: {_line(' '.join(about))}")
    summary = _line(function.get("description") or name)
    docstring = [summary]
    if lines:
        docstring += ["", "Args:", *lines]
    method.__doc__ = "\n".join(docstring)
    method.__name__, method.__annotations__ = name, hints
    method.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]
    return method


def _hint(schema: Mapping[str, Any]) -> Any:
    if schema.get("enum"):
        return Literal[tuple(schema["enum"])]
    return _HINTS.get(str(schema.get("type")), Any)


def _line(text: str) -> str:
    return " ".join(text.split())


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("Warning: %s", text)
