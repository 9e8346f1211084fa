"""What runs on a Ray worker: environments, agents, growth rules and the policy."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.rendering.vocabulary import ModelVocabulary
from forkgym.agents.token_policy import TokenPolicy
from forkgym.agents.vllm.sampler import InUse
from forkgym.core.concurrency import on_own_loop
from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.redaction import remember_secrets
from forkgym.core.tree import Tree
from forkgym.envs import node_limits
from forkgym.envs.resource_pool import closing_idle
from forkgym.harness.backends.backend import open_policy
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.config.schema import RunConfig, TrainConfig
from forkgym.harness.rollout.guides import open_guide
from forkgym.harness.rollout.ray import transport
from forkgym.harness.rollout.ray.line import Line, Question, current_job
from forkgym.harness.rollout.ray.same_files import Inputs, naming_the_host
from forkgym.harness.rollout.ray.samplers import Access, DirectSampler, RelaySampler, ServersState
from forkgym.harness.rollout.ray.slots import BorrowedSlots
from forkgym.harness.rollout.rollouts import Rollouts
from forkgym.harness.rollout.setup import agent_of, taskset_of
from forkgym.harness.rollout.token_budget import TokenUsage

Work = Callable[[Rollouts], Awaitable[list[Tree]]]
_REPORT_SECONDS = 1.0


class Tokens(NamedTuple):
    """How a worker whose policy samples token ids comes by them."""

    max_context: int | None
    access: Access | None
    """None for the built-in sampler."""


class Actor:
    """One Ray worker, which plays jobs in its own copy of the run's task set."""

    def __init__(self) -> None:
        self._stack = contextlib.AsyncExitStack()
        self._jobs: dict[int, asyncio.Task[Any] | None] = {}
        self._usages: dict[int, TokenUsage] = {}
        self._line = Line()
        self._direct: DirectSampler | None = None

    async def call(self, method: str, *arguments: Any) -> Any:
        """Run the named method. A `ForkgymError` is returned, for the caller to raise."""
        try:
            return await on_own_loop(getattr(self, method)(*arguments))
        except ForkgymError as error:
            return error

    async def open(
        self,
        config: RunConfig,
        objects: LiveObjects,
        tokens: Tokens | None,
        expected: Inputs,
        run_id: str,
    ) -> None:
        """Load the tasks and make the policy, from files that must be the same as the run's."""
        with naming_the_host():
            self._stack.enter_context(node_limits.shared_by(run_id))
            await self._load(config, objects, tokens)
            Inputs.of(config, self._taskset, self._policy).check_against(expected)

    async def _load(self, config: RunConfig, objects: LiveObjects, tokens: Tokens | None) -> None:
        remember_secrets(config.model_dump())  # this process has not met them yet
        self._taskset = taskset = taskset_of(config, objects)
        await taskset.load()
        self._agent = agent_of(config, taskset)
        self._vocabulary = None
        self._guide = None
        if isinstance(config, TrainConfig):
            self._guide = await open_guide(config.guide, taskset, self._stack)
        if rate := config.server.requests_per_minute:
            share = {"requests_per_minute": rate / config.ray.workers}
            config = config.model_copy(update={"server": config.server.model_copy(update=share)})
        if tokens is None:
            opening = open_policy(config, objects.model, taskset.kind)
            self._policy = await self._stack.enter_async_context(opening)
            return
        limit, access = tokens
        if access:
            self._direct = DirectSampler(self._line, limit, config.server, access)
            self._stack.push_async_callback(self._direct.close)
        renderer = Renderer.load(config.model, config.chat)
        self._policy = TokenPolicy(renderer, self._direct or RelaySampler(self._line, limit))
        self._vocabulary = ModelVocabulary(renderer, _no_embeddings)

    async def play(
        self, job: int, work: Work, settings: dict[str, Any], home: tuple[str, ServersState] | None
    ) -> tuple[bytes, TokenUsage]:
        """Do one job with a `Rollouts` made from `settings`. Returns its trees and its usage.

        `home` is the URL of its vLLM server, with the servers' state.
        """
        if self._jobs.setdefault(job, asyncio.current_task()) is None:  # cancelled on its way
            del self._jobs[job]
            raise ForkgymError("A worker's job was cancelled.")
        current_job.set(job)
        if self._direct and home:
            self._direct.homes[job], state = home
            self._direct.follow(state)
        self._usages[job] = usage = TokenUsage()
        settings = settings | {"agent": self._agent, "vocabulary": self._vocabulary}
        settings |= {"guide": self._guide, "slots": BorrowedSlots(self._line, job), "usage": usage}
        try:
            async with Rollouts(self._taskset.begin, self._policy, **settings) as rollouts:
                return transport.pack(await work(rollouts)), usage
        except asyncio.CancelledError:
            raise ForkgymError("A worker's job was cancelled.") from None
        finally:
            del self._jobs[job], self._usages[job]
            if self._direct:
                del self._direct.homes[job]

    async def cancel(self, job: int) -> None:
        """Cancel a job, even one that has not arrived yet."""
        if task := self._jobs.setdefault(job, None):
            task.cancel()

    async def fetch(self) -> tuple[list[Question], dict[int, int]]:
        """Wait a while for questions. Returns them, and the tokens that each job has sampled."""
        while True:
            questions = await self._line.fetch(_REPORT_SECONDS)
            if questions or self._usages:
                return questions, {job: usage.tokens for job, usage in self._usages.items()}

    async def answer(self, answers: list[tuple[int, Any]]) -> None:
        """Give fetched questions their answers."""
        self._line.answer(answers)

    async def follow(self, state: ServersState) -> InUse:
        """Take note of the vLLM servers' state, and return what the requests in flight use."""
        assert self._direct is not None
        self._direct.follow(state)
        return self._direct.in_use

    async def close(self) -> None:
        """Wait for the running jobs, then close the policy and any idle browsers and sandboxes."""
        await closing_idle(self._ended())

    async def _ended(self) -> None:
        await asyncio.gather(*filter(None, self._jobs.values()), return_exceptions=True)
        await self._stack.aclose()


def _no_embeddings(ids: Sequence[int]) -> Any:
    raise UsageError("The growth rule reads the model's embeddings, which Ray's workers lack.")
