"""An episode that the user's agent plays from start to end."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from forkgym.core import protocols
from forkgym.core.concurrency import uninterrupted
from forkgym.core.episode_clock import doing
from forkgym.core.errors import CrashError, EnvError, PolicyError, UsageError
from forkgym.core.rewards import read_score
from forkgym.core.sampling import Request
from forkgym.core.task import Task
from forkgym.core.tree import Turn
from forkgym.harness.rollout.branch import Branch
from forkgym.harness.rollout.capture.agent_runners import CrashAfterRefusal
from forkgym.harness.rollout.capture.recording import Recording
from forkgym.harness.rollout.capture.server import Endpoint


@dataclass
class Agent:
    """The user's own agent, as a run uses it. `play` takes a task and a base URL."""

    play: Callable[[Task, str], Awaitable[Any]]
    timeout: float
    model: str
    warned: set[str] = field(default_factory=set)

    def branch(self, *place: Any) -> Branch:
        """A branch that this agent plays. `place` are the arguments of a `Branch`."""
        return CapturedBranch(self, *place)


class CapturedBranch(Branch):
    """A branch that the user's agent plays, whose model calls are recorded as the turns."""

    def __init__(self, agent: Agent, *place: Any) -> None:
        super().__init__(*place)
        self.agent = agent

    async def open(self) -> None:
        """Do nothing, since an agent's episode has no environment to reset."""

    async def finish(self, *, save: bool = False) -> list[protocols.Node]:
        """Run the agent to its end, and add its calls to the tree, with the reward on the last."""
        if self.done:
            return []
        if save:
            self._live()
        task, budgets = self._start.tree.task, self._context.budgets
        recording = Recording(self._sample, task, budgets, self._seed, self.agent.warned)
        endpoint = Endpoint(recording, self.agent.model)
        rewards, success, failure = dict[str, float](), None, None
        try:
            with doing("tools"):
                rewards, success = _read(await self._play(endpoint))
        except (EnvError, PolicyError) as error:
            failure = error
        turns = recording.turns()
        last = turns[-1] if turns else Turn(kind="captured")
        if isinstance(failure, CrashAfterRefusal) and recording.refusal:
            # The model spent the budget for which the call was refused, so the episode is scored.
            last.details = {"ended_by_refusal": True, "failure": str(failure)}
            last.truncated, last.reason = True, recording.refusal
        elif isinstance(failure, CrashError) and turns:
            last.details = {"crash": str(failure)}
            last.terminated, last.truncated = True, False
            last.reason, last.success = "crash", False
        elif failure:
            last.error = str(failure)
        elif not (turns or recording.refusal):
            last.error = "The agent made no call to its base URL."
        else:
            last.rewards = rewards
            last.reward = sum(rewards.values())
            last.success = success
            last.reason = recording.refusal or last.reason
            last.truncated = bool(last.reason)
            last.terminated = not last.truncated
        self.discarded_tokens = self.sampled_tokens - sum(turn.sampled_tokens for turn in turns)
        for turn in turns or [last]:
            self._add(turn)
        return []

    async def _play(self, endpoint: Endpoint) -> Any:
        async with endpoint.serving() as url:
            playing = asyncio.ensure_future(self.agent.play(self._start.tree.task, url))
            try:
                while not (playing.done() or endpoint.failure.done()):
                    if (left := self.agent.timeout - endpoint.idle_seconds) <= 0:
                        raise CrashError(
                            f"The agent took over agent_timeout = {self.agent.timeout:g} s, not "
                            "counting its waits for the model."
                        )
                    either: list[asyncio.Future[Any]] = [playing, endpoint.failure]
                    await asyncio.wait(
                        either, timeout=max(left, 0.05), return_when="FIRST_COMPLETED"
                    )
            finally:
                playing.cancel()
                await uninterrupted(_ended(playing))
        if not playing.cancelled() and isinstance(playing.exception(), UsageError):
            playing.result()
        if endpoint.failure.done():
            raise endpoint.failure.result()
        return playing.result()

    async def _sample(self, request: Request) -> Turn:
        return await self._ask(replace(request, label_calls=self._context.label_calls))

    def _live(self) -> NoReturn:
        raise UsageError(
            "An agent runs its own loop, so a growth rule can only `finish` its episodes."
        )


def _read(returned: object) -> tuple[dict[str, float], bool]:
    try:
        return read_score(returned)
    except CrashError as error:
        raise CrashError(f"The agent returned no reward. {error}") from None


async def _ended(playing: asyncio.Future[Any]) -> None:
    await asyncio.gather(playing, return_exceptions=True)
