"""Run each check in a process of its own, and end one that overruns its time."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.report import Report

_ROOT = Path(__file__).resolve().parents[2]
_SECONDS_TO_DIE = 5


class Check(NamedTuple):
    module: str
    """It has a function `run(device, report)`."""
    seconds: float
    """Its share of the time limit. It also gets what earlier checks have left unused."""
    cards: int = 1
    """With fewer GPUs than this, the check is skipped. A rehearsal on the CPU needs none."""
    is_extra: bool = False
    """Whether a check of one card needs more than the usual packages, such as vLLM."""

    @property
    def shares_the_limit(self) -> bool:
        """Extra checks and those of several cards have their `seconds` on top of the time limit."""
        return self.cards == 1 and not self.is_extra

    @property
    def name(self) -> str:
        return self.module.rpartition(".")[2]


def run_checks(
    checks: Sequence[Check], device: str, path: Path, seconds: float, stretch: float = 1.0
) -> None:
    """Run the checks, and write their results to a new file.

    Those that share the time limit run first, within `seconds`. Each of the others then has
    `stretch` times its own seconds.
    """
    Report.create(path, [check.name for check in checks])
    sharing = [check for check in checks if check.shares_the_limit]
    deadline = time.monotonic()
    for check in sharing:
        deadline += seconds * check.seconds / sum(each.seconds for each in sharing)
        _run_check(check, device, path, deadline - time.monotonic())

    others = [check for check in checks if not check.shares_the_limit]
    cards = count_cards() if others and device == "cuda" else None
    for check in others:
        if cards is not None and cards < check.cards:
            print(f"{check.name}:", flush=True)
            report = Report(path, check.name)
            report.skip(f"Too few GPUs: it needs {check.cards}, and torch sees {cards}.")
            report.finish(None, seconds=0)
        else:
            _run_check(check, device, path, check.seconds * stretch)


def count_cards() -> int:
    """Ask torch for the number of GPUs, in another process, so that this one holds no card."""
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(command, env=_environment()).split()[-1])


def _run_check(check: Check, device: str, path: Path, seconds: float) -> None:
    began = time.monotonic()
    print(f"{check.name}: {seconds:.0f} s at most", flush=True)
    error = _run_in_own_process(check, device, path, seconds)
    Report(path, check.name).finish(error, seconds=time.monotonic() - began)


def _run_in_own_process(check: Check, device: str, path: Path, seconds: float) -> str | None:
    """Return why the process did not end well, if it did not."""
    arguments = [check.module, check.name, device, str(path), str(seconds)]
    # The check's own folder, which may hold gigabytes of weights, goes even if it is killed.
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "benchmarks.gpu.worker", *arguments, scratch]
        process = subprocess.Popen(
            command, cwd=_ROOT, env=_environment(), stdin=subprocess.DEVNULL, process_group=0
        )
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"It ran out of time after {seconds:.0f} s."
        finally:
            _kill_group(process)
    return f"Its process ended with code {code}." if code else None


def _environment() -> dict[str, str]:
    # The checks start elsewhere than this process did, so its import path must be absolute.
    import_path = [os.path.abspath(entry) for entry in sys.path]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(import_path),
        # Without a network, any request to the hub would wait for its timeout.
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


def _kill_group(process: subprocess.Popen) -> None:
    """End the check together with torch's compilers, which it may have started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    # A process that is stuck in the GPU's driver cannot die, and must not hold up the rest.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_DIE)
