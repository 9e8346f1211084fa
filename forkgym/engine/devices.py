"""Choose the device that this process computes on."""

import os

import torch

from forkgym.core.errors import UsageError
from forkgym.engine.settings import place


def device_of(name: str) -> torch.device:
    """Resolve the `compute.device` setting. Among several ranks, each gets a GPU of its own.

    Raises:
        UsageError: If there is no such device, or if two ranks would share a GPU.
    """
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    gpus = [f"cuda:{index}" for index in range(count)]
    choices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name != "auto" and name not in choices:
        raise UsageError(f"compute.device = {name!r}: this machine has {', '.join(choices)}.")
    if name not in gpus:
        return torch.device("cuda", _own_gpu(count))
    if _ranks_here() > 1:
        raise UsageError(
            f"compute.device = {name!r} would put {_ranks_here()} ranks on one GPU. Unset it, and "
            "choose their GPUs with CUDA_VISIBLE_DEVICES."
        )
    return torch.device(name)


def _own_gpu(count: int) -> int:
    """This rank's GPU, among the `count` that it sees."""
    if _ranks_here() == 1:
        return 0
    # Slurm can start the ranks itself, and show each one only its own GPU. If it has shown two
    # ranks the same one, NCCL refuses them.
    is_slurm_task = "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    if count == 1 and is_slurm_task:
        return 0
    if _ranks_here() > count:
        raise UsageError(
            f"This machine has {_ranks_here()} ranks, each of which needs a GPU, and they see "
            f"{count}. Start fewer ranks, or check CUDA_VISIBLE_DEVICES."
        )
    return _local_rank()


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)


def _ranks_here() -> int:
    """The number of ranks on this machine, as far as this rank can know it."""
    _, world_size = place()
    if world_size == 1:
        return 1
    return int(os.environ.get("LOCAL_WORLD_SIZE") or _local_rank() + 1)
