"""Enter torch's process group when training starts on several ranks, and leave it at the exit.

gloo's threads take the GIL when they let go of a tensor, and a thread that does so once Python has
begun to exit aborts the process. They end only when their group is freed, which
`destroy_process_group` does not do while anything still refers to the group.
"""

import atexit
import gc
import os
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from forkgym.core.ports import loopback_variables

_meshes: dict[str, DeviceMesh] = {}


@cache
def join(device: torch.device) -> Any:
    """Enter the group that torchrun or accelerate has set up. Returns a group for orders."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        _keep_to_loopback()
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    # Ranks wait here for as long as the rollouts take, which NCCL's watchdog would not allow.
    return dist.new_group(backend="gloo", timeout=timedelta(days=30))


def _keep_to_loopback() -> None:
    """If all ranks are on this machine, have them listen where no other machine can reach them."""
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
        for name, value in loopback_variables().items():
            os.environ.setdefault(name, value)


def mesh(device: torch.device) -> DeviceMesh:
    """Return all ranks as a mesh for FSDP. It is made here so that it can be undone at the exit."""
    if device.type not in _meshes:
        _meshes[device.type] = init_device_mesh(device.type, (dist.get_world_size(),))
    return _meshes[device.type]


def _leave() -> None:
    """Free the groups, and so end their threads, before Python begins to shut down."""
    join.cache_clear()
    for each in _meshes.values():
        # DTensor's caches keep a mesh for good, and in recent versions of torch it keeps its group.
        vars(each).get("_pg_registry", {}).clear()
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()
