"""Enter torch's process group when training starts on several ranks, and leave it at the exit.

gloo's threads take the GIL when they let go of a tensor, and a thread that does so once Python has
begun to exit aborts the process. They end only when their group is freed, which
`destroy_process_group` does not do while anything still refers to the group.
"""

import atexit
import gc
import ipaddress
import os
import secrets
import socket
from datetime import timedelta
from functools import cache
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from forkgym.core.errors import UsageError
from forkgym.core.ports import keep_to_loopback
from forkgym.engine.lifelines import lifelines
from forkgym.engine.rendezvous import below, is_one_host, job_store
from forkgym.engine.settings import place

_meshes: dict[str, DeviceMesh] = {}
_COLLECTIVE_TIMEOUT = timedelta(hours=1)
"""The lifelines notice a lost rank, so this only ends a hang. NCCL's own 10 minutes can pass while
a rank reads a checkpoint or compiles a kernel."""


def join(device: torch.device) -> Any:
    """Enter the group that torchrun or accelerate has set up. Returns a group for orders.

    Every rank calls this once in a run, on its model thread. It waits with no time limit until all
    have, since the first rank may be starting servers.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)  # for this thread, and each run has a new one
    if place()[0] == 0:
        _check_devices(device)
    else:
        lifelines().answer(lambda _: device.type)
    lifelines().share("All are here.")
    return _enter(device.type)


def _check_devices(own: torch.device) -> None:
    for rank, kind in lifelines().ask("What do you compute on?").items():
        if kind != own.type:
            raise UsageError(
                f"{rank} computes on {kind}, and the first rank on {own.type}. Check that torch "
                "sees the GPUs on both hosts, or set compute.device."
            )


@cache
def _enter(device_type: str) -> Any:
    if not dist.is_initialized():
        _choose_interface()
        rank, size = place()
        # The keys of the attempts before a restart are still in the store.
        store = below(lifelines().share(secrets.token_hex(8)), job_store())
        backend = "nccl" if device_type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT
        )
        atexit.register(_leave)
    # Ranks wait here for as long as the rollouts take, which NCCL's watchdog would not allow.
    return dist.new_group(backend="gloo", timeout=timedelta(days=30))


def _choose_interface() -> None:
    """Have the ranks listen where all ranks can reach them and, on one host, nobody else can."""
    if is_one_host():
        keep_to_loopback()
        return
    # gloo listens at the address of the host's name, which Debian and Ubuntu map to 127.0.1.1. The
    # lifelines show an address that works. Ranks beside the first need to be told theirs.
    outward = [line.address for line in lifelines().lines if not _is_loopback(line.address)]
    own_address = next(iter(outward), None)
    first_address = lifelines().share(own_address)
    interface = _interface_with(own_address or first_address)
    if interface and _is_loopback(socket.gethostname()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _is_loopback(host: str) -> bool:
    """Whether gloo would take a name or an address for loopback, as it does an unknown name."""
    try:
        found = socket.getaddrinfo(host, None)
    except OSError:
        return True
    return any(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def _interface_with(address: str | None) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return None


def mesh(device: torch.device) -> DeviceMesh:
    """Return all ranks as a mesh for FSDP. It is made here so that it can be undone at the exit."""
    if device.type not in _meshes:
        _meshes[device.type] = init_device_mesh(device.type, (dist.get_world_size(),))
    return _meshes[device.type]


def _leave() -> None:
    """Free the groups, and so end their threads, before Python begins to shut down."""
    # NCCL may wait below for a collective that a failed rank has left, until the others end.
    for line in lifelines().lines:
        line.cut()
    _enter.cache_clear()
    for each in _meshes.values():
        # DTensor's caches keep a mesh for good, and in recent versions of torch it keeps its group.
        vars(each).get("_pg_registry", {}).clear()
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()
