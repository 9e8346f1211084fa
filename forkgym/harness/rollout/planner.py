"""Find a task's chain of look-ups with forks of the environment alone, and no model.

Many tool tasks only pass a value on: from the task to a call, from its result to the next call, and
from the last result to the answer. Such chains are few enough to try, and a fork costs far less
than a model's reply.
"""

import itertools
import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from forkgym.agents.copied_calls import calls_by_copying, phrases
from forkgym.core.errors import EnvError
from forkgym.core.llm_client.spending import Meter
from forkgym.core.messages import Message, ToolCall
from forkgym.envs.driver import Driver, StepResult
from forkgym.envs.forking import saving

_MOST_CALLS = 5
_TRIES_PER_TURN = 32
_CHAINS_KEPT = 4
_CALLS_PER_TOOL = 12
_SLOW_SECONDS = 10
_PLAIN_VALUE = re.compile(r"[\w .@/:'-]{1,80}")
_NO_ANSWER = Message("assistant", "I do not know.")


class _TooCostly(Exception):
    """The environment's steps are slow, or call a model."""


@dataclass(frozen=True)
class _Chain:
    """Calls that worked, each of which has a new value from the result before it."""

    calls: tuple[ToolCall, ...]
    results: tuple[Message, ...]
    outcome: StepResult
    """The environment's latest step, or its reset."""
    saved: saving.Saved[Any]


@dataclass(frozen=True)
class _Plan:
    """A chain, and an answer that its last result holds."""

    calls: tuple[ToolCall, ...]
    answer: str
    field: str
    """The answer's name in a result that is a JSON object."""


