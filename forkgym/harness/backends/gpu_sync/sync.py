"""The weight sync that reads the learner's weights once, and passes them to all servers."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor

from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.agents.vllm.weight_sync import OutdatedWeightsError, ServerLostError, Weights
from forkgym.core.concurrency import gather
from forkgym.core.errors import ForkgymError
from forkgym.engine.network import Network
from forkgym.harness.backends.gpu_sync import links
from forkgym.harness.backends.gpu_sync.links import Bucket, IpcLink, NcclLink, StalledError

BUCKET_BYTES = 2**29

Link = NcclLink | IpcLink
Failures = dict[VllmSampler, ForkgymError]


@dataclass(frozen=True)
class Receiver:
    """How one server takes weights."""

    workers: int
    """How many GPUs it has."""
    ipc_cards: tuple[torch.device, ...] = ()
    """Its GPUs as the learner sees them, if it takes CUDA IPC. Without any, it takes NCCL."""


@dataclass
class _Round:
    """Servers that are loaded together, so that the weights are read only once for them all."""

    pausing: set[VllmSampler] = field(default_factory=set)
    paused: list[VllmSampler] = field(default_factory=list)
    all_paused: asyncio.Event = field(default_factory=asyncio.Event)
    transfer: "asyncio.Task[Failures] | None" = None

    def stop_waiting_for(self, server: VllmSampler) -> None:
        self.pausing.discard(server)
        if not self.pausing:
            self.all_paused.set()


class GpuSync:
    """A `WeightSync` for full weights, which go from GPU to GPU in buckets.

    It keeps no copy. A server that returns in mid-run is sent the learner's own weights, and if
    those have changed since they were published, it has to wait for the next version.
    """

    def __init__(
        self,
        receivers: Mapping[VllmSampler, Receiver],
        network: Network,
        on_model_thread: Callable[..., Awaitable[Any]],
    ) -> None:
        self._receivers, self._network, self._on_model_thread = receivers, network, on_model_thread
        self._links: list[Link] = []
        self._round: _Round | None = None
        self._is_closed = False

    async def connect(self) -> None:
        """Link all servers, so that a way which does not work is known before it is needed."""
        await gather(map(links.release, self._receivers))
        failures: Failures = {}
        await self._linked(self._receivers, failures)
        for error in failures.values():
            raise error

    async def close(self) -> None:
        """Leave all groups, and have the servers do so too, as far as they still answer."""

        async def release(server: VllmSampler) -> None:
            with contextlib.suppress(ForkgymError):
                await links.release(server)

        self._is_closed = True
        # NCCL may wait for all members to leave together.
        await gather([self._unlink(self._receivers), *map(release, self._receivers)])

    def stage(self, weights: Weights) -> None:
        """Do nothing, since `load` reads the model itself."""

    async def load(self, server: VllmSampler, weights: Weights) -> None:
        """Send the weights to a server, together with any others that are being loaded."""
        if self._round is None or self._round.all_paused.is_set():
            self._round = _Round()
        together = self._round
        together.pausing.add(server)
        try:
            self._require_current(weights)
            if not await server.has_its_weights():  # it has restarted, or its last update broke off
                await gather([self._unlink([server]), links.release(server)])
            receive = partial(self._receive, server, weights, together)
            await server.replace_weights(receive, weights.version)
        finally:
            together.stop_waiting_for(server)

    async def _receive(self, server: VllmSampler, weights: Weights, together: _Round) -> None:
        together.paused.append(server)
        together.stop_waiting_for(server)
        await together.all_paused.wait()
        if together.transfer is None:
            together.transfer = asyncio.create_task(self._transfer(together.paused, weights))
        failures = await together.transfer
        if server in failures:
            raise failures[server]

    async def _transfer(self, servers: Collection[VllmSampler], weights: Weights) -> Failures:
        """Send the weights to paused servers. A link that fails is left out, and the rest go on."""
        failures: Failures = {}
        working = await self._linked(servers, failures)
        loop = asyncio.get_running_loop()

        def on_all_links(act: Callable[[Link], Coroutine[Any, Any, None]]) -> None:
            step = self._on_each(working, act, failures)
            working[:] = asyncio.run_coroutine_threadsafe(step, loop).result()

        def send() -> None:
            # This is one job of the model's thread, so no update can come between two buckets.
            self._require_current(weights)
            on_all_links(partial(_post_to_all, path="/start_weight_update"))
            for bucket in buckets(weights.tensors(), BUCKET_BYTES):
                # The links read on other streams, which know nothing of the casts on this one.
                torch.cuda.current_stream(self._network.device).synchronize()
                on_all_links(partial(_send, bucket=bucket))
                if not working:
                    return
            on_all_links(partial(_post_to_all, path="/finish_weight_update"))

        await self._on_model_thread(send)
        return failures

    def _require_current(self, weights: Weights) -> None:
        if self._is_closed or self._network.version != weights.version:
            raise OutdatedWeightsError(f"The learner no longer has version {weights.version}.")

    async def _linked(self, servers: Collection[VllmSampler], failures: Failures) -> list[Link]:
        """Return links to exactly these servers, opening those that are not there yet."""
        kept, new = [], []
        for group in self._groups(servers):
            if same := [link for link in self._links if set(link.servers) == set(group)]:
                kept += same
            else:
                new.append(self._new_link(group))
        await self._unlink([server for link in new for server in link.servers])
        self._links += new
        return kept + await self._on_each(new, _open, failures)

    def _groups(self, servers: Collection[VllmSampler]) -> list[list[VllmSampler]]:
        """Divide servers into those that share one broadcast.

        A member that dies in a broadcast leaves the others waiting for good, so one group of all
        would let one death end the run. Servers on several machines share a broadcast for each
        machine, since the network is slow. Servers that are all on one machine each get their own.
        """
        hosts = {_host(server) for server in self._receivers}
        groups: dict[object, list[VllmSampler]] = defaultdict(list)
        for server in servers:
            is_alone = len(hosts) == 1 or self._receivers[server].ipc_cards
            groups[server if is_alone else _host(server)].append(server)
        return list(groups.values())

    def _new_link(self, group: list[VllmSampler]) -> Link:
        if cards := self._receivers[group[0]].ipc_cards:
            return IpcLink(group[0], cards)
        workers = {server: self._receivers[server].workers for server in group}
        return NcclLink(workers, self._network.device)

    async def _unlink(self, servers: Collection[VllmSampler]) -> None:
        """Close every link that has one of these servers."""
        closing = [link for link in self._links if set(link.servers) & set(servers)]
        self._links = [link for link in self._links if link not in closing]
        await gather(link.close() for link in closing)

    async def _on_each(
        self,
        given: list[Link],
        act: Callable[[Link], Coroutine[Any, Any, None]],
        failures: Failures,
    ) -> list[Link]:
        """Do one step on all links at once. Return those that did it, and note the failures."""

        async def one(link: Link) -> None:
            try:
                async with links.deadline(links.STEP_SECONDS):
                    await act(link)
            except ForkgymError as error:
                await self._unlink(link.servers)
                failures.update(dict.fromkeys(link.servers, await _blamed(link, error)))

        await gather(map(one, given))
        return [link for link in given if link.servers[0] not in failures]


def buckets(tensors: Iterable[tuple[str, Tensor]], most_bytes: int) -> Iterator[Bucket]:
    """Collect tensors in their order, and yield them whenever they have reached `most_bytes`."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        bucket[name] = tensor
        size += tensor.nbytes
        if size >= most_bytes:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket


async def _blamed(link: Link, error: ForkgymError) -> ForkgymError:
    """Tell a server's death or silence, which the run survives, from a fault that would recur."""
    are_up = await gather(server.is_up() for server in link.servers)
    if isinstance(error, StalledError) or not all(are_up):
        return ServerLostError(str(error))
    return error


async def _open(link: Link) -> None:
    await link.open()


async def _send(link: Link, bucket: Bucket) -> None:
    await link.send(bucket)


async def _post_to_all(link: Link, path: str) -> None:
    await gather(links.post_once(server, path) for server in link.servers)


def _host(server: VllmSampler) -> str | None:
    return urlsplit(server.client.url).hostname
