"""The rollout loop that training and evaluation share.

Every seed is derived from a turn's place in its tree, so timing cannot change a result.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from forkgym.core import protocols, spending
from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import ContextError, EnvError, PolicyError, UsageError
from forkgym.core.messages import Message
from forkgym.core.sampling import Request
from forkgym.core.task import Task, derive_seed
from forkgym.core.tree import Tree, Turn, offered
from forkgym.envs import forking
from forkgym.envs.driver import Driver, Outcome
from forkgym.harness.config import Budgets

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Node:
    tree: Tree
    turn: Turn | None
    seed: int
    saved: forking.Saved[Any] | EnvError | None = None
    """The environment at this point, or why it could not be kept. A root is reset instead."""
    outcome: Outcome | None = None


class Rollouts:
    """Grows one batch of trees. Leaving its context frees the saved nodes."""

    def __init__(
        self,
        begin: Callable[[Task], tuple[forking.AnyEnv, Task | None]],
        policy: protocols.Policy,
        budgets: Budgets,
        seed: int,
        *,
        meta: dict[str, Any] | None = None,
        account: spending.Account | None = None,
    ) -> None:
        self.begin = begin
        """Makes a task's environment, and says what to reset it with."""
        self.policy = policy
        self.budgets = budgets
        self.account = account
        self.saved: list[forking.Saved[Any]] = []
        self._seed = seed
        self._meta = {"sampling": budgets.sampling.model_dump(mode="json"), **(meta or {})}
        self._slots = asyncio.Semaphore(budgets.concurrency)
        self._planted: Counter[tuple[str, str]] = Counter()
        self._branches: Counter[Tree | Turn] = Counter()

    async def __aenter__(self) -> "Rollouts":
        return self

    async def __aexit__(self, *_: object) -> None:
        while self.saved:
            await _tidy(self.saved.pop().release())

    def plant(self, task: Task) -> Node:
        key = (task.id, task.fingerprint)
        self._planted[key] += 1
        seed = derive_seed(self._seed, key, self._planted[key]) % 2**31  # what any `reset` takes
        return Node(Tree(task, meta={**self._meta, "seed": seed}), None, seed)

    def branch(
        self, node: protocols.Node, origin: str = "fork", *, rank: int | None = None
    ) -> AbstractAsyncContextManager["Branch"]:
        """A `rank` plays that very episode, as when the others are stored already."""
        assert isinstance(node, Node)
        if rank is None:
            place = node.turn or node.tree
            # Below the root, rank 0 belongs to the episode that saved the node.
            rank = self._branches[place] + (node.turn is not None)
            self._branches[place] += 1
        return self._run(Branch(self, node, rank, origin if node.turn else "start"))

    @asynccontextmanager
    async def _run(self, branch: "Branch") -> AsyncIterator["Branch"]:
        async with self._slot(branch.meter):
            try:
                await branch.open()
                yield branch
            finally:
                if branch.driver:
                    await _tidy(branch.driver.close())

    @asynccontextmanager
    async def _slot(self, meter: spending.Meter) -> AsyncIterator[None]:
        async with self._slots:
            earlier = spending.meter.get()
            spending.meter.set(meter)
            try:
                yield
            finally:
                spending.meter.set(earlier)

    async def reflect(self, root: Node, prompt: Message, rank: int) -> Turn:
        """A model call outside any episode. It becomes a root that is done only if it failed."""
        request = Request(
            task=root.tree.task,
            prompt=(prompt,),
            sampling=self.budgets.sampling,
            seed=derive_seed(root.seed, rank, "reflection"),
            max_context=self.budgets.max_context,
        )
        async with self._slot(meter := spending.Meter(self.account)):
            try:
                turn = await self.policy.act(request)
            except ContextError:
                turn = Turn(message=Message("assistant"))
            except PolicyError as error:
                turn = Turn(error=str(error))
        turn.kind, turn.origin, turn.rank = "reflection", "start", rank
        turn.prompt, turn.truncated, turn.cost = request.prompt, False, meter.take()
        return root.tree.add(turn)


