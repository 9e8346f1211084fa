"""One episode in progress, and the saved points from which other episodes can fork."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from forkgym.agents.memory import Memory, as_summary
from forkgym.agents.schema_guide import made_up_replies
from forkgym.core import protocols
from forkgym.core.episode_clock import doing
from forkgym.core.errors import ContextError, EnvError, PolicyError, UsageError
from forkgym.core.llm_client import spending
from forkgym.core.messages import Message, ToolSchema, joined
from forkgym.core.sampling import Request
from forkgym.core.task import Task, derive_seed
from forkgym.core.tree import (
    CRASHES,
    CUT_OFF,
    GUIDED,
    INEXACT_FORK,
    STORED,
    Episode,
    Tree,
    Turn,
    acts,
    offered,
    stored,
)
from forkgym.envs import user_words
from forkgym.envs.driver import Driver, StepResult
from forkgym.envs.forking import saving
from forkgym.envs.forking.copying import AnyEnv
from forkgym.envs.forking.seeds import reseed
from forkgym.harness.config.schema import Budgets
from forkgym.harness.rollout.guides import Guide
from forkgym.harness.rollout.seeds import branch_seed, node_seed
from forkgym.harness.rollout.stored_turns import unplayed_copy
from forkgym.harness.rollout.token_budget import TokenUsage

Begin = Callable[[Task], Awaitable[tuple[AnyEnv, Task | None]]]
"""Makes a task's environment, and says what to reset it with."""


@dataclass(frozen=True)
class RolloutContext:
    """What all episodes of one batch have in common."""

    begin: Begin
    policy: protocols.Policy
    budgets: Budgets
    memory: Memory
    """Decides what the model sees of an episode that has grown long."""
    usage: TokenUsage
    account: spending.Account | None
    """Where the cost of paid calls is charged."""
    label_calls: bool
    """Whether turns note which of their tokens belong to tool calls."""
    guide: Guide | None = None
    saved: list[saving.Saved[Any]] = field(default_factory=list)
    """The environments that were kept for forks. They are released when the batch ends."""


@dataclass(eq=False)
class Node:
    """A point of an episode from which branches can go on: a tree's root, or a saved turn."""

    tree: Tree
    turn: Turn | None
    seed: int
    saved: saving.Saved[Any] | EnvError | None = None
    """The environment at this point, or why it could not be kept. A root is reset instead."""
    outcome: StepResult | None = None
    live: Driver | None = None
    """In place of `saved`: an environment that stands at this point, for one branch to take."""
    user_words: Sequence[dict[str, Any]] = ()
    """What a simulated user said when `live` was reset, if this is a root."""


