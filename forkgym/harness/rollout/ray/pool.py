"""The run's side of its Ray workers.

A job's seeds come from its place in the run, so one whose worker dies is simply done again.
"""

import asyncio
import contextlib
import itertools
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from forkgym.agents.token_policy import TokenPolicy
from forkgym.core import tree_format
from forkgym.core.concurrency import gather, uninterrupted
from forkgym.core.errors import ForkgymError, UsageError, describe
from forkgym.core.llm_client import spending
from forkgym.core.protocols import Growth, Policy
from forkgym.core.sampling import affinity
from forkgym.core.task import Task
from forkgym.core.tree import Tree
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.config.schema import Attempts, RunConfig
from forkgym.harness.rollout.attempts import play_sample
from forkgym.harness.rollout.branch import Node
from forkgym.harness.rollout.ray.actor import Actor, Call, Work
from forkgym.harness.rollout.rollouts import Rollouts
from forkgym.harness.rollout.token_budget import TokenUsage
from forkgym.harness.tasksets.taskset import TaskSet

log = logging.getLogger(__name__)

_TRIES = 4
_CLOSING_SECONDS = 30
_LOST = (
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnavailableError,
    ray.exceptions.ActorUnschedulableError,  # its node has gone since it was chosen
)


@dataclass(eq=False)
class _Member:
    actor: Any
    opening: asyncio.Task[Any] = field(init=False)
    relaying: asyncio.Task[None] = field(init=False)
    jobs: int = 0

    async def call(self, *arguments: Any) -> Any:
        if isinstance(result := await self.actor.call.remote(*arguments), ForkgymError):
            raise result
        return result


