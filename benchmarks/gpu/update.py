"""An update's tokens a second, share of the device's peak, and memory, in the shape of Qwen3-1.7B.

`benchmarks/flops.py` says which operations count. `tokens_per_second` counts every episode's
tokens, so it shows the gain from sharing. `share_of_peak` counts a shared token once where the
update is packed, so it shows how well the device is used.
"""

import statistics
from typing import NamedTuple

import torch

from benchmarks.devices import peak_flops, peak_gb, seconds_for
from benchmarks.flops import Tokens, count_work, update_flops
from benchmarks.gpu.batches import flat_group
from benchmarks.gpu.networks import Training, learning_for, make_network
from benchmarks.gpu.report import Report, Row, aim, require
from benchmarks.random_models import QWEN3_1_7B, TINY, Shape
from forkgym.algos import Clipped
from forkgym.engine.learner import PackedLearner


class Batch(NamedTuple):
    length: int
    tasks: int
    episodes: int


class Size(NamedTuple):
    shape: Shape
    batches: list[Batch]
    """The first has the aim. The slowest is last, where running out of time loses least."""
    matrix: int
    """The side of the matrices whose product gives the peak."""


SIZES = {
    "cuda": Size(QWEN3_1_7B, [Batch(8192, 1, 8), Batch(2048, 4, 8), Batch(32768, 1, 2)], 8192),
    "cpu": Size(TINY, [Batch(32, 2, 2)], 128),
}
AIM = 0.4
MOST_REPEATS = 3
ENOUGH_SECONDS = 2


def run(device: str, report: Report) -> None:
    size = SIZES[device]
    peak = peak_flops(torch.device(device), torch.bfloat16, size.matrix)
    for batch in size.batches:
        for packing in (True, False):
            for training in ("lora", "full"):
                with report.case(**batch._asdict(), training=training, packed=packing) as row:
                    measure(size.shape, batch, training, packing, device, row)
                    row["peak_tflops"] = peak / 1e12
                    row["share_of_peak"] = share = row["tflops"] / row["peak_tflops"]
                    if packing and batch is size.batches[0]:
                        target = f"{AIM:.0%} of the peak at {batch.length} tokens ({training})"
                        row |= aim(target, share >= AIM)


def measure(
    shape: Shape, batch: Batch, training: Training, packing: bool, device: str, row: Row
) -> None:
    network = make_network(shape, training, device, packing=packing)
    learner = PackedLearner(network, learning_for(training))
    paths = []
    for task in range(batch.tasks):
        paths += flat_group(task, shape["vocab_size"], episodes=batch.episodes, length=batch.length)

    def update() -> None:
        metrics = learner.update(paths, Clipped())
        require(metrics["grad_norm"] > 0, "The update had no gradient.")
        row["packed_tokens"] = metrics["packed_tokens"]

    # The first update compiles kernels, settles the budget, and allocates the optimiser's state.
    row["first_update_seconds"] = seconds_for(update, network.device)
    timings: list[float] = []
    while len(timings) < MOST_REPEATS and sum(timings) < ENOUGH_SECONDS:
        timings.append(seconds_for(update, network.device))
    seconds = statistics.median(timings)

    work = count_work([Tokens.up_to(path.turns[-1]) for path in paths], shared=packing)
    flops = update_flops(network.model.config, work, lora=training == "lora")
    row |= {
        "update_seconds": seconds,
        "timed_updates": len(timings),
        "tokens_per_second": len(paths) * batch.length / seconds,
        "tflops": flops / seconds / 1e12,
        "peak_gb": peak_gb(network.device),
        "pack_tokens": learner.pack_tokens,
        "recomputes": network.recomputes,
    }
