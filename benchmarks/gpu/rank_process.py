"""One rank of the check `ranks`, or its single process: python -m benchmarks.gpu.rank_process PLAN

The plan is a JSON file with the settings of each run. After a run, each rank writes what it has
used of the cards to `OUT/rank-N.json`.
"""

import ctypes
import gc
import json
import os
import signal
import sys
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

import forkgym
from forkgym.engine.settings import place

FUSE = Path("fuse")
"""While this file exists, the last rank dies in its second update."""
_PR_SET_PDEATHSIG = 1


class Babble(forkgym.Env):
    """Say anything."""

    def start(self, task):
        return "Go on."

    def score(self, answer):
        return zlib.crc32(answer.encode("utf-8", "replace")) / 2**32


def main(plan: str) -> None:
    # torchrun gives each rank a session of its own, which would outlive a check that is killed.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    rank, size = place()
    if rank == size - 1 and FUSE.exists():
        _die_in_second_update()
    for settings in json.loads(Path(plan).read_text()):
        gc.collect()
        if torch.cuda.is_initialized():
            for card in range(torch.cuda.device_count()):
                if torch.cuda.max_memory_allocated(card):
                    torch.cuda.reset_peak_memory_stats(card)
        forkgym.train(**settings, env=Babble, quiet=True)
        Path(settings["out"], f"rank-{rank}.json").write_text(json.dumps(_usage()))


def _usage() -> dict[str, Any]:
    """The backend, and the peak memory on each card on which this process has had a tensor."""
    peaks = {}
    for card in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if peak := torch.cuda.max_memory_allocated(card):
            peaks[str(torch.cuda.get_device_properties(card).uuid)] = peak / 2**30
    return {"backend": dist.get_backend() if dist.is_initialized() else None, "peak_gb": peaks}


def _die_in_second_update() -> None:
    updates = 0

    def count(*_: Any) -> None:
        nonlocal updates
        updates += 1
        if updates == 2:
            FUSE.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_pre_hook(count)


if __name__ == "__main__":
    main(sys.argv[1])
