"""A learner and a vLLM server take turns on one card, and the weights go over CUDA IPC."""

import torch

from benchmarks.gpu import served
from benchmarks.gpu.learning import Letters
from benchmarks.gpu.report import Report, Row, require, skip

GIB = 2**30
MOST_LEFT_BY_A_SLEEPER = 6 * GIB
"""Its CUDA context stays, and so does the learner's."""
MOST_BESIDE_THE_WEIGHTS = 4 * GIB


def run(device: str, report: Report) -> None:
    if device != "cuda":
        skip("A CPU has no CUDA IPC.")
    with report.case(checks="CUDA IPC and sleep") as row:
        take_turns(device, row)


def take_turns(device: str, row: Row) -> None:
    of_others: list[int] = []
    of_learner: list[int] = []

    def while_learning() -> None:
        free, total = torch.cuda.mem_get_info()
        of_others.append(total - free - torch.cuda.memory_reserved())

    class Watching(Letters):
        def start(self, task):
            of_learner.append(torch.cuda.memory_reserved())
            return super().start(task)

    vllm = {"weight_sync": "ipc", "sleep": True}
    weights = served.train(device, row, vllm, while_learning, Watching)
    row["gib_of_others_while_learning"] = max(of_others) / GIB
    row["gib_of_learner_while_sampling"] = max(of_learner) / GIB
    require(max(of_others) < MOST_LEFT_BY_A_SLEEPER, "The sleeping server has kept its memory.")
    require(
        max(of_learner) < 4 * weights + MOST_BESIDE_THE_WEIGHTS,
        "While the server samples, the learner holds more than its weights in float32.",
    )
