"""The program of one learner that `--gpus` starts: `python -m ... FOLDER`.

It reads its job from the folder, and leaves any failure there for the launcher to show. Its
standard input is a pipe from the launcher, on which a byte means Ctrl-C.
"""

import logging
import math
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.exiting import exit_promptly
from forkgym.core.redaction import masked_error
from forkgym.engine.settings import place
from forkgym.harness.launch.job import JOB_FILE, Failure, Job

_ECHO_SECONDS = 1


def main(folder: Path) -> NoReturn:
    logging.basicConfig(format="%(message)s")
    rank, _ = place()
    if rank:  # the first rank gives the warnings about settings
        logging.getLogger("forkgym.harness").setLevel(logging.ERROR)
    try:
        _listen_to_launcher()
        _train(pickle.loads((folder / JOB_FILE).read_bytes()))
    except (Exception, KeyboardInterrupt) as error:
        draft = folder / f"{rank}.draft"
        draft.write_bytes(pickle.dumps(_failure(error, rank)))
        draft.rename(draft.with_suffix(".failure"))
        exit_promptly(1)
    exit_promptly(0)


def _failure(error: BaseException, rank: int) -> Failure:
    # The other ranks repeat the first one's error at once, and its own words are the better ones.
    now = time.time() + (_ECHO_SECONDS if rank else 0)
    if isinstance(error, KeyboardInterrupt):
        return Failure("interrupted", f"Rank {rank} was interrupted.", now)
    if isinstance(error, UsageError):
        return Failure("usage", str(error), now)
    if loss := _lost_rank():
        return Failure("lost", loss, math.inf)  # that rank's own report says more, if there is one
    if isinstance(error, ForkgymError | OSError):
        return Failure("stopped", str(error), now)
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Failure("crashed", masked_error(f"Rank {rank} has crashed.\n{trace}"), now)


def _lost_rank() -> str | None:
    """What this rank knows of another that has gone. Its own error then follows from that."""
    if place()[1] == 1:
        return None
    from forkgym.engine.lifelines import lifelines

    lines = lifelines().lines if lifelines.cache_info().currsize else []
    return next((line.loss for line in lines if line.loss), None)


def _train(job: Job) -> None:
    from forkgym.harness import api

    if job.command == "sft":
        api.sft(job.config, **job.settings)
    else:
        api.train(job.config, dry_run=job.dry_run, **job.settings)


def _listen_to_launcher() -> None:
    """Take the pipe off standard input, where a program that an episode starts might read it."""
    pipe = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return  # torchrun ends the node's other ranks with its first

    def listen() -> None:
        while os.read(pipe, 1):
            os.kill(os.getpid(), signal.SIGINT)
        os._exit(1)  # the launcher is gone, even if by a kill, and nothing may outlive it

    # A process inherits that SIGINT is ignored from a shell's `&`, and blocked from a Ray actor.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    threading.Thread(target=listen, daemon=True).start()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
