"""Check forkgym on one GPU, and measure its speed there, in under ten minutes and with no download.

Each check runs in a process of its own, so that a fault or a hang costs no later check. Each result
is written as soon as it is known. Exits with 1 if a check fails. A missed aim is only reported.
Checks that need several GPUs or vLLM come last and take further time. Where the machine lacks what
they need, they are skipped with the reason.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.gpu.report import PASSED, SKIPPED, Report
from benchmarks.gpu.runner import Check, run_checks

CHECKS = [
    Check("benchmarks.gpu.machine", seconds=20),
    Check("benchmarks.gpu.gradient", seconds=120),
    Check("benchmarks.gpu.learning", seconds=70),
    Check("benchmarks.gpu.update", seconds=160),
    Check("benchmarks.gpu.sampling", seconds=45),
    Check("benchmarks.gpu.step", seconds=115),
    Check("benchmarks.gpu.memory", seconds=40),
    Check("benchmarks.gpu.ranks", seconds=600, cards=2),
    Check("benchmarks.gpu.launch", seconds=1200, cards=2),
    Check("benchmarks.gpu.nccl", seconds=600, cards=2),
    Check("benchmarks.gpu.ipc", seconds=400, is_extra=True),
]
MINUTES = sum(check.seconds for check in CHECKS if check.shares_the_limit) / 60


def main() -> int:
    names = [check.name for check in CHECKS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--json", type=Path, required=True, help="the file for the results")
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu rehearses the same code at tiny sizes, where speeds mean nothing",
    )
    parser.add_argument("--checks", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--minutes",
        type=float,
        default=MINUTES,
        help="the time limit, which the chosen checks of one GPU share (default: %(default)s). "
        "The further time of the other checks changes in proportion",
    )
    options = parser.parse_args()

    chosen = [check for check in CHECKS if check.name in options.checks]
    stretch = options.minutes / MINUTES
    run_checks(chosen, options.device, options.json.resolve(), options.minutes * 60, stretch)

    reports = [Report(options.json, check.name) for check in chosen]
    print(f"\nThe results are in {options.json}.")
    for report in reports:
        print(report.summary())
    return int(any(report.status not in (PASSED, SKIPPED) for report in reports))


if __name__ == "__main__":
    sys.exit(main())