class Workers:
    """A pool of Ray actors. It hands out jobs, answers model calls, and replaces dead actors."""

    def __init__(self, config: RunConfig, objects: LiveObjects, policy: Policy) -> None:
        self._config, self._objects = config, objects
        self._sampler = policy.sampler if isinstance(policy, TokenPolicy) else None
        self._jobs: dict[int, tuple[TokenUsage, set[asyncio.Task[None]]]] = {}
        self._numbers, self._started = itertools.count(), itertools.count()
        # An actor takes only so many calls at once, and some must stay free for answers.
        self._room = asyncio.Semaphore(config.concurrency)
        self._members = [self._start_worker() for _ in range(config.ray.workers)]

    async def grow(self, growth: Growth, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        """Run the growth rule on the workers, one task a job, and return the trees in order."""
        jobs, seen = [], Counter[str]()
        for task in tasks:
            jobs.append(self._run(partial(_grow, growth, task, seen[task.key]), rollouts))
            seen[task.key] += 1
        return [tree for trees in await gather(jobs) for tree in trees]

    async def play(self, rollouts: Rollouts, root: Node, sample: int, plan: Attempts) -> None:
        """Play one sample on a worker and add it to the root's tree, as `play_sample` does here."""
        work = partial(_play, root.tree.task, root.seed, sample, plan)
        (played,) = await self._run(work, rollouts)
        for turn in played.roots:
            root.tree.add(turn)
        spending.Meter(rollouts.account).charge(sum(turn.cost for turn in played.turns()))
        if overflow := played.meta.get("overflow"):
            root.tree.meta["overflow"] = min(root.tree.meta.get("overflow", overflow), overflow)

    async def close(self) -> None:
        """Let each worker close what it has opened, and then kill it."""
        for member in self._members:
            with contextlib.suppress(ray.exceptions.RayError, ForkgymError, TimeoutError):
                await asyncio.wait_for(member.call("close"), _CLOSING_SECONDS)
            self._stop_worker(member)

    async def _run(self, work: Work, rollouts: Rollouts) -> list[Tree]:
        async with self._room:
            for _ in range(_TRIES):
                member, job = min(self._members, key=lambda m: m.jobs), next(self._numbers)
                member.jobs += 1
                self._jobs[job] = (rollouts.usage, set())
                try:
                    await asyncio.shield(member.opening)
                    lines, usage = await member.call("play", job, work, rollouts.settings)
                except _LOST:
                    self._replace(member)
                except asyncio.CancelledError:
                    member.actor.call.remote("cancel", job)
                    raise
                else:
                    rollouts.usage.times += usage.times
                    return [tree_format.loads(line) for line in lines]
                finally:
                    member.jobs -= 1
                    _, calls = self._jobs.pop(job)
                    for call in calls:
                        call.cancel()
        raise ForkgymError(
            f"A task's worker has died {_TRIES} times. Its environment may crash it."
        )

    def _start_worker(self) -> _Member:
        nodes = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]  # type: ignore[no-untyped-call]
        if not nodes:
            raise UsageError("No node of the Ray cluster has a CPU for a worker.")
        # Nodes are taken in turn. Left to itself, Ray places an actor that reserves nothing at
        # random, even under a soft affinity.
        node = NodeAffinitySchedulingStrategy(nodes[next(self._started) % len(nodes)], soft=False)
        options = {"num_cpus": 0, "scheduling_strategy": node}
        calls = self._config.concurrency + 1000
        member = _Member(ray.remote(Actor).options(**options, max_concurrency=calls).remote())
        limit = self._sampler.max_context if self._sampler else None
        opening = member.call("open", self._config, self._objects, bool(self._sampler), limit)
        member.opening = asyncio.create_task(opening)
        member.relaying = asyncio.create_task(self._relay(member))
        return member

    def _replace(self, member: _Member) -> None:
        if member in self._members:
            log.warning("Warning: a worker has died. Its tasks are played again.")
            self._stop_worker(member)
            self._members[self._members.index(member)] = self._start_worker()

    def _stop_worker(self, member: _Member) -> None:
        member.relaying.cancel()
        ray.kill(member.actor)

    async def _relay(self, member: _Member) -> None:
        try:
            while self._sampler:
                for call in await member.call("fetch"):
                    if call.job in self._jobs:
                        _, calls = self._jobs[call.job]
                        task = asyncio.create_task(self._answer(member, call))
                        calls.add(task)
                        task.add_done_callback(calls.discard)
        except ray.exceptions.RayError:
            ray.kill(member.actor)  # so its jobs fail and replace it, and do not wait for ever

    async def _answer(self, member: _Member, call: Call) -> None:
        assert self._sampler is not None
        usage, _ = self._jobs[call.job]
        affinity.set(call.tree)
        answer: Any
        try:
            own: dict[str, Any] = {"seed": call.seed, "stop_ids": call.stop_ids}
            answer = await self._sampler.complete(call.ids, call.sampling, **own)
            usage.add(len(answer.ids), answer.versions)
        except Exception as error:
            answer = error if isinstance(error, ForkgymError) else ForkgymError(describe(error))
        member.actor.call.remote("answer", call.number, answer)


@contextlib.asynccontextmanager
async def started_workers(
    config: RunConfig, objects: LiveObjects, taskset: TaskSet, policy: Policy
) -> AsyncIterator[Workers]:
    """Start the run's workers, connecting to Ray first if need be, and stop them at the end."""
    is_own = not ray.is_initialized()
    if is_own:
        await uninterrupted(asyncio.to_thread(_connect, config.ray.address))
    # A worker is sent the growth rule with each job, and needs no other part.
    sent = replace(objects, eval_data=None, parts={})
    # A name that the user's script has registered means nothing in another process.
    if taskset.source and config.agent:
        sent.agent = taskset.source
    elif taskset.source:
        sent.env = taskset.source
    workers = Workers(config, sent, policy)
    try:
        yield workers
    finally:
        await uninterrupted(workers.close())
        if is_own:
            ray.shutdown()


def _connect(address: str | None) -> None:
    """Join a cluster, or start one on the loopback address, which Ray guards with its own token."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    local: dict[str, Any] = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    try:
        ray.init(address or "local", logging_level=logging.WARNING, **({} if address else local))
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"Cannot reach Ray at {address}: {error}") from None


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
