"""The run's side of its Ray workers.

A job's seeds come from its place in the run, so one whose worker dies is simply done again.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from forkgym.agents.token_policy import TokenPolicy
from forkgym.agents.vllm.replicas import Replicas
from forkgym.agents.vllm.sampler import InUse
from forkgym.core.concurrency import gather, uninterrupted
from forkgym.core.errors import ForkgymError, describe
from forkgym.core.llm_client import spending
from forkgym.core.protocols import Growth, Policy
from forkgym.core.sampling import Completion, Sampling, affinity
from forkgym.core.task import Task, derive_seed
from forkgym.core.tree import Tree
from forkgym.envs import node_limits
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.config.schema import Attempts, RunConfig
from forkgym.harness.rollout.attempts import play_sample
from forkgym.harness.rollout.branch import Node
from forkgym.harness.rollout.ray import transport
from forkgym.harness.rollout.ray.actor import Tokens, Work
from forkgym.harness.rollout.ray.cluster import Cluster, joined
from forkgym.harness.rollout.ray.line import Question
from forkgym.harness.rollout.ray.member import LOST, Member
from forkgym.harness.rollout.ray.same_files import Inputs
from forkgym.harness.rollout.ray.samplers import ServersState
from forkgym.harness.rollout.ray.servers import SharedServers
from forkgym.harness.rollout.ray.slots import SlotLender
from forkgym.harness.rollout.rollouts import Rollouts
from forkgym.harness.rollout.token_budget import TokenUsage
from forkgym.harness.tasksets.taskset import TaskSet

log = logging.getLogger(__name__)

_DEATHS = 4
_CLOSING_SECONDS = 30
_TELLING_SECONDS = 1.0


@dataclass(eq=False)
class _Job:
    """One try at a piece of work, on one worker."""

    number: int
    tree: int
    """A key that is equal for the jobs of one tree, which share a server."""
    usage: TokenUsage
    counted_tokens: int = 0
    has_begun: bool = False
    answering: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    """By the number of the question."""
    held: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)

    def count(self, tokens: int) -> None:
        """Note how many tokens the job has sampled so far."""
        self.usage.tokens += tokens - self.counted_tokens
        self.counted_tokens = tokens


class Workers:
    """A pool of Ray actors. It hands out jobs, answers their questions, and replaces the dead."""

    def __init__(
        self,
        cluster: Cluster,
        config: RunConfig,
        objects: LiveObjects,
        policy: Policy,
        inputs: Inputs,
        run_id: str,
    ) -> None:
        """Under `run_id`, the workers of a node share its limits on sandboxes and browsers."""
        self._inputs, self._run_id = inputs, run_id
        self._cluster, self._config, self._objects = cluster, config, objects
        self._sampler = policy.sampler if isinstance(policy, TokenPolicy) else None
        self._servers = None
        if isinstance(self._sampler, Replicas):
            self._servers = SharedServers(self._sampler, self._tell)
        self._has_relayed = False
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count()
        self._slots = SlotLender(config.concurrency)
        # An actor takes only so many calls at once, and some must stay free for answers.
        self._room = asyncio.Semaphore(config.concurrency)
        self._members = [self._start_worker() for _ in range(config.ray.workers)]

    async def grow(self, growth: Growth, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        """Run the growth rule on the workers, one task a job, and return the trees in order."""
        jobs, seen = [], Counter[str]()
        for number, task in enumerate(tasks):
            tree = derive_seed(rollouts.settings["seed"], number)
            jobs.append(self._run(partial(_grow, growth, task, seen[task.key]), tree, rollouts))
            seen[task.key] += 1
        return [tree for trees in await gather(jobs) for tree in trees]

    async def play(self, rollouts: Rollouts, root: Node, sample: int, plan: Attempts) -> None:
        """Play one sample on a worker and add it to the root's tree, as `play_sample` does here."""
        work = partial(_play, root.tree.task, root.seed, sample, plan)
        (played,) = await self._run(work, root.seed, rollouts)
        for turn in played.roots:
            root.tree.add(turn)
        spending.Meter(rollouts.account).charge(sum(turn.cost for turn in played.turns()))
        if overflow := played.meta.get("overflow"):
            root.tree.meta["overflow"] = min(root.tree.meta.get("overflow", overflow), overflow)

    async def close(self) -> None:
        """Let each worker close what it has opened, and then kill it."""
        if self._servers:
            self._servers.close()
        members, self._members = self._members, []
        await gather(member.close(_CLOSING_SECONDS) for member in members)

    async def _run(self, work: Work, tree: int, rollouts: Rollouts) -> list[Tree]:
        """Do a piece of work, and again if its worker is lost."""
        deaths = 0
        async with self._room:
            # After a node's loss, each of its workers may be tried before that is known.
            for _ in range(_DEATHS * (1 + len(self._members))):
                member = min(self._members, key=lambda each: each.jobs)
                job = _Job(next(self._numbers), tree, rollouts.usage)
                try:
                    return await self._try(job, member, work, rollouts)
                except LOST:
                    self._replace(member)
                if job.has_begun:  # otherwise it cannot have killed the worker
                    deaths += 1
                if deaths == _DEATHS:
                    raise ForkgymError(
                        f"A task's worker has died {deaths} times. Its environment may crash it."
                    )
        raise ForkgymError("Ray's workers keep dying before they play an episode. See Ray's logs.")

    async def _try(self, job: _Job, member: Member, work: Work, rollouts: Rollouts) -> list[Tree]:
        member.jobs += 1
        self._jobs[job.number] = job
        try:
            job.held.enter_context(self._slots.expecting(job.number))
            await member.opened()
            home = await self._home(job) if self._servers else None
            packed, usage = await member.call("play", job.number, work, rollouts.settings, home)
        except asyncio.CancelledError:
            member.send("cancel", job.number)
            raise
        finally:
            member.jobs -= 1
            del self._jobs[job.number]
            for answering in job.answering.values():
                answering.cancel()
            await job.held.aclose()
        job.count(usage.tokens)
        rollouts.usage.oldest = min(rollouts.usage.oldest, usage.oldest)
        rollouts.usage.times += usage.times
        return transport.unpack(packed)

    def _start_worker(self) -> Member:
        tokens = None
        if self._sampler:
            access = self._servers.access() if self._servers else None
            tokens = Tokens(self._sampler.max_context, access)
        opening = (self._config, self._objects, tokens, self._inputs, self._run_id)
        calls = self._config.concurrency + 1000
        return Member(self._cluster, calls, opening, self._hear)

    def _replace(self, member: Member) -> None:
        if member in self._members:
            log.warning("Warning: a worker has died. Its tasks are played again.")
            member.stop()
            self._members[self._members.index(member)] = self._start_worker()

    async def _tell(self, state: ServersState) -> InUse:
        """Send all workers the servers' state, and return what their requests are using.

        One that is slow to answer is not waited for. It hears later, and at worst samples again.
        """

        async def tell(member: Member) -> InUse:
            with contextlib.suppress(*LOST, TimeoutError):
                in_use: InUse = await asyncio.wait_for(
                    member.call("follow", state), _TELLING_SECONDS
                )
                return in_use
            return set()

        listening = [member for member in self._members if member.is_open]
        return set().union(*await gather(map(tell, listening)))

    def _hear(self, member: Member, questions: list[Question], tokens: dict[int, int]) -> None:
        """Take in what a worker has sent."""
        for number in tokens.keys() & self._jobs.keys():
            self._jobs[number].count(tokens[number])
        for question in questions:
            if (job := self._jobs.get(question.job)) is None:
                continue
            job.has_begun = True
            if question.topic != "withdraw":
                answering = self._answer(member, job, question)
                job.answering[question.number] = asyncio.create_task(answering)
            elif withdrawn := job.answering.pop(question.number, None):
                withdrawn.cancel()

    async def _answer(self, member: Member, job: _Job, question: Question) -> None:
        if question.topic == "slot":
            async with self._slots.slot(member, job.number):
                member.answer(question.number, question.number)
                await asyncio.Future()  # until the question is withdrawn, or the job ends
        try:
            answer = await self._find_answer(job, question)
        except Exception as error:
            answer = error if isinstance(error, ForkgymError) else ForkgymError(describe(error))
        member.answer(question.number, answer)
        job.answering.pop(question.number, None)

    async def _find_answer(self, job: _Job, question: Question) -> Any:
        if question.topic == "complete":
            return await self._relay(job, *question.arguments)
        assert self._servers is not None
        if question.topic == "home":
            return await self._home(job)
        if question.topic == "has_failed":
            has_failed = await self._servers.has_failed(*question.arguments)
            return has_failed, self._servers.state()
        return self._servers.state()

    async def _home(self, job: _Job) -> tuple[str, ServersState]:
        """Choose a job's server, to whose load it then counts until it ends."""
        assert self._servers is not None
        server = await job.held.enter_async_context(self._servers.replicas.visit(job.tree))
        return server.client.url, self._servers.state()

    async def _relay(
        self, job: _Job, ids: Sequence[int], sampling: Sampling, seed: int, stop_ids: Sequence[int]
    ) -> Completion:
        assert self._sampler is not None
        if self._servers and not self._has_relayed:
            self._has_relayed = True
            log.warning(
                "Warning: a worker cannot reach a vLLM server, so its requests go through this "
                "process, which is slower. Servers that forkgym starts serve only their own node."
            )
        affinity.set(job.tree)
        return await self._sampler.complete(ids, sampling, seed=seed, stop_ids=stop_ids)


