"""The Ray cluster: joining it, and placing actors on its nodes.

These calls of Ray's block, so each runs on a thread.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import ForkgymError, UsageError
from forkgym.harness.rollout.ray.actor import Actor

log = logging.getLogger(__name__)

_NODE_WAIT_SECONDS = 600


class Cluster:
    """Starts and kills the run's actors, and keeps them spread evenly over the living nodes."""

    def __init__(self) -> None:
        self._actor_class = ray.remote(Actor)
        self._nodes: dict[Any, str] = {}
        """The node of each actor."""
        self._placing = asyncio.Lock()
        self._has_had_nodes = False

    async def start_actor(self, most_calls: int) -> Any:
        """Start an actor on the node that has the fewest. If all are lost, wait for another."""
        async with self._placing:
            nodes = await self._wait_for_nodes()
            crowds = Counter(self._nodes.values())
            # An actor that is made must be known, or nothing would kill it.
            return await uninterrupted(self._place(min(nodes, key=crowds.__getitem__), most_calls))

    async def kill(self, actor: Any) -> None:
        if self._nodes.pop(actor, None):
            await asyncio.to_thread(ray.kill, actor)

    async def kill_all(self) -> None:
        for actor in [*self._nodes]:
            await self.kill(actor)

    async def _place(self, node: str, most_calls: int) -> Any:
        # Left to itself, Ray places an actor that reserves nothing at random, even under a soft
        # affinity.
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        options = {"num_cpus": 0, "scheduling_strategy": strategy, "max_concurrency": most_calls}
        actor = await asyncio.to_thread(lambda: self._actor_class.options(**options).remote())
        self._nodes[actor] = node
        return actor

    async def _wait_for_nodes(self) -> list[str]:
        deadline = time.monotonic() + _NODE_WAIT_SECONDS
        has_warned = False
        while not (nodes := await asyncio.to_thread(_nodes_with_cpus)):
            if not self._has_had_nodes:
                raise UsageError("No node of the Ray cluster has a CPU for a worker.")
            if time.monotonic() > deadline:
                raise ForkgymError("The Ray cluster has no node left. Add one, and resume.")
            if not has_warned:
                log.warning("Warning: the Ray cluster has no node left. The run waits for one.")
                has_warned = True
            await asyncio.sleep(1)
        self._has_had_nodes = True
        return nodes


@contextlib.asynccontextmanager
async def joined(address: str | None) -> AsyncIterator[Cluster]:
    """Connect to Ray, unless the user's program has. At the end, all actors are killed."""
    is_own = not ray.is_initialized()
    if is_own:
        await uninterrupted(asyncio.to_thread(_connect, address))
    cluster = Cluster()
    try:
        yield cluster
    finally:
        await uninterrupted(cluster.kill_all())
        if is_own:
            await uninterrupted(asyncio.to_thread(ray.shutdown))


def _connect(address: str | None) -> None:
    """Join a cluster, or start one on the loopback address, which Ray guards with its own token."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    local: dict[str, Any] = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    logging.getLogger("ray._private.worker").addFilter(_is_not_about_sigterm)
    try:
        ray.init(address or "local", logging_level=logging.WARNING, **({} if address else local))
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"Cannot reach Ray at {address}: {error}") from None


def _is_not_about_sigterm(record: logging.LogRecord) -> bool:
    """Off the main thread, Ray warns that it leaves SIGTERM alone, which is what a run wants."""
    return "SIGTERM handler is not set" not in str(record.msg)


def _nodes_with_cpus() -> list[str]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return [node["NodeID"] for node in nodes if node["Alive"] and node["Resources"].get("CPU")]
