"""The rollout loop that training and evaluation share.

Every seed is derived from a turn's place in its tree, so timing cannot change a result.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from forkgym.agents.memory import Memory
from forkgym.agents.token_policy import TokenPolicy
from forkgym.core import protocols
from forkgym.core.concurrency import uninterrupted
from forkgym.core.episode_clock import doing, timing
from forkgym.core.errors import ContextError, EnvError, PolicyError, UsageError
from forkgym.core.llm_client import spending
from forkgym.core.messages import Message
from forkgym.core.peers import PeerEpisode
from forkgym.core.sampling import Request, affinity
from forkgym.core.task import Task, derive_seed
from forkgym.core.tree import Episode, Tree, Turn, acts
from forkgym.harness.config.schema import Budgets
from forkgym.harness.rollout.branch import Begin, Branch, Node, RolloutContext
from forkgym.harness.rollout.conclude import conclusion, detached
from forkgym.harness.rollout.guides import Guide
from forkgym.harness.rollout.planner import Planner
from forkgym.harness.rollout.stored_guide import StoredGuide
from forkgym.harness.rollout.token_budget import TokenBudget, TokenUsage
from forkgym.harness.rollout.unadvised import copy_without_advice

if TYPE_CHECKING:
    from forkgym.harness.rollout.capture.branch import Agent

log = logging.getLogger(__name__)

_REPEAT_RANK, _PLAN_RANK = -1, -2
_FIRST_CONCLUSION_RANK = -100


class Rollouts:
    """Grows one batch of trees. Leaving its context frees the saved nodes."""

    def __init__(
        self,
        begin: Begin,
        policy: protocols.Policy,
        budgets: Budgets,
        seed: int,
        *,
        agent: "Agent | None" = None,
        meta: dict[str, Any] | None = None,
        slots: asyncio.Semaphore | None = None,
        usage: TokenUsage | None = None,
        account: spending.Account | None = None,
        tokens_per_task: int | None = None,
        label_calls: bool = False,
        vocabulary: protocols.Vocabulary | None = None,
        spare_tasks: Callable[[int, int], list[Task]] | None = None,
        demonstrate: Callable[[int, bool, str | None], Awaitable[list[Tree]]] | None = None,
        guide: Guide | None = None,
        stored: Callable[[Task], list[Tree]] | None = None,
        forks_cheaply: bool = False,
        timed: bool = False,
    ) -> None:
        self.policy = policy
        self.budgets = budgets
        self.memory = memory_for(policy, budgets)
        self.account = account
        self.usage = usage or TokenUsage()
        self._context = RolloutContext(
            begin, policy, budgets, self.memory, self.usage, account, label_calls, guide
        )
        self.has_guide = guide is not None
        self.forks_cheaply = forks_cheaply
        self.settings = {"budgets": budgets, "seed": seed, "meta": meta}
        """The arguments from which a Ray worker makes an equal `Rollouts`."""
        self.settings |= {"tokens_per_task": tokens_per_task, "label_calls": label_calls}
        self.settings |= {"forks_cheaply": forks_cheaply, "timed": timed}
        self._timed = timed
        self._stored = stored
        self._agent = agent
        self._seed = seed
        self._meta = {"sampling": budgets.sampling.model_dump(mode="json"), **(meta or {})}
        self._slots = slots or asyncio.Semaphore(budgets.concurrency)
        self._planted: Counter[tuple[str, str]] = Counter()
        self._branches: Counter[Tree | Turn] = Counter()
        self._tokens_per_task = tokens_per_task
        # An evaluation is one batch, so a tree that has been stored must not stay alive here.
        self._token_budgets: WeakKeyDictionary[Tree, TokenBudget] = WeakKeyDictionary()
        self._vocabulary = vocabulary
        self._spare_tasks = spare_tasks
        self._spares_taken = 0
        self._demonstrate = demonstrate

    async def __aenter__(self) -> "Rollouts":
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._context.saved:
            await _tidy(self._context.saved.pop().release())

    @property
    def vocabulary(self) -> protocols.Vocabulary:
        if self._vocabulary is None:
            raise UsageError("The growth rule reads tokens, which this policy does not give.")
        return self._vocabulary

    def stored(self, task: Task) -> list[Tree]:
        if self._stored is None:
            raise UsageError('To read earlier trees, a rule must list "store" in its `needs`.')
        return self._stored(task)

    def peer_group(self, task: Task) -> list[PeerEpisode]:
        guide = self._context.guide
        return guide.group(task) if isinstance(guide, StoredGuide) else []

    async def repeats(self, root: protocols.Node, episode: Episode) -> bool:
        async with self._branch_apart(root, _REPEAT_RANK) as branch:
            try:
                return branch.done or await branch.repeats(episode)
            except EnvError:
                return True  # an outage is no sign of luck
            finally:
                episode.last.cost += branch.meter.take()

    async def plan(self, root: protocols.Node) -> list[Message]:
        async with self._branch_apart(root, _PLAN_RANK) as branch:
            if branch.done or branch.driver is None:
                return []
            planner = Planner(branch.driver, branch.meter)
            with doing("tools"):
                return await planner.plan(self.budgets.max_turns)

    async def conclude(
        self, node: protocols.Node, instruction: str, *, number: int = 0
    ) -> float | None:
        assert isinstance(node, Node)
        if self._agent:
            raise UsageError("An agent runs its own loop, so it cannot be told to answer now.")
        branch = Branch(self._context, detached(node), _FIRST_CONCLUSION_RANK - number, "conclude")
        async with self._run(branch, node.tree, self.budgets.turn_tokens):
            return await conclusion(branch, node, instruction)

    def _branch_apart(self, root: protocols.Node, rank: int) -> AbstractAsyncContextManager[Branch]:
        """A branch in a tree of its own. A negative rank, which no episode has, gives new luck."""
        apart = Node(Tree(root.tree.task, meta=dict(root.tree.meta)), None, root.seed)
        return self.branch(apart, rank=rank)

    def more_tasks(self, count: int) -> list[Task]:
        if self._spare_tasks is None:
            raise UsageError("Only training has more tasks to draw.")
        self._spares_taken += count
        return self._spare_tasks(self._spares_taken - count, self._spares_taken)

    async def demonstrations(
        self, count: int, *, failed: bool = False, cue: str | None = None
    ) -> list[Tree]:
        if self._demonstrate is None:
            raise UsageError("To draw demonstrations, a part must list them in its `needs`.")
        trees = await self._demonstrate(count, failed, cue or self.budgets.cue)
        for tree in trees:
            tree.meta = self._meta | tree.meta | {"demonstration": True}
        return trees

    def plant(self, task: Task) -> Node:
        key = (task.id, task.fingerprint)
        self._planted[key] += 1
        seed = derive_seed(self._seed, key, self._planted[key]) % 2**31  # what any `reset` takes
        return Node(Tree(task, meta={**self._meta, "seed": seed}), None, seed)

    def branch(
        self,
        node: protocols.Node,
        origin: str | None = None,
        *,
        blind: bool = False,
        tries: int = 1,
        rank: int | None = None,
    ) -> AbstractAsyncContextManager[Branch]:
        """Open an episode that goes on from a node, as `protocols.Rollouts.branch` describes.

        `rank` is the episode's number among the node's branches, by default the next one. Giving it
        plays that very episode, as when the others are stored already.
        """
        assert isinstance(node, Node)
        rank = self._next_rank(node) if rank is None else rank
        if not origin:
            origin = "fork" if node.turn else "start"
        place = (self._context, node, rank, origin, blind)
        branch = self._agent.branch(*place) if self._agent else Branch(*place)
        return self._run(branch, node.tree, self._most_tokens(node, tries))

    def _most_tokens(self, node: Node, tries: int) -> int:
        """The most tokens that an episode from this node can sample, with `tries` for each turn."""
        budgets = self.budgets
        earlier = node.turn.lineage() if node.turn else []
        turns_left = budgets.max_turns - len(acts(earlier))
        per_try = turns_left * budgets.turn_tokens
        kept = per_try
        if budgets.max_episode_tokens:
            kept = min(kept, budgets.max_episode_tokens)
        # A discarded reply is not held to the episode's limit.
        return kept + (tries - 1) * per_try

    def _next_rank(self, node: Node) -> int:
        point = node.turn or node.tree
        earlier = self._branches[point]
        self._branches[point] += 1
        if node.turn is None:
            return earlier
        # Below the root, rank 0 belongs to the episode that saved the node.
        return earlier + 1

    def _budget_of(self, tree: Tree) -> TokenBudget:
        return self._token_budgets.setdefault(tree, TokenBudget(self._tokens_per_task))

    @asynccontextmanager
    async def _run(self, branch: Branch, tree: Tree, most: int) -> AsyncIterator[Branch]:
        async with self._budget_of(tree).claim(most) as claim:
            if not claim.granted:
                branch.refused = True
                _count(tree, "unplayed", 1)
                yield branch
                return
            async with self._slot(branch.meter, tree):
                try:
                    with doing("tools"):
                        await branch.open()
                    yield branch
                finally:
                    claim.tokens = branch.sampled_tokens
                    _count(tree, "discarded_tokens", branch.discarded_tokens)
                    if branch.driver:
                        with doing("tools"):
                            await _tidy(branch.driver.close())

    @asynccontextmanager
    async def _slot(self, meter: spending.Meter, tree: Tree) -> AsyncIterator[None]:
        with timing(self.usage.times) if self._timed else nullcontext():
            with doing("waiting_for_slot"):
                await self._slots.acquire()
            affinity.set(tree.meta.get("seed", 0))
            earlier = spending.meter.get()
            spending.meter.set(meter)
            try:
                yield
            finally:
                spending.meter.set(earlier)
                self._slots.release()

    async def reflect(
        self,
        root: protocols.Node,
        prompt: Message,
        *,
        max_tokens: int | None = None,
        rank: int | None = None,
    ) -> Turn | None:
        """Make a model call outside any episode; None once the tree has spent its tokens.

        The call is stored as a root turn of the tree, which is `done` only if the call failed.
        """
        assert isinstance(root, Node)
        if root.turn:
            raise UsageError("A reflection belongs to no episode, so it takes the tree's root.")
        rank = self._next_rank(root) if rank is None else rank
        sampling = self.budgets.sampling
        request = Request(
            task=root.tree.task,
            prompt=(prompt,),
            sampling=sampling.model_copy(update={"max_tokens": max_tokens or sampling.max_tokens}),
            seed=derive_seed(root.seed, rank, "reflection"),
            max_context=self.budgets.max_context,
        )
        async with self._budget_of(root.tree).claim(request.sampling.max_tokens) as claim:
            if not claim.granted:
                return None
            meter = spending.Meter(self.account)
            async with self._slot(meter, root.tree):
                try:
                    with doing("sampling"):
                        turn = await self.policy.act(request)
                except ContextError:
                    turn = Turn(message=Message("assistant"))
                except PolicyError as error:
                    turn = Turn(error=str(error))
            claim.tokens = turn.sampled_tokens
            self.usage.add(turn.sampled_tokens, turn.versions)
        turn.kind, turn.origin, turn.rank = "reflection", "start", rank
        turn.prompt, turn.truncated, turn.cost = request.prompt, False, meter.take()
        return root.tree.add(turn)

    def add_unadvised(
        self, tree: Tree, episode: Episode, sibling: Turn, *, replace: bool = True
    ) -> Episode:
        rank = self._next_rank(Node(tree, sibling.parent, 0))
        return copy_without_advice(tree, episode, sibling, rank, self.memory, replace=replace)


def memory_for(policy: protocols.Policy, budgets: Budgets) -> Memory:
    """The `Memory` that applies the context strategy, within the policy's context length."""
    context = budgets.context
    limits = [budgets.max_context]
    renderer = None
    if isinstance(policy, TokenPolicy):
        limits.append(policy.sampler.max_context)
        renderer = policy.renderer
    limit = min(filter(None, limits), default=None)
    try:
        budgets.check_room(limit)
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    longest = context.longest(limit, budgets.sampling.max_tokens)
    if context.summarises and not (longest or context.every):
        raise UsageError(
            "The model's context length is not known here, so no summary would ever be due. Set "
            "max_context, context.tokens or context.every."
        )
    return Memory(context, renderer, longest)


def _count(tree: Tree, name: str, amount: int) -> None:
    if amount:
        tree.meta[name] = tree.meta.get(name, 0) + amount


async def _tidy(closing: Any) -> None:
    """Await an environment's closing. A failure only warns, since the episode was played."""
    try:
        await uninterrupted(closing)
    except EnvError as error:
        log.warning("An environment did not close: %s", error)