class Planner:
    """One task's beam search for the chain whose calls use most of the task's words.

    The plan is chosen without a look at any reward, and only then scored. To try plans until one is
    paid would find lucky guesses, and teach the model to skip the look-up that it needs.
    """

    def __init__(self, driver: Driver, meter: Meter) -> None:
        """`driver` has just been reset. `meter` is charged with its environment's model calls."""
        assert driver.last is not None
        self._driver, self._meter = driver, meter
        self._opening = driver.last
        task = driver.last.messages[-1].content
        self._task_phrases = phrases([task])
        self._task_words = Counter(_words(task))
        self._saved: list[saving.Saved[Any]] = []

    async def plan(self, max_turns: int) -> list[Message]:
        """Return the replies of the best plan if it succeeds, and otherwise an empty list."""
        try:
            plans = await self._search(min(max_turns - 1, _MOST_CALLS))
            if not plans:
                return []
            best = max(plans, key=self._merit)
            calls = [Message("assistant", tool_calls=(call,)) for call in best.calls]
            answer = Message("assistant", best.answer)
            return [*calls, answer] if await self._answer_is_paid(calls, answer) else []
        except (EnvError, _TooCostly):
            return []
        finally:
            await self._release_all_but([])

    async def _search(self, most_calls: int) -> list[_Plan]:
        plans: list[_Plan] = []
        beam = [_Chain((), (), self._opening, await self._save(self._driver))]
        for _ in range(most_calls):
            shorter, beam = beam, []
            tries = _in_turns([[(chain, call) for call in self._calls(chain)] for chain in shorter])
            for chain, call in itertools.islice(tries, _TRIES_PER_TURN):
                if (longer := await self._try(chain, call)) is None:
                    continue
                plans += self._plans(longer)
                beam.append(longer)
                beam.sort(key=lambda each: self._fit(each.calls), reverse=True)
                del beam[_CHAINS_KEPT:]
                await self._release_all_but(shorter + beam)
        return plans

    def _calls(self, chain: _Chain) -> Iterator[ToolCall]:
        """The calls that could go on from a chain, with each tool's likeliest first."""
        newest = chain.results[-1:]
        learnt = phrases(result.content for result in newest)
        words = learnt + self._task_phrases

        # A result that only echoes the task was not needed, and its call may have done harm.
        news = set(learnt) - set(self._task_phrases)

        def follows(call: ToolCall) -> bool:
            return not newest or any(str(value) in news for value in call.arguments.values())

        # There may be more tools than tries, so those that the task names come first.
        tools = sorted(
            chain.outcome.tools,
            key=lambda tool: self._fit((ToolCall(tool["function"]["name"]),)),
            reverse=True,
        )
        by_tool = [
            [*filter(follows, calls_by_copying(tool, words, newest, _CALLS_PER_TOOL))]
            for tool in tools
        ]
        return _in_turns(by_tool)

    async def _try(self, chain: _Chain, call: ToolCall) -> _Chain | None:
        """Make a call in a fork, and return the longer chain if that gives a new result."""
        fork = Driver(await chain.saved.open(), chain.outcome)
        try:
            outcome = await self._step(fork, Message("assistant", tool_calls=(call,)))
            results = [m for m in outcome.messages if m.role == "tool" and not m.is_error]
            if outcome.terminated or outcome.truncated or not results:
                return None
            if any(results[0].content == earlier.content for earlier in chain.results):
                return None
            saved = await self._save(fork)
            return _Chain((*chain.calls, call), (*chain.results, results[0]), outcome, saved)
        finally:
            await fork.close()

    def _plans(self, chain: _Chain) -> Iterator[_Plan]:
        """Yield a plan for each plain value of the last result that the task does not hold."""
        for field, value in _fields(chain.results[-1].content).items():
            is_new = any(word not in self._task_words for word in _words(value))
            if is_new and _PLAIN_VALUE.fullmatch(value):
                yield _Plan(chain.calls, value, field)

    async def _answer_is_paid(self, calls: list[Message], answer: Message) -> bool:
        """Whether the calls earn no penalty, succeed with this answer, and fail without it.

        Where the calls alone succeed, the tools' errors may have given away what to call.
        """
        for reply in calls:
            outcome = await self._step(self._driver, reply)
            if outcome.terminated or outcome.truncated or outcome.reward < 0:
                return False
        saved = await self._save(self._driver)
        if not _is_success(await self._step(self._driver, answer)):
            return False
        fork = Driver(await saved.open(), outcome)
        try:
            return not _is_success(await self._step(fork, _NO_ANSWER))
        finally:
            await fork.close()

    async def _step(self, driver: Driver, reply: Message) -> StepResult:
        began = time.monotonic()
        outcome = await driver.step(reply)
        if self._meter.calls or time.monotonic() - began > _SLOW_SECONDS:
            raise _TooCostly
        return outcome

    def _merit(self, plan: _Plan) -> tuple[int, int]:
        return self._fit(plan.calls, plan.field), -len(plan.calls)

    def _fit(self, calls: tuple[ToolCall, ...], field: str = "") -> int:
        """How many of the task's words occur in the calls or the field, counting repeats."""
        used = Counter(_words(field))
        for call in calls:
            used.update(_words(f"{call.name} {[*call.arguments.values()]}"))
        return (used & self._task_words).total()

    async def _save(self, driver: Driver) -> saving.Saved[Any]:
        self._saved.append(await saving.save(driver.env))
        return self._saved[-1]

    async def _release_all_but(self, chains: list[_Chain]) -> None:
        held, self._saved = self._saved, [chain.saved for chain in chains]
        for saved in held:
            if not any(saved is kept for kept in self._saved):
                await saved.release()


def _in_turns(lists: list[list[Any]]) -> Iterator[Any]:
    """The first item of each list, then the second of each, and so on."""
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*lists)))


def _fields(result: str) -> dict[str, str]:
    """The texts and numbers of a JSON object by name, or any other result whole under no name."""
    try:
        value = json.loads(result)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        return {"": result.strip()}
    return {name: str(each) for name, each in value.items() if type(each) in (str, int, float)}


def _is_success(outcome: StepResult) -> bool:
    """Whether the answer's own step succeeded. What the calls before it earned does not count."""
    if outcome.success is None:
        return outcome.terminated and outcome.reward >= 1
    return outcome.terminated and outcome.success


def _words(text: str) -> list[str]:
    """A text's words in lower case, without what is between them."""
    return re.findall(r"[^\W_]+", text.casefold())
