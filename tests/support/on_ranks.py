"""Run by torchrun, or alone: several trainings of the toy task. python on_ranks.py MODEL PLAN"""

import atexit
import contextlib
import json
import os
import sys
from pathlib import Path

import forkgym
from tests.support import toy

PF_EXITING = 4  # Linux's flag for a thread that has ended, which it may list for a moment longer


def report_gloo_threads():
    """Name the threads of gloo's that outlive forkgym's exit handler. Any can abort the exit."""
    names = []
    for file in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # it has just gone
            name, fields = file.read_text().split("(", 1)[1].rsplit(")", 1)
            is_exiting = int(fields.split()[6]) & PF_EXITING
            if "gloo" in name and not is_exiting:
                names.append(name)
    sys.stderr.write(f"gloo's threads at the exit: {names}\n")


if __name__ == "__main__":
    atexit.register(report_gloo_threads)  # first, so that it runs last
    usual = toy.settings(sys.argv[1]) | {"validation": {"tasks": 0}, "concurrency": 1}
    for settings in json.loads(sys.argv[2]):
        forkgym.train(**usual | {"tasks_per_step": 2, "steps": 2} | settings)
    sys.stderr.write(f"gloo's interface: {os.getenv('GLOO_SOCKET_IFNAME')}\n")
