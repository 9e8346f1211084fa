"""Clocks and peaks that mean the same on a CPU and on a GPU."""

import resource
import time
from collections.abc import Callable

import torch
from torch.nn.functional import linear


def now(device: torch.device) -> float:
    """Read the clock once the device has finished its work, which a GPU only queues."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds_for(work: Callable[[], object], device: torch.device) -> float:
    began = now(device)
    work()
    return now(device) - began


def peak_gb(device: torch.device) -> float:
    """The most memory that tensors have held on a GPU, or the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def peak_flops(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """Measure the operations a second of the fastest product of two square matrices."""
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    operands = [(left, right)]
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # On AMD's processors oneDNN is faster than torch's default, and forkgym uses it.
        operands.append((left.to_mkldnn(), right.to_mkldnn()))
    timings = []
    for pair in operands:
        timings += [seconds_for(lambda pair=pair: linear(*pair), device) for _ in range(10)]
    return 2 * size**3 / min(timings)
