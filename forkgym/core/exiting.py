"""End the process although the user's code has left a thread running."""

import atexit
import os
import sys
import threading
from typing import NoReturn

_GRACE_SECONDS = 3.0


def exit_promptly(status: int) -> NoReturn:
    """Exit as usual, but wait only briefly for other threads.

    Python waits for every thread that is not a daemon, and only then runs the exit handlers.
    """
    timer = threading.Timer(_GRACE_SECONDS, _exit_without_threads, [status])
    timer.daemon = True
    timer.start()
    # The last handler runs first. The others, such as a logger's upload, may take their time.
    atexit.register(timer.cancel)
    sys.exit(status)


def _exit_without_threads(status: int) -> None:
    try:
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(status)