@contextlib.asynccontextmanager
async def started_workers(
    config: RunConfig, objects: LiveObjects, taskset: TaskSet, policy: Policy
) -> AsyncIterator[Workers]:
    """Start the run's workers, connecting to Ray first if need be, and stop them at the end."""
    # A worker is sent the growth rule with each job, and needs no other part.
    sent = replace(objects, eval_data=None, parts={})
    # A name that the user's script has registered means nothing in another process.
    if taskset.source and config.agent:
        sent.agent = taskset.source
    elif taskset.source:
        sent.env = taskset.source
    run_id = secrets.token_hex(8)
    with node_limits.shared_by(run_id):  # this process may play episodes beside its workers
        async with joined(config.ray.address) as cluster:
            inputs = Inputs.of(config, taskset, policy)
            workers = Workers(cluster, config, sent, policy, inputs, run_id)
            try:
                yield workers
            finally:
                await uninterrupted(workers.close())


async def _grow(growth: Growth, task: Task, copies: int, rollouts: Rollouts) -> list[Tree]:
    for _ in range(copies):  # a task's seed depends on how many copies were planted before
        rollouts.plant(task)
    return list(await growth([task], rollouts))


async def _play(
    task: Task, seed: int, sample: int, plan: Attempts, rollouts: Rollouts
) -> list[Tree]:
    root = Node(Tree(task, meta={"seed": seed}), None, seed)
    await play_sample(rollouts, root, sample, plan)
    return [root.tree]