class Branch:
    def __init__(self, rollouts: Rollouts, node: Node, rank: int, origin: str) -> None:
        self.driver: Driver | None = None
        self.meter = spending.Meter(rollouts.account)
        self._rollouts = rollouts
        self._start = node
        self._place = (rank, origin)
        self._seed = derive_seed(node.seed, rank)
        self._last = node.turn
        self._samples = 0

    @property
    def done(self) -> bool:
        return self._last is not None and self._last.done

    @property
    def last(self) -> Turn:
        assert self._last is not None
        return self._last

    async def open(self) -> None:
        node, rollouts = self._start, self._rollouts
        try:
            if isinstance(node.saved, EnvError):
                raise node.saved
            if node.saved:
                self.driver = Driver(await node.saved.open(self._seed), node.outcome)
            else:
                # A task's episodes start alike, so that they can be compared, and then diverge.
                env, task = rollouts.begin(node.tree.task)
                self.driver = Driver(env)
                await self.driver.reset(node.seed, task)
                forking.reseed(self.driver.env, self._seed)
        except EnvError as error:
            self._add(Turn(parent=self._last, error=str(error)))

    async def sample(
        self, *, prefix: tuple[Turn, int] | None = None, advice: Sequence[Message] = ()
    ) -> Turn:
        _, outcome = self._live()
        parent, budgets = self._last, self._rollouts.budgets
        earlier = parent.lineage() if parent else []
        sampling = budgets.sampling
        left = self._tokens_left(earlier)
        if left is not None and left < sampling.max_tokens:
            sampling = sampling.model_copy(update={"max_tokens": left})
        if prefix and (advice or prefix[0].parent is not parent):
            raise UsageError(
                "A prefix must come from a turn of the same node, and takes no advice."
            )
        self._samples += 1
        request = Request(
            task=self._start.tree.task,
            parent=parent,
            prompt=prefix[0].prompt
            if prefix
            else _joined(() if parent else outcome.messages, advice),
            tools=outcome.tools,
            tools_changed=outcome.tools != offered(parent),
            sampling=sampling,
            seed=derive_seed(self._seed, "sample", self._samples),
            max_context=budgets.max_context,
            prefix=prefix,
        )
        try:
            turn = await self._rollouts.policy.act(request)
        except ContextError as error:
            self._start.tree.meta.setdefault("overflow", str(error))
            turn = Turn(truncated=True, reason="context")
        except PolicyError as error:
            turn = Turn(error=str(error))
        if turn.reason == "turn_tokens" and sampling is not budgets.sampling:
            turn.reason = "episode_tokens"
        turn.parent, turn.prompt = parent, request.prompt
        turn.tools = outcome.tools if request.tools_changed else None
        turn.state_key = turn.next_state_key = outcome.state_key
        return turn

    async def commit(self, turn: Turn) -> None:
        driver, _ = self._live()
        if turn.parent is not self._last:
            raise UsageError("A branch can only commit a turn that was sampled where it stands.")
        # A cut-off reply is neither a call nor an answer, so the environment never sees it.
        if turn.message and not turn.done:
            try:
                outcome = await driver.step(turn.message)
            except EnvError as error:
                turn.error = str(error)
            else:
                turn.observation, turn.next_state_key = outcome.messages, outcome.state_key
                turn.reward, turn.rewards = outcome.reward, outcome.rewards
                turn.terminated, turn.truncated = outcome.terminated, outcome.truncated
                turn.success, turn.details = outcome.success, outcome.details
                turn.reason = outcome.reason or ("environment" if outcome.truncated else None)
        if not turn.done and (budget := self._spent(turn.lineage())):
            turn.truncated, turn.reason = True, budget
        self._add(turn)

    async def save(self) -> Node:
        driver, outcome = self._live()
        if self._last is self._start.turn:
            return self._start
        assert self._last is not None
        seed = derive_seed(self._seed, "node", len(self._last.lineage()))
        try:
            self._rollouts.saved.append(saved := await forking.save(driver.env))
        except EnvError as error:
            return Node(self._start.tree, self._last, seed, error)
        return Node(self._start.tree, self._last, seed, saved, outcome)

    async def finish(self, *, save: bool = False) -> list[protocols.Node]:
        nodes: list[protocols.Node] = []
        while not self.done:
            await self.commit(await self.sample())
            if save and not self.done:
                nodes.append(await self.save())
        return nodes

    def _live(self) -> tuple[Driver, Outcome]:
        if self.done or not self.driver or not self.driver.last:
            raise UsageError("The branch's episode has ended. Check `done` first.")
        return self.driver, self.driver.last

    def _add(self, turn: Turn) -> None:
        if self._last is self._start.turn:
            turn.rank, turn.origin = self._place
        turn.cost = self.meter.take()
        self._last = self._start.tree.add(turn)

    def _tokens_left(self, turns: list[Turn]) -> int | None:
        budget = self._rollouts.budgets.max_episode_tokens
        return budget and budget - sum(turn.reused + turn.sampled_tokens for turn in turns)

    def _spent(self, turns: list[Turn]) -> str | None:
        """The budget that these turns have used up, if any."""
        if len(turns) >= self._rollouts.budgets.max_turns:
            return "max_turns"
        left = self._tokens_left(turns)
        return "episode_tokens" if left is not None and left <= 0 else None


def _joined(opening: Sequence[Message], advice: Sequence[Message]) -> tuple[Message, ...]:
    """Some chat templates refuse two messages of the user in a row."""
    if not (opening and advice and opening[-1].role == advice[0].role == "user"):
        return (*opening, *advice)
    both = Message("user", f"{opening[-1].content}\n\n{advice[0].content}")
    return (*opening[:-1], both, *advice[1:])


async def _tidy(closing: Any) -> None:
    """A failure to close does not undo an episode that was played."""
    try:
        await uninterrupted(closing)
    except EnvError as error:
        log.warning("An environment did not close: %s", error)
