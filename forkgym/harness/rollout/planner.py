"""Look for a task's solution with forks of the environment alone, and no model.

Many tool tasks only pass values on: from the task to a call, and from a result to the next call or
to the answer. Such replies are few enough to try, and a fork costs far less than a model's reply.
"""

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from forkgym.agents.copied_calls import calls_by_copying, phrases
from forkgym.core.errors import EnvError
from forkgym.core.llm_client.spending import Meter
from forkgym.core.messages import Message
from forkgym.core.task import digest
from forkgym.envs.driver import Driver, StepResult
from forkgym.envs.forking import saving

_MOST_TURNS = 6
_MOST_STATES = 16
_CALLS_PER_TOOL = 12
_MOST_ANSWERS = 24
_LONGEST_ANSWER = 200
"""The most characters of a result that is tried whole as the answer."""


@dataclass(frozen=True)
class _Plan:
    """The replies that lead from the start to some state, and what the environment made of each."""

    replies: tuple[Message, ...] = ()
    outcomes: tuple[StepResult, ...] = ()

    @property
    def reward(self) -> float:
        return round(sum(outcome.reward for outcome in self.outcomes), 9)

    @property
    def is_solved(self) -> bool:
        """Whether it ends in a success, as `Episode.solved` defines that."""
        last = self.outcomes[-1]
        return last.terminated and (self.reward >= 1 if last.success is None else last.success)

    @property
    def results(self) -> list[Message]:
        """The results of its calls that worked, with the latest first."""
        return [result for outcome in reversed(self.outcomes) for result in _results(outcome)]

    @property
    def steps(self) -> list[Hashable]:
        """For each turn, a key for its calls together with their results."""
        return [
            digest([(call.name, call.arguments) for call in reply.tool_calls], _seen(outcome))
            for reply, outcome in zip(self.replies, self.outcomes, strict=True)
        ]


_State = tuple[_Plan, saving.Saved[Any]]


