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

    @property
    def name(self) -> str:
        return self.module.rpartition(".")[2]


def run_checks(checks: Sequence[Check], device: str, path: Path, seconds: float) -> None:
    """Run the checks in order within so many seconds, and write their results to a new file."""
    Report.create(path, [check.name for check in checks])
    scale = seconds / sum(check.seconds for check in checks)
    deadline = time.monotonic()
    for check in checks:
        began = time.monotonic()
        deadline += check.seconds * scale
        print(f"{check.name}: {deadline - began:.0f} s at most", flush=True)
        error = _run_in_own_process(check, device, path, deadline - began)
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
