"""Choose how a run's weights go to its servers, from what each server says of itself."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

import torch

from forkgym.agents.settings import WEIGHT_SYNCS
from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.agents.vllm.weight_sync import WeightSync
from forkgym.core.concurrency import gather
from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.llm_client.retries import retried
from forkgym.core.loading import load_object, located
from forkgym.core.ports import is_loopback, keep_to_loopback
from forkgym.engine.adapters import has_stacked_experts
from forkgym.engine.network import Network
from forkgym.engine.settings import place
from forkgym.harness.backends.backend import Backend
from forkgym.harness.backends.cards import server_devices
from forkgym.harness.backends.disk_sync import DiskSync
from forkgym.harness.backends.gpu_sync.backends import card_positions
from forkgym.harness.backends.gpu_sync.sync import GpuSync, Receiver
from forkgym.harness.config.schema import TrainConfig

_WAYS = {"nccl": "NCCL", "ipc": "CUDA IPC"}
_16_BITS = {"torch.bfloat16": torch.bfloat16, "torch.float16": torch.float16}


@dataclass(frozen=True)
class SyncChoice:
    """The way that a run's weights take."""

    sync: WeightSync
    dtype: torch.dtype | None = None
    """What full weights are cast to. An adapter is small, and is sent as it is."""
    line: str | None = None
    """What to tell the user. There is nothing to say about an adapter."""
    has_cpu_server: bool = False


@dataclass(frozen=True)
class _ServerInfo:
    """A server's own account of itself. The defaults are safe for one that gives none."""

    dtype: torch.dtype = torch.float32
    backend: str | None = None
    """That of its `--weight-transfer-config`."""
    workers: int = 1
    is_on_cpu: bool = False


def own_weight_sync(config: TrainConfig) -> WeightSync | None:
    """Make the user's class, if `vllm.weight_sync` names one. Raises `UsageError` if it is bad."""
    name = config.vllm.weight_sync
    if name in _WAYS and config.learner.lora_rank:
        raise UsageError(
            f"vllm.weight_sync={name} is for full weights, since vLLM reads adapters only from "
            "files. Unset it, or set learner.lora_rank=0."
        )
    if name is None or name in WEIGHT_SYNCS:
        return None
    kind = load_object(name)
    if not (isinstance(kind, type) and issubclass(kind, WeightSync)):
        raise UsageError(f"vllm.weight_sync: {name} must be a class with `stage` and `load`.")
    try:
        return kind()
    except Exception as error:
        raise UsageError(f"Cannot make the weight sync {name}: {located(error)}") from error