class Planner:
    """One task's breadth-first search over replies that copy their values from the conversation.

    A short plan may succeed by chance, as when another look-up happens to give the same answer. So
    the search goes on after a success, and prefers the plan that accounts for the most words of the
    task (policy shaping, Misra et al., 2018).
    """

    def __init__(self, driver: Driver, meter: Meter) -> None:
        """`driver` has just been reset. `meter` is charged with its environment's model calls."""
        assert driver.last is not None
        self._env, self._opening, self._meter = driver.env, driver.last, meter
        self._task = self._opening.messages[-1].content
        self._stack = AsyncExitStack()
        self._successes: list[_Plan] = []
        self._seen_states: set[Hashable] = set()
        self._first_to_see: dict[Hashable, _Plan] = {}
        """For each result, the first plan that got it. Others that do have learnt nothing new."""

    async def plan(self, tries: int, max_turns: int) -> list[Message]:
        """Step forks with at most `tries` replies, and return the best success's replies, if any.

        It gives up at once if the environment has an outage, or calls a model as a judge or a user.
        """
        async with self._stack:
            try:
                await self._search(tries, min(max_turns, _MOST_TURNS))
            except EnvError:
                return []
        # Where one call succeeds, trying them all has only read off the answer.
        if not self._successes or any(len(plan.replies) == 1 for plan in self._successes):
            return []
        best = max(self._successes, key=lambda p: (p.reward, self._fit(p), -len(p.replies)))
        return list(best.replies)

    async def _search(self, tries: int, turns: int) -> None:
        frontier = [(_Plan(), await self._saved(self._env))]
        for turns_left in range(turns, 0, -1):
            chosen = self._likeliest_first(frontier)[: tries // turns_left]
            tries -= len(chosen)
            frontier = []
            for state, reply in chosen:
                if self._meter.calls:
                    return
                if reached := await self._try(state, reply, goes_on=turns_left > 1):
                    frontier.append(reached)

    def _likeliest_first(self, frontier: list[_State]) -> list[tuple[_State, Message]]:
        """The best states' replies, by the product of the state's rank and the reply's."""

        def promise(state: _State) -> tuple[bool, int, int]:
            plan, _ = state
            if not plan.replies:
                return True, 0, 0
            is_new = self._first_to_see[_seen(plan.outcomes[-1])] is plan
            return is_new, self._follow_ups(plan), self._fit(plan)

        ranked = []
        best = sorted(frontier, key=promise, reverse=True)[:_MOST_STATES]
        for state_rank, state in enumerate(best, 1):
            for reply_rank, reply in enumerate(self._replies(state[0]), 1):
                ranked.append((state_rank * reply_rank, state, reply))
        ranked.sort(key=lambda entry: entry[0])
        return [(state, reply) for _, state, reply in ranked]

    def _replies(self, plan: _Plan) -> Iterator[Message]:
        """Yield an answer and a call of each tool in turn, with the likeliest values first."""
        latest = plan.outcomes[-1] if plan.outcomes else self._opening
        newest = _results(latest) if plan.outcomes else []  # the opening may hold worked examples
        texts = [result.content.strip() for result in newest]
        learnt = self._without_echoes(phrases(texts))
        short = self._without_echoes([text for text in texts if 0 < len(text) <= _LONGEST_ANSWER])
        answers = [*dict.fromkeys(short + learnt)][:_MOST_ANSWERS]
        kinds = [[Message("assistant", answer) for answer in answers]]

        called = {call.name for reply in plan.replies for call in reply.tool_calls}
        known = learnt + phrases([self._task, *(result.content for result in plan.results)])
        for tool in latest.tools:
            # A tool is called again only to follow up a result, or plans would be padded.
            sources = (
                (learnt, newest) if tool["function"]["name"] in called else (known, plan.results)
            )
            calls = calls_by_copying(tool, *sources, _CALLS_PER_TOOL)
            kinds.append([Message("assistant", tool_calls=(call,)) for call in calls])
        for replies in itertools.zip_longest(*kinds):
            yield from filter(None, replies)

    def _without_echoes(self, found: list[str]) -> list[str]:
        return [phrase for phrase in found if not _is_an_echo(phrase, self._task)]

    async def _try(self, state: _State, reply: Message, *, goes_on: bool) -> _State | None:
        """Play a reply in a fork. Returns the state after it, if the search is to go on there."""
        before, saved = state
        driver = Driver(
            await saved.open(), before.outcomes[-1] if before.outcomes else self._opening
        )
        try:
            outcome = await driver.step(reply)
            plan = _Plan((*before.replies, reply), (*before.outcomes, outcome))
            if plan.is_solved:
                self._successes.append(plan)
            if goes_on and self._is_progress(plan):
                return plan, await self._saved(driver.env)
            return None
        finally:
            await driver.close()

    def _is_progress(self, plan: _Plan) -> bool:
        """Whether a plan's last call worked, and led to a state that no other plan has reached."""
        outcome = plan.outcomes[-1]
        if outcome.terminated or outcome.truncated or not _results(outcome):
            return False
        *earlier, step = plan.steps
        state = (outcome.state_key, step)
        if step in earlier or state in self._seen_states:
            return False
        self._seen_states.add(state)
        self._first_to_see.setdefault(_seen(outcome), plan)
        return True

    def _follow_ups(self, plan: _Plan) -> int:
        """How many of a plan's calls have a value that is not from the task."""
        values = ([*call.arguments.values()] for reply in plan.replies for call in reply.tool_calls)
        return sum(any(not _is_an_echo(str(value), self._task) for value in own) for own in values)

    def _fit(self, plan: _Plan) -> int:
        """How many of the task's words occur in a plan's calls, each as often as in both."""
        used: Counter[str] = Counter()
        for reply in plan.replies:
            for call in reply.tool_calls:
                used.update(_words(f"{call.name} {[*call.arguments.values()]}"))
        return (used & Counter(_words(self._task))).total()

    async def _saved(self, env: Any) -> saving.Saved[Any]:
        saved = await saving.save(env)
        self._stack.push_async_callback(saved.release)
        return saved


def _results(outcome: StepResult) -> list[Message]:
    """A step's tool results, without the errors."""
    return [m for m in outcome.messages if m.role == "tool" and not m.is_error]


def _seen(outcome: StepResult) -> tuple[str, ...]:
    return tuple(message.content for message in outcome.messages)


def _words(text: str) -> list[str]:
    """A text's words in lower case, without what is between them."""
    return re.findall(r"[^\W_]+", text.casefold())


def _is_an_echo(phrase: str, task: str) -> bool:
    """Whether a phrase of a result stands in the task already.

    As an answer it needs no call. If right, it was found by trying, and would teach guessing.
    """
    wanted, given = (" ".join(_words(text)) for text in (phrase, task))
    return f" {wanted} " in f" {given} "
