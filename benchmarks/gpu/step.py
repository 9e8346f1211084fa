"""A whole step of GRPO against TRL's, with LoRA in bfloat16 and episodes of several tool calls."""

from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.devices import peak_flops
from benchmarks.gpu.networks import release_memory
from benchmarks.gpu.report import Report, Row, aim, require
from benchmarks.random_models import QWEN3_1_7B, TINY, Shape
from benchmarks.whole_step.figures import Setup
from benchmarks.whole_step.with_forkgym import with_forkgym
from benchmarks.whole_step.with_trl import with_trl
from benchmarks.whole_step.workloads import TASKS, Workload, long_workload


class Size(NamedTuple):
    shape: Shape
    workload: dict[str, int]
    """Arguments of `long_workload`."""
    matrix: int
    """The side of the matrices whose product gives the peak."""


SIZES = {
    # Half the usual turns, since both trainers must make two steps within the check's time.
    "cuda": Size(QWEN3_1_7B, {"turns": 5}, 8192),
    "cpu": Size(
        TINY,
        {"episodes": 2, "turns": 3, "document_words": 8, "reply_tokens": 10, "result_words": 8},
        128,
    ),
}
TRL_SETTINGS = {"per_device_train_batch_size": 4}


def run(device: str, report: Report) -> None:
    size = SIZES[device]
    peak = peak_flops(torch.device(device), torch.bfloat16, size.matrix)
    setup = Setup(device=device, dtype="bfloat16", warmup_steps=1, peak_flops=peak)
    workload = long_workload(Path("model"), size.shape, torch.device(device), **size.workload)

    release_memory(device)
    with report.case(trainer="trl") as theirs:
        theirs |= with_trl(workload, setup, TRL_SETTINGS)
        _require_every_turn(theirs, workload)
    release_memory(device)
    with report.case(trainer="forkgym") as ours:
        ours |= with_forkgym(workload, setup)
        _require_every_turn(ours, workload)
        if "error" not in theirs:
            require(ours["tokens"] == theirs["tokens"], "The trainers' episodes differ in length.")
            ours["speedup"] = theirs["step"] / ours["step"]
            ours |= aim("a whole step ahead of TRL's", ours["speedup"] > 1)


def _require_every_turn(row: Row, workload: Workload) -> None:
    expected = TASKS * workload.episodes * workload.turns
    require(row["turns"] == expected, f"It should have played {expected} turns.")