class Branch:
    """One episode in progress, with its own live environment.

    `open` resets or restores the environment. `sample` then asks the policy for a turn, and
    `commit` steps the environment with it and adds it to the tree, until the episode is `done`.
    """

    def __init__(
        self, context: RolloutContext, node: Node, rank: int, origin: str, blind: bool = False
    ) -> None:
        self.driver: Driver | None = None
        self.meter = spending.Meter(context.account)
        self.last = node.turn
        self.refused = False
        """Whether the tree's token budget was spent already, so that this episode is not played."""
        self.sampled_tokens = 0
        self.discarded_tokens = 0
        """The sampled tokens that are in no committed turn."""
        self._context = context
        self._start = node
        self._place = (rank, origin, blind)
        self._seed = branch_seed(node.seed, rank)
        self._samples = 0
        self._user_words = user_words.UserWords()
        # Kept up turn by turn, so that a turn's cost does not grow with the episode.
        self._said, self._tools = Turn(parent=node.turn).seen(), offered(node.turn)
        earlier = node.turn.lineage() if node.turn else []
        self._acts = len(acts(earlier))
        self._written = sum(turn.reused + turn.sampled_tokens for turn in earlier)

    @property
    def done(self) -> bool:
        return self.refused or (self.last is not None and self.last.done)

    async def open(self) -> None:
        """Reset a new environment, or restore the node's saved one. A failure ends the episode."""
        node, context = self._start, self._context
        try:
            if isinstance(node.saved, EnvError):
                raise node.saved
            if node.live:
                self.driver, node.live = node.live, None
                self._user_words.replies += node.user_words
                reseed(self.driver.env, self._seed)
            elif node.saved:
                self.driver = Driver(await node.saved.open(self._seed), node.outcome)
            else:
                # A task's episodes start alike, so that they can be compared, and then diverge.
                env, task = await context.begin(node.tree.task)
                self.driver = Driver(env)
                with self._user_words.in_use():
                    await self.driver.reset(node.seed, task)
                reseed(self.driver.env, self._seed)
        except EnvError as error:
            self._add(Turn(parent=self.last, error=str(error)))

    async def sample(
        self,
        *,
        prefix: tuple[Turn, int] | None = None,
        advice: Sequence[Message] = (),
        forced: str = "",
        cue: str | None = None,
        reply: Message | None = None,
        like: Turn | None = None,
    ) -> Turn:
        """See `protocols.Branch.sample`. `like` is a sibling whose prompt and history are kept."""
        _, outcome = self._live()
        parent, budgets, memory = self.last, self._context.budgets, self._context.memory
        sibling = prefix[0] if prefix else like
        if sibling is not None and (advice or sibling.parent is not parent):
            raise UsageError(
                "A prefix must come from a turn of the same node, and takes no advice."
            )
        cue = self._cue_for(cue, sibling)
        if sibling is not None:
            asked = sibling
        else:
            opening = () if parent else outcome.messages
            prompt = cued(joined(opening, advice), cue)
            asked = Turn(parent=parent, prompt=prompt, tools=outcome.tools)
            # Advice and given text are meant for an action, so a summary that is due waits.
            if advice or forced or reply:
                memory.recall(asked)
            else:
                memory.prepare(asked)
        is_summary = asked.kind == "summary"
        sampling = budgets.summary_sampling if is_summary else budgets.sampling
        most = sampling.max_tokens
        left = self._tokens_left()
        room = most if left is None else min(most, left)
        if room < most:
            sampling = sampling.model_copy(update={"max_tokens": room})
        self._samples += 1
        request = Request(
            task=self._start.tree.task,
            parent=parent,
            prompt=asked.prompt,
            history=asked.history,
            earlier=self._said if asked.history is None else None,
            earlier_tools=self._tools,
            tools=outcome.tools,
            sampling=sampling,
            seed=derive_seed(self._seed, "sample", self._samples),
            max_context=budgets.max_context,
            prefix=prefix,
            forced=forced,
            reply=reply,
            label_calls=self._context.label_calls,
        )
        turn = await self._ask(request)
        if turn.reason == "turn_tokens" and room < most:
            turn.reason = "episode_tokens"
        if is_summary:
            as_summary(turn)
        self.discarded_tokens += turn.sampled_tokens
        if cue:
            turn.marks["cue"] = cue
        turn.state_key = turn.next_state_key = memory.state_key(turn, outcome.state_key)
        return turn

    async def suggest(self, source: protocols.Source) -> list[Message]:
        _, outcome = self._live()
        context, parent = self._context, self.last
        self._samples += 1
        request = Request(
            task=self._start.tree.task,
            parent=parent,
            prompt=() if parent else outcome.messages,
            tools=outcome.tools,
            sampling=context.budgets.sampling,
            seed=derive_seed(self._seed, "suggest", self._samples),
            max_context=context.budgets.max_context,
        )
        if source == "schemas":
            renderer = context.memory.renderer
            return await made_up_replies(request, self._probe, renderer) if renderer else []
        if context.guide is None:
            return []
        # A guide reads the whole episode, whatever the policy remembers of it.
        said = parent.conversation() if parent else []
        try:
            with doing("sampling"):
                reply = await context.guide(replace(request, earlier=said))
        except PolicyError as error:
            self._start.tree.meta["guide_error"] = str(error)
            return []
        return [reply] if reply else []

    async def _probe(self, request: Request) -> Turn:
        """Sample a turn that will never be played."""
        turn = request.blank()
        self._context.memory.recall(turn)
        turn = await self._ask(replace(request, history=turn.history))
        self.discarded_tokens += turn.sampled_tokens
        return turn

    async def take(self, reply: Message, source: str) -> Turn | None:
        if self._context.memory.renderer is None:
            raise UsageError("A given reply is written in tokens, which this policy does not give.")
        turn = await self.sample(reply=reply)
        if turn.message is None:
            if source == "guide":
                self._start.tree.meta["guide_error"] = (
                    "Its reply is over sampling.max_tokens or the context, or cannot be written in "
                    "the model's call syntax."
                )
            return None
        # A hosted guide needs this back when it is asked for the episode's next reply.
        turn.message = replace(turn.message, provider_data=reply.provider_data)
        turn.marks[GUIDED] = source
        await self.commit(turn)
        return turn

    async def replay(self, turns: Sequence[Turn]) -> int:
        if self.done or not turns:
            return 0
        if self.last is not None or turns[0].parent is not None:
            raise UsageError("A stored episode can be played again only from its start.")
        _, outcome = self._live()
        if turns[0].prompt != cued(joined(outcome.messages, ()), self._context.budgets.cue):
            return 0
        copies: dict[Turn | None, Turn | None] = {None: None}
        tools: list[ToolSchema] = []
        for earlier in turns:
            _, outcome = self._live()
            tools = tools if earlier.tools is None else earlier.tools
            if tools != outcome.tools or earlier.reason in CUT_OFF:
                break
            turn = copies[earlier] = unplayed_copy(earlier, copies)
            key = self._context.memory.state_key(turn, outcome.state_key)
            turn.state_key = turn.next_state_key = key
            self._place = (self._place[0], STORED, False)
            self._written += turn.action_length
            await self.commit(turn)
            # After another answer, the next stored turn would be from another context.
            if self.done or turn.observation != earlier.observation:
                break
        return len(copies) - 1

    async def repeats(self, episode: Episode) -> bool:
        """Step the environment with an episode's replies, and say whether all goes as it did."""
        driver, _ = self._live()
        for turn in acts(episode.turns):
            assert turn.message is not None
            if turn.reason in CUT_OFF and not turn.observation:
                break  # the environment never saw this reply
            outcome = await driver.step(turn.message)
            now = (outcome.messages, outcome.reward, outcome.terminated)
            if now != (turn.observation, turn.reward, turn.terminated):
                return False
            if outcome.truncated:
                return turn is episode.last
        return True

    def _cue_for(self, requested: str | None, sibling: Turn | None) -> str | None:
        """Only an episode's first turn has a cue. A fork inside a reply keeps its sibling's."""
        if self.last is not None:
            return None
        if sibling is not None:
            return sibling.marks.get("cue")
        return requested or self._context.budgets.cue

    async def _ask(self, request: Request) -> Turn:
        try:
            with doing("sampling"):
                turn = await self._context.policy.act(request)
        except ContextError as error:
            meta = self._start.tree.meta  # keeps the smallest message, whichever came first
            meta["overflow"] = min(meta.get("overflow", str(error)), str(error))
            turn = Turn(truncated=True, reason="context")
        except PolicyError as error:
            turn = Turn(error=str(error))
        self.sampled_tokens += turn.sampled_tokens
        self._context.usage.add(turn.sampled_tokens, stored(turn, "versions"))
        return request.place(turn)

    async def commit(self, turn: Turn) -> None:
        driver, _ = self._live()
        if turn.parent is not self.last:
            raise UsageError("A branch can only commit a turn that was sampled where it stands.")
        siblings = self.last.children if self.last else self._start.tree.roots
        _take_over_discarded_tokens(turn, siblings)
        self.discarded_tokens -= turn.sampled_tokens
        # A cut-off reply is neither a call nor an answer, so by default it is not played.
        is_graded_anyway = self._context.budgets.grade_cut_off and is_cut_off_text(turn)
        if turn.message and (not turn.done or is_graded_anyway) and turn.kind != "summary":
            try:
                with self._user_words.in_use():
                    outcome = await driver.step(turn.message)
            except EnvError as error:
                turn.error = str(error)
            else:
                record_step(turn, outcome)
                if INEXACT_FORK in turn.details:
                    turn.dropped = INEXACT_FORK
        said = filter(None, (*turn.prompt, turn.message, *turn.observation))
        before = self._said if turn.history is None else turn.history
        self._said = [*before, *said]
        if turn.tools is not None:
            self._tools = turn.tools
        self._acts += len(acts([turn]))
        self._written += turn.reused + turn.sampled_tokens
        if not turn.done and (budget := self._spent()):
            turn.truncated, turn.reason = True, budget
        self._add(turn)

    async def save(self) -> Node:
        driver, outcome = self._live()
        if self.last is self._start.turn:
            return self._start
        assert self.last is not None
        seed = node_seed(self._seed, len(self.last.lineage()))
        try:
            with doing("tools"):
                saved = await saving.save(driver.env)
            self._context.saved.append(saved)
        except EnvError as error:
            return Node(self._start.tree, self.last, seed, error)
        return Node(self._start.tree, self.last, seed, saved, outcome)

    async def finish(self, *, save: bool = False) -> list[protocols.Node]:
        nodes: list[protocols.Node] = []
        while not self.done:
            await self.commit(await self.sample())
            if save and not self.done:
                nodes.append(await self.save())
        return nodes

    def _live(self) -> tuple[Driver, StepResult]:
        if self.done or not self.driver or not self.driver.last:
            raise UsageError("The branch's episode has ended. Check `done` first.")
        return self.driver, self.driver.last

    def _add(self, turn: Turn) -> None:
        if self.last is self._start.turn:
            turn.rank, turn.origin, turn.blind = self._place
        if turn.parent and turn.state_key:  # only now is it known what the model remembers
            turn.parent.next_state_key = turn.state_key
        turn.cost = self.meter.take()
        if self._user_words.replies:
            turn.marks[user_words.MARK] = self._user_words.replies
            self._user_words = user_words.UserWords()
        self.last = self._start.tree.add(turn)

    def _tokens_left(self) -> int | None:
        budget = self._context.budgets.max_episode_tokens
        if budget is None:
            return None
        return budget - self._written

    def _spent(self) -> str | None:
        """The name of the budget that the episode has used up, if any."""
        if self._acts >= self._context.budgets.max_turns:
            return "max_turns"
        left = self._tokens_left()
        return "episode_tokens" if left is not None and left <= 0 else None


