"""The two ways in which a bucket of tensors gets into servers: NCCL and CUDA IPC.

Both use vLLM's unpacked format, with one transfer for each tensor. Its packed format for IPC has
changed from one version to the next.
"""

import asyncio
import base64
import contextlib
import itertools
import pickle
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.core.concurrency import Worker, gather
from forkgym.core.errors import ForkgymError, PolicyError
from forkgym.core.llm_client.client import InternalError
from forkgym.harness.backends.gpu_sync.nccl import Broadcaster

Bucket = Mapping[str, Tensor]
"""Some of a model's weights, by their names in a checkpoint."""

STEP_SECONDS = 120.0
"""The limit for forming a group, or for one bucket. Either takes seconds."""
_SECONDS_TO_LEAVE = 15.0


class StalledError(ForkgymError):
    """A server did not do its part of a transfer in time."""


@contextlib.asynccontextmanager
async def deadline(seconds: float) -> AsyncIterator[None]:
    """Raise `StalledError` if the block takes longer. NCCL itself would wait for ever."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise StalledError(f"The transfer of weights stood still for {seconds:g} s.") from None


async def post_once(server: VllmSampler, path: str, body: dict[str, Any] | None = None) -> None:
    """Call one of the transfer's routes. A repeated call would wait for data that never come."""
    root = server.client.url.removesuffix("/v1")
    await server.client.post(root + path, body or {}, retry=False)


async def release(server: VllmSampler) -> None:
    """Have a server leave its group, and end any update that was broken off.

    Raises:
        StalledError: If the server is still waiting inside a broadcast.
    """
    async with deadline(_SECONDS_TO_LEAVE):
        try:
            await post_once(server, "/shutdown_weight_transfer_engine")
        except InternalError:  # vLLM refuses during an update
            await post_once(server, "/finish_weight_update")
            await post_once(server, "/shutdown_weight_transfer_engine")


class NcclLink:
    """One NCCL group of the learner and all the workers of some servers."""

    def __init__(self, workers: Mapping[VllmSampler, int], device: torch.device) -> None:
        """`workers` says how many GPUs each server has, and `device` is the learner's."""
        self.servers = list(workers)
        self._workers, self._device = list(workers.values()), device
        self._thread = Worker()
        self._broadcaster: Broadcaster | None = None

    async def open(self) -> None:
        """Form the group. Every member must be joining at the same time."""
        self._broadcaster = await self._thread.call(Broadcaster, self._device)
        *first_ranks, size = itertools.accumulate(self._workers, initial=1)
        unique_id = base64.b64encode(self._broadcaster.unique_id).decode()
        group = {"nccl_unique_id_b64": unique_id, "world_size": size, "packed": False}
        calls = [self._thread.call(self._broadcaster.join, size)]
        for server, rank in zip(self.servers, first_ranks, strict=True):
            body = {"init_info": group | {"rank_offset": rank}}
            calls.append(post_once(server, "/init_weight_transfer_engine", body))
        await gather(calls)

    async def send(self, bucket: Bucket) -> None:
        """Broadcast a bucket, and return when the servers have loaded it."""
        assert self._broadcaster is not None
        body = {"update_info": _described(bucket)}
        calls = [post_once(server, "/update_weights", body) for server in self.servers]
        await gather([*calls, self._thread.call(self._broadcaster.broadcast, [*bucket.values()])])

    async def close(self) -> None:
        """Leave the group, even in the middle of a broadcast."""
        self._thread.stop()
        if self._broadcaster is not None:
            # On a thread that may be left behind, since NCCL can hang in this as well.
            with contextlib.suppress(StalledError):
                async with deadline(_SECONDS_TO_LEAVE):
                    await Worker().call(self._broadcaster.abort)


class IpcLink:
    """Lets one server read tensors in the learner's own GPU memory.

    NCCL refuses two members on one card, so this is the way to a server that shares the learner's.
    """

    def __init__(self, server: VllmSampler, cards: Sequence[torch.device]) -> None:
        """`cards` are those of the server's workers, each of which reads only its own card."""
        self.servers = [server]
        self._cards = cards

    async def open(self) -> None:
        body = {"init_info": {"packed": False}}
        await post_once(self.servers[0], "/init_weight_transfer_engine", body)

    async def send(self, bucket: Bucket) -> None:
        """Share a bucket, and return when the server has loaded it."""
        # The server may hold on to a tensor until a later bucket completes its layer. torch counts
        # one reader for each handle, and keeps the memory for it. So each reader gets copies and
        # handles of its own, and no buffer is ever reused.
        copies = {card: _copied(bucket, card) for card in self._cards}
        handles = [
            {_uuid(card): reduce_tensor(own[name])[1] for card, own in copies.items()}
            for name in bucket
        ]
        pickled = base64.b64encode(pickle.dumps(handles)).decode()
        body = {"update_info": _described(bucket) | {"ipc_handles_pickled": pickled}}
        try:
            await post_once(self.servers[0], "/update_weights", body)
        except PolicyError as error:
            raise PolicyError(
                f"{error} CUDA IPC needs a server on the learner's card. To do without it, set "
                "vllm.weight_sync=disk."
            ) from None
        del copies
        torch.cuda.ipc_collect()

    async def close(self) -> None:
        """There is nothing to leave."""


def _described(bucket: Bucket) -> dict[str, Any]:
    """What a server must be told of the tensors that are about to arrive."""
    return {
        "names": list(bucket),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }


def _copied(bucket: Bucket, card: torch.device) -> Bucket:
    copies = {name: tensor.to(card, copy=True) for name, tensor in bucket.items()}
    torch.cuda.current_stream(card).synchronize()
    return copies


def _uuid(card: torch.device) -> str:
    """A card's name in every process, whichever cards that process can see."""
    return str(torch.cuda.get_device_properties(card).uuid)
