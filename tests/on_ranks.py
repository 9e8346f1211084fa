"""Run by torchrun, or alone: several trainings of the toy task. python on_ranks.py MODEL PLAN"""

import atexit
import json
import sys
from pathlib import Path

import forkgym
from tests import toy


def report_threads():
    """One of gloo's that is still at work can abort the exit."""
    names = [file.read_text().strip() for file in Path("/proc/self/task").glob("*/comm")]
    print("Threads at the exit:", *names, file=sys.stderr)


if __name__ == "__main__":
    atexit.register(report_threads)
    usual = toy.settings(sys.argv[1]) | {"validation": {"tasks": 0}, "concurrency": 1}
    for settings in json.loads(sys.argv[2]):
        forkgym.train(**usual | {"tasks_per_step": 2, "steps": 2} | settings)
