"""Choose the folder that a run writes to, and lock it against a second run."""

import asyncio
import contextlib
import datetime
import logging
import re
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from forkgym.core.errors import UsageError
from forkgym.core.loading import edits_ignored
from forkgym.harness.config.schema import RunConfig
from forkgym.harness.runs.heartbeat import LOCK, beating
from forkgym.harness.runs.restarts import may_restart

log = logging.getLogger(__name__)

_SECONDS_TO_LET_GO = 120
"""An NFS server keeps the lock of a lost host for 90 seconds, and a first rank that has been cut
off from the others ends after 60."""
_SECONDS_FOR_A_LOOK = 1
"""The viewer takes the lock for a moment, to see whether a run has it."""


@contextlib.contextmanager
def claim(config: RunConfig, kind: str) -> Iterator[Path]:
    """Yield the run's folder, locked against a second run. A new one left empty is removed."""
    folder = Path(config.out) if config.out else _new_folder(config, kind)
    existed = folder.exists() and bool(config.out)
    lock = filelock.FileLock(folder / LOCK, blocking=False, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _acquire(lock, folder)
    except filelock.Timeout:
        raise UsageError(f"Another run is using {folder}.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        with beating(folder), edits_ignored():
            yield folder
    except (KeyboardInterrupt, asyncio.CancelledError):
        # Training says so itself, once it has saved a step.
        if kind == "eval" and not config.out and any(folder.rglob("config.toml")):
            log.warning("To resume, run the same command with --out %s", folder)
        raise
    finally:
        lock.release()
        if not (folder / "config.toml").exists() and not (folder / "summary.json").exists():
            with contextlib.suppress(OSError):
                (folder / LOCK).unlink(missing_ok=True)
                if not existed:
                    folder.rmdir()


def _acquire(lock: filelock.BaseFileLock, folder: Path) -> None:
    """Take the lock. Where torchrun restarts the run, the previous attempt may still hold it."""
    try:
        lock.acquire(timeout=_SECONDS_FOR_A_LOOK, blocking=True)
    except filelock.Timeout:
        if not may_restart():
            raise
        log.warning("Waiting for another process to let go of %s.", folder)
        lock.acquire(timeout=_SECONDS_TO_LET_GO, blocking=True)


async def wait_until_free(folder: Path) -> None:
    """Give a lost attempt the time to let go of its folder. `claim` says so if it has not."""
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    deadline = time.monotonic() + _SECONDS_TO_LET_GO
    while (folder / LOCK).exists() and time.monotonic() < deadline:
        with contextlib.suppress(filelock.Timeout), lock:
            return
        await asyncio.sleep(1)


def _new_folder(config: RunConfig, kind: str) -> Path:
    name = (
        re.sub(r"\W+", "-", re.split(r"[/: ]", config.benchmark or config.env)[-1])
        .strip("-")
        .lower()
    )
    stem = f"runs/{kind}-{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    folder, number = Path(stem).absolute(), 1
    while True:
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            number += 1
            folder = Path(f"{stem}-{number}").absolute()
        except OSError as error:
            raise UsageError(f"Cannot write to {folder}: {error.strerror}. Give --out.") from None
        else:
            return folder
