"""Choose the device that this process computes on."""

import os

import torch

from forkgym.core.errors import UsageError


def device_of(name: str) -> torch.device:
    """Resolve the `compute.device` setting. Raises `UsageError` if there is no such device."""
    if name == "auto":
        gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        return torch.device(gpu if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in (choices := ["cpu", *(["cuda", *gpus] if gpus else [])]):
        raise UsageError(f"compute.device = {name!r}: this machine has {', '.join(choices)}.")
    return torch.device(name)
