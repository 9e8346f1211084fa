"""An update that really runs out of memory recovers, and has the gradient that it should have."""

import math
import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path as File
from typing import NamedTuple

import torch

from benchmarks.gpu.batches import flat_group
from benchmarks.gpu.networks import Training, learning_for, make_network, release_memory
from benchmarks.gpu.report import Report, Row, require
from benchmarks.random_models import QWEN3_1_7B, TINY, Shape
from forkgym.algos import Clipped
from forkgym.core.batch import Path
from forkgym.engine.learner import PackedLearner


class Size(NamedTuple):
    shape: Shape
    training: Training
    length: int
    """Of each of 8 episodes."""
    spare_gb: float
    """The memory left beside the model: too little for the batch, and enough for an episode."""


SIZES = {
    "cuda": Size(QWEN3_1_7B, "lora", length=1024, spare_gb=8),
    "cpu": Size(TINY | {"intermediate_size": 4096}, "float32", length=256, spare_gb=0.125),
}
WHOLE_BATCH = 2**14
NORM_TOLERANCE = 0.02


def run(device: str, report: Report) -> None:
    size = SIZES[device]
    with report.case(length=size.length, spare_gb=size.spare_gb) as row:
        recover(size, device, row)


def recover(size: Size, device: str, row: Row) -> None:
    def new_learner() -> PackedLearner:
        network = make_network(size.shape, size.training, device)
        return PackedLearner(network, learning_for(size.training, pack_tokens=WHOLE_BATCH))

    paths = flat_group(0, size.shape["vocab_size"], episodes=8, length=size.length)
    learner = new_learner()
    with spare_memory(size.spare_gb, device):
        require(_runs_out(learner, paths), "The batch fits, so there was nothing to recover from.")
        release_memory(device)
        row["grad_norm"] = learner.update(paths, Clipped())["grad_norm"]
        row["pack_tokens"] = learner.pack_tokens
        row["recomputes"] = learner.network.recomputes
        # The optimiser's state now takes memory too.
        row["next_grad_norm"] = learner.update(paths, Clipped())["grad_norm"]

    del learner
    row["expected_grad_norm"] = new_learner().update(paths, Clipped())["grad_norm"]
    is_same = math.isclose(row["grad_norm"], row["expected_grad_norm"], rel_tol=NORM_TOLERANCE)
    require(is_same, "The gradient is not that of an update with enough memory.")


def _runs_out(learner: PackedLearner, paths: Sequence[Path]) -> bool:
    """Try `backward`, which unlike `update` does not recover."""
    try:
        learner.backward(paths, Clipped())
    except (RuntimeError, MemoryError) as error:
        is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (is_full or "allocate memory" in str(error)):
            raise
        return True
    finally:
        for parameter in learner.parameters.values():
            parameter.grad = None
    return False


@contextmanager
def spare_memory(gigabytes: float, device: str) -> Iterator[None]:
    """Make allocations fail once this process has grown by so much."""
    release_memory(device)
    spare = int(gigabytes * 2**30)
    limit = _limit_on_gpu if device == "cuda" else _limit_on_cpu
    with limit(spare):
        yield


@contextmanager
def _limit_on_gpu(spare: int) -> Iterator[None]:
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextmanager
def _limit_on_cpu(spare: int) -> Iterator[None]:
    """Linux refuses to map more private memory than `RLIMIT_DATA`."""
    data_pages = int(File("/proc/self/statm").read_text().split()[5])
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (data_pages * resource.getpagesize() + spare, usual[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, usual)
