"""torchrun without its own report: `python -m ... FOLDER ARGUMENTS`.

torchrun follows a rank's error with two screens of its own. Here the launcher shows the error, and
needs only to hear of the ranks that were killed, and so could say nothing themselves.
"""

import logging
import pickle
import signal
import sys
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from forkgym.harness.launch.job import Failure


def main(folder: Path, arguments: list[str]) -> int:
    logging.disable(logging.ERROR)
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except SignalException:
        return 1
    except ChildFailedError as error:
        for rank, ending in error.failures.items():
            report = folder / f"{rank}.failure"
            # torchrun itself sends SIGTERM to the ranks that outlive another.
            if ending.exitcode < 0 and ending.exitcode != -signal.SIGTERM and not report.exists():
                said = f"Rank {rank} was ended by {ending.signal_name()}."
                report.write_bytes(pickle.dumps(Failure("lost", said, time=0)))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
