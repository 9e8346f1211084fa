"""The child process in which branches grow.

It reads pickled jobs from its input, and writes reports as JSON lines. It ends when its input does,
so it outlives no viewer, however that ends.
"""

import asyncio
import atexit
import contextlib
import json
import logging
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import describe
from forkgym.core.exiting import exit_promptly
from forkgym.core.redaction import masked, remember_secrets
from forkgym.envs.resource_pool import closing_idle
from forkgym.harness.viewer.forking.growth import grow
from forkgym.harness.viewer.forking.job import Job, Stop
from forkgym.harness.viewer.forking.models import Models
from forkgym.harness.viewer.forking.process import GRACE_SECONDS
from forkgym.harness.viewer.forking.replay import DivergedAt


def main() -> None:
    logging.basicConfig(format="%(message)s")
    orders, reports = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    # An environment may read its input and print.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    atexit.register(_end_with_all_children)  # so it runs after the environments' own handlers
    run_sync(closing_idle(_serve(orders, reports)))
    exit_promptly(0)


async def _serve(orders: IO[bytes], reports: IO[str]) -> None:
    loop = asyncio.get_running_loop()
    queue: asyncio.Queue[Job | Stop | None] = asyncio.Queue()

    def put(order: Job | Stop | None) -> None:
        loop.call_soon_threadsafe(queue.put_nowait, order)

    threading.Thread(target=_listen, args=(orders, put), daemon=True).start()
    models, alone = Models(), asyncio.Lock()
    tasks: dict[int, asyncio.Task[None]] = {}
    while order := await queue.get():
        if isinstance(order, Job):
            tasks[order.id] = asyncio.create_task(_do(order, models, alone, reports))
            await asyncio.sleep(0)  # a task that is cancelled before it starts would report no end
        elif order.id in tasks:
            tasks[order.id].cancel()
    for task in tasks.values():
        task.cancel()
    await asyncio.gather(*tasks.values())
    await models.close()


def _listen(orders: IO[bytes], put: Callable[[Job | Stop | None], None]) -> None:
    """Pass on the viewer's orders. After the last, end the process even if its loop is stuck."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            put(pickle.load(orders))
    put(None)
    time.sleep(GRACE_SECONDS)
    _end_with_all_children()


async def _do(job: Job, models: Models, alone: asyncio.Lock, reports: IO[str]) -> None:
    def tell(**news: Any) -> None:
        # A turn is masked as in a run. Masking its line of JSON could hit its token ids.
        news = news if "turn" in news else masked(news)
        with contextlib.suppress(BrokenPipeError):  # the viewer has gone
            print(json.dumps({"id": job.id, **news}), file=reports, flush=True)

    remember_secrets(job.config.model_dump())
    ending: dict[str, Any] = {}
    try:
        await grow(job, models, alone, tell)
    except asyncio.CancelledError:
        pass
    except DivergedAt as error:
        ending = {"divergence": error.divergence.model_dump()}
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        ending = {"error": describe(error)}
    tell(has_ended=True, **ending)


def _end_with_all_children() -> None:
    """The viewer has made this process the leader of a group of its own."""
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