async def choose_sync(
    backend: Backend,
    config: TrainConfig,
    servers: Sequence[VllmSampler],
    network: Network,
    own: WeightSync | None,
) -> SyncChoice:
    """Choose the fastest way that works, and connect it. `backend` closes it again.

    Raises:
        UsageError: If `vllm.weight_sync` asks for NCCL or CUDA IPC, and that does not work. Or if
            a server would be spoiled by new weights.
    """
    if config.learner.lora_rank:
        return SyncChoice(own or DiskSync())
    infos = dict(zip(servers, await gather(map(_info_of, servers)), strict=True))
    has_cpu_server = any(info.is_on_cpu for info in infos.values())
    # That build repacks experts for its kernel only when it starts (0.32, `_setup_kernel`). After
    # any reload, even of its own files, it computes with scrambled experts.
    if has_cpu_server and has_stacked_experts(network.model):
        raise UsageError(
            "vLLM's build for CPUs cannot take new weights for a mixture of experts. Use a server "
            "on a GPU, or the built-in sampler."
        )
    dtypes = {info.dtype for info in infos.values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    if own:
        sync, how = own, f"by {type(own).__name__}."
    else:
        sync, how = await _built_in(backend, config, infos, network)
    line = f"Full weights go to vLLM in {str(dtype).removeprefix('torch.')}, {how}"
    return SyncChoice(sync, dtype, line, has_cpu_server)


async def _built_in(
    backend: Backend, config: TrainConfig, infos: dict[VllmSampler, _ServerInfo], network: Network
) -> tuple[WeightSync, str]:
    """The best of forkgym's own ways, and the words for it."""
    asked = config.vllm.weight_sync
    if asked == "disk":
        return DiskSync(), "through the disk."
    try:
        sync = await _connected(backend, config, infos, network)
    except ForkgymError as error:
        if asked:
            raise UsageError(f"vllm.weight_sync={asked} does not work here. {error}") from None
        return DiskSync(), f"through the disk. {error}"
    used = {info.backend for info in infos.values()}
    ways = " and ".join(way for name, way in _WAYS.items() if name in used)
    return sync, f"over {ways}."


async def _info_of(server: VllmSampler) -> _ServerInfo:
    client = server.client
    root = client.url.removesuffix("/v1")
    try:
        # The first answer is slow, since vLLM lists its machine's packages for it.
        page = await retried(lambda: client.page(f"{root}/server_info?config_format=json"), 2)
        settings = page["vllm_config"]
        return _ServerInfo(
            dtype=_16_BITS.get(settings["model_config"]["dtype"], torch.float32),
            backend=(settings.get("weight_transfer_config") or {}).get("backend"),
            workers=int((await client.page(f"{root}/get_world_size"))["world_size"]),
            is_on_cpu=settings["device_config"]["device"] == "cpu",
        )
    except (ForkgymError, LookupError, TypeError):
        return _ServerInfo()


async def _connected(
    backend: Backend, config: TrainConfig, infos: dict[VllmSampler, _ServerInfo], network: Network
) -> GpuSync:
    """Link the learner's GPU to the servers', or raise a `ForkgymError` that says why not."""
    if not _is_gpu(network.device):
        raise UsageError("The learner is not on a GPU.")
    asked = config.vllm.weight_sync
    devices = server_devices(config) or [None] * len(infos)
    receivers = {}
    for (server, info), own in zip(infos.items(), devices, strict=True):
        if info.backend not in ([asked] if asked else _WAYS):
            flag = f"""--weight-transfer-config '{{"backend": "{asked or "nccl"}"}}'"""
            raise UsageError(f"{server.client.url} was started without {flag}.")
        cards = _ipc_cards(info.workers, own, network.device) if info.backend == "ipc" else ()
        receivers[server] = Receiver(info.workers, cards)
    _choose_interface([server for server, info in infos.items() if info.backend == "nccl"])
    sync = GpuSync(receivers, network, backend.run)
    try:
        await sync.connect()
    except ForkgymError as error:
        await sync.close()
        raise UsageError(
            f"{error} The learner and the servers need the same version of NCCL, which "
            "VLLM_NCCL_SO_PATH chooses for both, and separate cards. NCCL_DEBUG=WARN tells more."
        ) from None
    backend.push_async_callback(sync.close)
    return sync


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _ipc_cards(workers: int, devices: str | None, own: torch.device) -> tuple[torch.device, ...]:
    """The cards of a server's workers. A wrong guess about a user's server fails in the server."""
    if devices is None and workers == 1:
        return (own,)
    positions = card_positions(devices)[:workers] if devices else list(range(workers))
    count = torch.cuda.device_count()
    cards = [torch.device("cuda", n) for n in positions if n is not None and n < count]
    if len(cards) < workers:
        raise UsageError("CUDA IPC needs all of a server's cards to be visible to the learner.")
    return tuple(cards)


def _choose_interface(servers: Sequence[VllmSampler]) -> None:
    """Keep NCCL on the loopback address if it can be, or make sure that it is not kept there.

    NCCL reads its variable once in a process, and several ranks have used NCCL by now.
    """
    _, ranks = place()
    if all(is_loopback(urlsplit(server.client.url).hostname or "") for server in servers):
        if ranks == 1:
            keep_to_loopback()
    elif os.environ.get("NCCL_SOCKET_IFNAME") == "lo":
        raise UsageError(
            "NCCL is kept to this machine's loopback address. To let it reach the servers, set "
            "NCCL_SOCKET_IFNAME to the interface of your private network."
        )
