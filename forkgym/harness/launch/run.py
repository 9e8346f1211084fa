"""Carry out `--gpus`: choose the settings, settle the run's folder, and restart after a loss."""

import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType

from forkgym.core.concurrency import gather, run_sync
from forkgym.core.errors import UsageError, require
from forkgym.engine.settings import place
from forkgym.harness.backends.server_log import LOGS
from forkgym.harness.config.values import Values
from forkgym.harness.console import Console, harmless
from forkgym.harness.launch.attempt import attempt
from forkgym.harness.launch.choice import Choice, choose
from forkgym.harness.launch.job import Failure, Job, LostNodeError
from forkgym.harness.launch.node import Machine, Node
from forkgym.harness.launch.request import Request, read_request, without_warnings
from forkgym.harness.runs import checkpoints
from forkgym.harness.runs.claim import claim, wait_until_free
from forkgym.harness.runs.folder import WARM_START

log = logging.getLogger(__name__)

_MOST_RESTARTS = 3
"""In a row, without a new checkpoint. A run that makes progress is restarted without end."""

Reserve = Callable[[], contextlib.AbstractAsyncContextManager[list[Node]]]


def train_on_gpus(job: Job, gpus: int, nodes: int = 1) -> None:
    """Run a training job on `gpus` cards of each of `nodes` machines, until it is complete.

    Raises:
        UsageError: If the job is wrong, or cannot work on these cards.
        ForkgymError: If the run stops, or keeps failing.
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once the run has saved its last whole step.
    """
    _, world_size = place()
    if world_size > 1:
        raise UsageError("--gpus starts the learners itself. Run it once, and not under torchrun.")
    with without_warnings():
        request = read_request(job)
    reserve: Reserve = partial(_this_machine, gpus)
    ray_address = None
    if nodes > 1:
        require("ray", "--nodes", "ray")
        from forkgym.harness.launch import cluster

        ray_address = cluster.connect(request.config.ray.address)
        reserve = partial(cluster.reserved_nodes, nodes, gpus, request.config.vllm.patience)
    with _stopping_on_signals():
        run_sync(_supervise(request, reserve, ray_address))


def evaluation_settings(job: Job, gpus: int) -> Values:
    """An evaluation's settings, with servers on `gpus` cards. It prints what it chose."""

    async def chosen() -> Choice:
        return await _choose_and_tell(request, [await Node(gpus).describe()], None)

    with without_warnings():
        request = read_request(job)
    return run_sync(chosen()).job.settings


async def _supervise(request: Request, reserve: Reserve, ray_address: str | None) -> None:
    choice, run, restarts = None, None, 0
    async with contextlib.AsyncExitStack() as stack:
        while True:
            saved = _last_checkpoint(run)
            try:
                # Anew for each attempt, since a lost node's place may be taken by another.
                async with reserve() as nodes:
                    machines = await gather(node.describe() for node in nodes)
                    if choice is None:
                        choice = await _choose_and_tell(request, machines, ray_address)
                        if not choice.job.dry_run:
                            run = stack.enter_context(_settled_folder(choice))
                            choice = replace(
                                choice, job=choice.job.with_settings({"out": str(run)})
                            )
                            saved = _last_checkpoint(run)
                    failure = await attempt(choice, nodes, machines, run)
            except LostNodeError as error:
                failure = Failure("lost", str(error), time=0)
            if failure is None:
                return
            has_advanced = _last_checkpoint(run) != saved
            restarts = 0 if has_advanced else restarts
            if request.job.dry_run or not should_restart(failure, restarts, has_advanced):
                raise failure.as_error()
            restarts += 1
            log.warning(
                "Warning: %s\nThe run starts again from its last checkpoint.",
                harmless(failure.message),
            )
            assert run is not None  # only a dry run has none
            await wait_until_free(run)


def should_restart(failure: Failure, restarts: int, has_advanced: bool) -> bool:
    """Whether another attempt may do better, after `restarts` in a row that saved nothing.

    forkgym's own errors are final: a failed check must not be tried until it passes. A crash may
    be a fault of the hardware, but one before any new checkpoint would most likely come again.
    """
    if failure.kind == "lost":
        return restarts < _MOST_RESTARTS
    return failure.kind == "crashed" and has_advanced


async def _choose_and_tell(
    request: Request, machines: list[Machine], ray_address: str | None
) -> Choice:
    with without_warnings():
        choice = await choose(request, machines, ray_address)
    Console().say("\n".join(choice.explanation))
    return choice


@contextlib.asynccontextmanager
async def _this_machine(gpus: int) -> AsyncIterator[list[Node]]:
    yield [Node(gpus)]


@contextlib.contextmanager
def _settled_folder(choice: Choice) -> Iterator[Path]:
    """The run's folder, which every attempt then resumes. A new one left empty is removed."""
    existed = bool(choice.config.out) and Path(str(choice.config.out)).exists()
    with claim(choice.config, "train") as folder:
        (folder / LOGS).mkdir(exist_ok=True)  # or `claim` would remove a new folder again
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            (folder / LOGS).rmdir()
            if not existed:
                folder.rmdir()


def _last_checkpoint(run: Path | None) -> Path | None:
    if run is None:
        return None
    return checkpoints.latest(run) or checkpoints.latest(run / WARM_START)


@contextlib.contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C. Only a second Ctrl-C gives up on saving."""

    def stop(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler may send several
        raise KeyboardInterrupt

    earlier = {kind: signal.signal(kind, stop) for kind in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for kind, handler in earlier.items():
            signal.signal(kind, handler)
