"""One episode in progress, and the saved points that others can go on from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from forkgym.agents.memory import as_summary
from forkgym.core import protocols, spending
from forkgym.core.errors import ContextError, EnvError, PolicyError, UsageError
from forkgym.core.messages import Message, joined
from forkgym.core.sampling import Request
from forkgym.core.task import derive_seed
from forkgym.core.tree import Tree, Turn, acts, offered, stored
from forkgym.envs import forking
from forkgym.envs.driver import Driver, Outcome

if TYPE_CHECKING:
    from forkgym.harness.rollouts import Rollouts


@dataclass(eq=False)
class Node:
    tree: Tree
    turn: Turn | None
    seed: int
    saved: forking.Saved[Any] | EnvError | None = None
    """The environment at this point, or why it could not be kept. A root is reset instead."""
    outcome: Outcome | None = None


class Branch:
    def __init__(
        self, rollouts: "Rollouts", node: Node, rank: int, origin: str, blind: bool = False
    ) -> None:
        self.driver: Driver | None = None
        self.meter = spending.Meter(rollouts.account)
        self.last = node.turn
        self.refused = False
        """The tree had spent its tokens, so there is no episode."""
        self.sampled_tokens = 0
        self.discarded_tokens = 0
        """Of those, the ones that are in no committed turn."""
        self._rollouts = rollouts
        self._start = node
        self._place = (rank, origin, blind)
        self._seed = derive_seed(node.seed, rank)
        self._samples = 0
        # Kept up turn by turn, so that a turn's cost does not grow with the episode.
        self._said, self._tools = Turn(parent=node.turn).seen(), offered(node.turn)
        earlier = node.turn.lineage() if node.turn else []
        self._acts = len(acts(earlier))
        self._written = sum(turn.reused + turn.sampled_tokens for turn in earlier)

    @property
    def done(self) -> bool:
        return self.refused or (self.last is not None and self.last.done)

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
            self._add(Turn(parent=self.last, error=str(error)))

    async def sample(
        self,
        *,
        prefix: tuple[Turn, int] | None = None,
        advice: Sequence[Message] = (),
        forced: str = "",
        cue: str | None = None,
    ) -> Turn:
        _, outcome = self._live()
        parent, budgets, memory = self.last, self._rollouts.budgets, self._rollouts.memory
        if prefix and (advice or prefix[0].parent is not parent):
            raise UsageError(
                "A prefix must come from a turn of the same node, and takes no advice."
            )
        cue = None if parent else prefix[0].marks.get("cue") if prefix else cue or budgets.cue
        if prefix:
            asked = prefix[0]
        else:
            prompt = cued(joined(() if parent else outcome.messages, advice), cue)
            asked = Turn(parent=parent, prompt=prompt, tools=outcome.tools)
            # Those two are meant for an action, so a summary waits.
            (memory.recall if advice or forced else memory.prepare)(asked)
        is_summary = asked.kind == "summary"
        sampling = budgets.summary_sampling if is_summary else budgets.sampling
        most = sampling.max_tokens
        left = self._tokens_left()
        if (room := most if left is None else min(most, left)) != most:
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
            label_calls=self._rollouts.label_calls,
        )
        turn = await self._ask(request)
        if turn.reason == "turn_tokens" and room < most:
            turn.reason = "episode_tokens"
        if is_summary:
            as_summary(turn)
        self.discarded_tokens += turn.sampled_tokens
        turn.marks |= {"cue": cue} if cue else {}
        turn.state_key = turn.next_state_key = memory.state_key(turn, outcome.state_key)
        return turn

    async def _ask(self, request: Request) -> Turn:
        try:
            turn = await self._rollouts.policy.act(request)
        except ContextError as error:
            meta = self._start.tree.meta  # the least message, so that timing does not choose
            meta["overflow"] = min(meta.get("overflow", str(error)), str(error))
            turn = Turn(truncated=True, reason="context")
        except PolicyError as error:
            turn = Turn(error=str(error))
        self.sampled_tokens += turn.sampled_tokens
        self._rollouts.usage.add(turn.sampled_tokens, stored(turn, "versions"))
        return request.place(turn)

    async def commit(self, turn: Turn) -> None:
        driver, _ = self._live()
        if turn.parent is not self.last:
            raise UsageError("A branch can only commit a turn that was sampled where it stands.")
        siblings = self.last.children if self.last else self._start.tree.roots
        while turn.reuses and turn.reuses not in siblings:
            # A discarded sample is not stored, so the tokens taken from it become the turn's own.
            source = turn.reuses
            inherited = min(turn.reused, source.reused)
            forced = sum(
                max(0, min(end, turn.reused) - max(start, inherited))
                for label, start, end in source.spans
                if label == "forced"
            )
            turn.sampled_tokens += turn.reused - inherited - forced
            turn.reuses, turn.reused = source.reuses, inherited
        self.discarded_tokens -= turn.sampled_tokens
        # A cut-off reply is neither a call nor an answer, so the environment never sees it.
        if turn.message and not turn.done and turn.kind != "summary":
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
        said = filter(None, (*turn.prompt, turn.message, *turn.observation))
        self._said = [*(self._said if turn.history is None else turn.history), *said]
        self._tools = self._tools if turn.tools is None else turn.tools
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
        seed = derive_seed(self._seed, "node", len(self.last.lineage()))
        try:
            self._rollouts.saved.append(saved := await forking.save(driver.env))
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

    def _live(self) -> tuple[Driver, Outcome]:
        if self.done or not self.driver or not self.driver.last:
            raise UsageError("The branch's episode has ended. Check `done` first.")
        return self.driver, self.driver.last

    def _add(self, turn: Turn) -> None:
        if self.last is self._start.turn:
            turn.rank, turn.origin, turn.blind = self._place
        if turn.parent and turn.state_key:  # only now is it known what the model remembers
            turn.parent.next_state_key = turn.state_key
        turn.cost = self.meter.take()
        self.last = self._start.tree.add(turn)

    def _tokens_left(self) -> int | None:
        budget = self._rollouts.budgets.max_episode_tokens
        return budget and budget - self._written

    def _spent(self) -> str | None:
        """The budget that the episode has used up, if any."""
        if self._acts >= self._rollouts.budgets.max_turns:
            return "max_turns"
        left = self._tokens_left()
        return "episode_tokens" if left is not None and left <= 0 else None


def cued(opening: Sequence[Message], cue: str | None) -> tuple[Message, ...]:
    return joined(opening, [Message("user", cue)] if cue else ())
