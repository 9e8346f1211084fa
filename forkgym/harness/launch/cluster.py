"""Reserve the nodes of a Ray cluster, and run a `Node` on each."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

import psutil
import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import ForkgymError, UsageError, describe
from forkgym.harness.launch.job import LostNodeError
from forkgym.harness.launch.node import Machine, Node

log = logging.getLogger(__name__)

_SECONDS_BEFORE_NOTICE = 20
_CLOSING_SECONDS = 90


class _ClusterNode(Node):
    """A node whose learners and servers are reached from other machines."""

    def __init__(self, gpus: int, working_folder: str) -> None:
        address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        super().__init__(gpus, address)
        self._working_folder = working_folder
        logging.basicConfig(format="%(message)s")
        # NCCL would otherwise be kept to loopback in the servers, and in one node's learners.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == self._address for each in addresses):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)

    async def describe(self) -> Machine:
        try:
            os.chdir(self._working_folder)
        except OSError:
            raise UsageError(
                f"The node {self._address} has no folder {self._working_folder}. Start the run in "
                "a folder that all nodes share."
            ) from None
        return await super().describe()


class _Handle:
    """Passes the calls of a `Node`'s methods on to its actor."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        async def call(*arguments: Any) -> Any:
            try:
                return await getattr(self.actor, method).remote(*arguments)
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, ForkgymError):
                    raise error.cause from None
                raise
            except ray.exceptions.RayError as error:  # also if Ray killed it for want of memory
                reason = describe(error).splitlines()[0]
                raise LostNodeError(f"A node is lost ({reason})") from None

        return call


def connect(address: str | None) -> str:
    """Join a Ray cluster, by default the one that this machine is in, and return its address."""
    try:
        ray.init(address or "auto", logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"--nodes needs a running Ray cluster. {error}") from None
    return str(ray.get_runtime_context().gcs_address)


@contextlib.asynccontextmanager
async def reserved_nodes(count: int, gpus: int, patience: float) -> AsyncIterator[list[Node]]:
    """Wait for `count` machines with `gpus` free cards each. The context ends their processes."""
    group = placement_group([{"GPU": gpus}] * count, strategy="STRICT_SPREAD")
    handles: list[_Handle] = []
    try:
        await _wait_for(group, f"{count} nodes with {gpus} free GPUs each", patience)
        for number in range(count):
            place = PlacementGroupSchedulingStrategy(group, number)
            kind = ray.remote(num_cpus=0, num_gpus=gpus, scheduling_strategy=place)(_ClusterNode)
            handles.append(_Handle(kind.remote(gpus, os.getcwd())))
        yield cast(list[Node], handles)
    finally:
        await uninterrupted(_close(handles))
        remove_placement_group(group)


async def _wait_for(group: Any, wanted: str, patience: float) -> None:
    began, has_told = time.monotonic(), False
    while not await asyncio.to_thread(group.wait, 1):
        if time.monotonic() - began > patience:
            raise ForkgymError(f"The Ray cluster has not had {wanted} within vllm.patience.")
        if not has_told and time.monotonic() - began > _SECONDS_BEFORE_NOTICE:
            log.warning("Waiting until the Ray cluster has %s.", wanted)
            has_told = True


async def _close(handles: list[_Handle]) -> None:
    closing = (asyncio.wait_for(handle.close(), _CLOSING_SECONDS) for handle in handles)
    await asyncio.gather(*closing, return_exceptions=True)  # a node that is lost cannot answer
    for handle in handles:
        ray.kill(handle.actor)