def is_cut_off_text(turn: Turn) -> bool:
    """Whether `sampling.max_tokens` or the context ended a turn's reply, which has no call."""
    if turn.message is None or turn.kind == "summary":
        return False
    return turn.reason in ("turn_tokens", "context") and not turn.message.tool_calls


def record_step(turn: Turn, outcome: StepResult) -> None:
    """Store on a turn what the environment answered to it."""
    cut_off_by = turn.reason if is_cut_off_text(turn) else None
    turn.observation, turn.next_state_key = outcome.messages, outcome.state_key
    turn.reward, turn.rewards = outcome.reward, outcome.rewards
    turn.terminated, turn.truncated = outcome.terminated, outcome.truncated
    turn.success, turn.details = outcome.success, outcome.details
    turn.reason = outcome.reason or ("environment" if outcome.truncated else None)
    if cut_off_by and turn.reason not in CRASHES:  # it has a grade, but still ends the episode
        turn.terminated, turn.truncated, turn.reason = False, True, cut_off_by


def _take_over_discarded_tokens(turn: Turn, siblings: Sequence[Turn]) -> None:
    """Count the tokens that a turn reuses from a discarded sample as sampled by the turn itself.

    A discarded sample is not stored, so the turn cannot refer to it.
    """
    while turn.reuses and turn.reuses not in siblings:
        source = turn.reuses
        inherited = min(turn.reused, source.reused)
        forced = sum(
            max(0, min(end, turn.reused) - max(start, inherited))
            for label, start, end in source.spans
            if label == "forced"
        )
        turn.sampled_tokens += turn.reused - inherited - forced
        turn.reuses, turn.reused = source.reuses, inherited


def cued(opening: Sequence[Message], cue: str | None) -> tuple[Message, ...]:
    """The messages that open an episode, with the cue, if any, after the task."""
    return joined(opening, [Message("user", cue)] if cue else ())
