"""Run by torchrun: forkgym's command line, with faults. python with_faults.py FOLDER ARGUMENTS...

Each file `FOLDER/fault-*.json` describes a fault that strikes once, and is then renamed to
`*.struck`. The rank `rank` has it when its run has recorded `steps` steps, at the next order whose
name ends in `order`: before it carries that out or, with `after`, just after. The `action` is
`die`, or `wait` until the file is deleted.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from forkgym.engine import lifelines
from forkgym.engine.orders import Orders
from forkgym.harness.cli.main import main


def _metrics(folder):
    return [*folder.glob("run/metrics.jsonl"), *folder.glob("runs/*/metrics.jsonl")]


def strike_if_due(folder, order, after):
    recorded = [file.read_text().count("\n") for file in _metrics(folder)]
    recorded = recorded or [0]
    for file in sorted(folder.glob("fault-*.json")):
        try:
            fault = json.loads(file.read_text())
        except FileNotFoundError:  # it has just struck another rank
            continue
        is_here = fault["rank"] == int(os.environ["RANK"]) and order.endswith(fault["order"])
        if is_here and recorded == [fault["steps"]] and fault.get("after", False) == after:
            struck = file.rename(file.with_suffix(".struck"))
            if fault["action"] == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            while struck.exists():
                time.sleep(0.1)


def add_faults(folder):
    register = Orders.register

    def register_with_faults(orders, name, handler):
        def faulty(*arguments):
            strike_if_due(folder, name, after=False)
            result = handler(*arguments)
            strike_if_due(folder, name, after=True)
            return result

        register(orders, name, faulty)

    Orders.register = register_with_faults


if __name__ == "__main__":
    add_faults(Path(sys.argv.pop(1)))
    lifelines.SILENT_SECONDS = int(os.environ.get("SILENT_SECONDS", lifelines.SILENT_SECONDS))
    main()
