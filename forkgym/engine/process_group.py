"""Enter torch's process group when training starts on several ranks, and leave it at the exit."""

import atexit
import gc
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist


@cache
def join(device: torch.device) -> Any:
    """Enter the group that torchrun or accelerate has set up. Returns a group for orders."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    # Ranks wait here for as long as the rollouts take, which NCCL's watchdog would not allow.
    return dist.new_group(backend="gloo", timeout=timedelta(days=30))


def _leave() -> None:
    """A group's threads end when it is freed. One that outlives Python can abort the process."""
    join.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()
