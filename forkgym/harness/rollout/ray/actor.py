"""What runs on a Ray worker: environments, agents, growth rules, rendering and parsing."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.rendering.vocabulary import ModelVocabulary
from forkgym.agents.token_policy import TokenPolicy
from forkgym.core import tree_format
from forkgym.core.concurrency import on_own_loop
from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.redaction import remember_secrets
from forkgym.core.sampling import Completion, Sampling, affinity
from forkgym.core.tree import Tree
from forkgym.envs.resource_pool import closing_idle
from forkgym.harness.backends.backend import open_policy
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.config.schema import RunConfig, TrainConfig
from forkgym.harness.rollout.guides import open_guide
from forkgym.harness.rollout.rollouts import Rollouts
from forkgym.harness.rollout.setup import agent_of, taskset_of
from forkgym.harness.rollout.token_budget import TokenUsage

Work = Callable[[Rollouts], Awaitable[list[Tree]]]
_job: ContextVar[int] = ContextVar("job")


class Call(NamedTuple):
    """A worker's request for a completion, which the run's own process answers."""

    number: int
    job: int
    tree: int
    ids: Sequence[int]
    sampling: Sampling
    seed: int
    stop_ids: Sequence[int]


class _Relay:
    """A sampler that queues its calls for the run's own process, which has the current weights."""

    def __init__(self, max_context: int | None) -> None:
        self.max_context = max_context
        self.calls: asyncio.Queue[Call] = asyncio.Queue()
        self.waiting: dict[int, asyncio.Future[Completion | Exception]] = {}
        self._numbers = itertools.count()

    async def complete(
        self, ids: Sequence[int], sampling: Sampling, *, seed: int, stop_ids: Sequence[int]
    ) -> Completion:
        call = Call(next(self._numbers), _job.get(), affinity.get(), ids, sampling, seed, stop_ids)
        self.waiting[call.number] = asyncio.get_running_loop().create_future()
        self.calls.put_nowait(call)
        try:
            answer = await self.waiting[call.number]
        finally:
            del self.waiting[call.number]
        if isinstance(answer, Exception):
            raise answer
        return answer


class Actor:
    """One Ray worker, which plays jobs in its own copy of the run's task set."""

    def __init__(self) -> None:
        self._stack = contextlib.AsyncExitStack()
        self._jobs: dict[int, asyncio.Task[Any] | None] = {}
        self._relay = _Relay(None)

    async def call(self, method: str, *arguments: Any) -> Any:
        """Run the named method. A `ForkgymError` is returned, for the caller to raise."""
        try:
            return await on_own_loop(getattr(self, method)(*arguments))
        except ForkgymError as error:
            return error

    async def open(
        self, config: RunConfig, objects: LiveObjects, by_tokens: bool, limit: int | None
    ) -> None:
        """Load the tasks and make the policy.

        With `by_tokens`, the run's own process samples for this worker, in a context of `limit`
        tokens.
        """
        remember_secrets(config.model_dump())  # this process has not met them yet
        self._taskset = taskset = taskset_of(config, objects)
        await taskset.load()
        self._agent = agent_of(config, taskset)
        self._slots = asyncio.Semaphore(math.ceil(config.concurrency / config.ray.workers))
        self._vocabulary = None
        self._guide = None
        if isinstance(config, TrainConfig):
            self._guide = await open_guide(config.guide, taskset, self._stack)
        if by_tokens:
            self._relay.max_context, renderer = limit, Renderer.load(config.model, config.chat)
            self._policy: Any = TokenPolicy(renderer, self._relay)
            self._vocabulary = ModelVocabulary(renderer, _no_embeddings)
        else:
            if rate := config.server.requests_per_minute:
                share = {"requests_per_minute": rate / config.ray.workers}
                config = config.model_copy(
                    update={"server": config.server.model_copy(update=share)}
                )
            opening = open_policy(config, objects.model, taskset.kind)
            self._policy = await self._stack.enter_async_context(opening)

    async def play(
        self, job: int, work: Work, settings: dict[str, Any]
    ) -> tuple[list[str], TokenUsage]:
        """Do one job with a `Rollouts` made from `settings`. Returns its trees and its usage."""
        if self._jobs.setdefault(job, asyncio.current_task()) is None:  # cancelled on its way
            del self._jobs[job]
            raise ForkgymError("A worker's job was cancelled.")
        _job.set(job)
        own = {"agent": self._agent, "slots": self._slots, "vocabulary": self._vocabulary}
        settings = settings | own | {"guide": self._guide}
        try:
            async with Rollouts(self._taskset.begin, self._policy, **settings) as rollouts:
                return [tree_format.dumps(tree) for tree in await work(rollouts)], rollouts.usage
        except asyncio.CancelledError:
            raise ForkgymError("A worker's job was cancelled.") from None
        finally:
            del self._jobs[job]

    async def cancel(self, job: int) -> None:
        """Cancel a job, even one that has not arrived yet."""
        if task := self._jobs.setdefault(job, None):
            task.cancel()

    async def fetch(self) -> list[Call]:
        """Wait for a model call, and return all calls that are queued."""
        calls = self._relay.calls
        return [await calls.get(), *(calls.get_nowait() for _ in range(calls.qsize()))]

    async def answer(self, number: int, answer: Completion | Exception) -> None:
        """Give a fetched call its completion, or the error that it met."""
        if (waiting := self._relay.waiting.get(number)) and not waiting.done():
            waiting.set_result(answer)

    async def close(self) -> None:
        """Wait for the running jobs, then close the policy and any idle browsers and sandboxes."""
        await closing_idle(self._ended())

    async def _ended(self) -> None:
        await asyncio.gather(*filter(None, self._jobs.values()), return_exceptions=True)
        await self._stack.aclose()


def _no_embeddings(ids: Sequence[int]) -> Any:
    raise UsageError("The growth rule reads the model's embeddings, which Ray's workers lack.")
