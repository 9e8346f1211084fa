"""Ask math-verify, in a sandbox that is kept warm and ended at the deadline."""

import json
import signal
from contextlib import AsyncExitStack

from forkgym.core.errors import EnvError
from forkgym.envs import guest, spares
from forkgym.envs.sandbox.base import Sandbox, slot
from forkgym.envs.sandbox.process import Limits, Process


async def verify(sandbox: Sandbox, expected: str, given: str, seconds: float) -> bool | None:
    """None if the answer ran the checker out of time or memory. Its own failures raise."""
    await sandbox.check()
    limits = Limits(seconds=seconds, output_kb=2**30)
    key = ("verifier", seconds, *sandbox.python(limits))
    async with slot(), AsyncExitStack() as stack:
        if spare := spares.take(key):
            process, owner = spare
            stack.push_async_exit(owner)
        else:
            opening = sandbox.open(guest.command("plain", "verifier"), limits=limits, clock="line")
            process = await stack.enter_async_context(opening)
            if await process.read_line() is None:
                raise await _failure(process, "start")
        if (line := await process.ask(json.dumps(expected).encode())) is None:
            raise await _failure(process, "read the right answer")
        if not json.loads(line)["readable"]:
            raise EnvError(f"math-verify cannot read the right answer {expected!r:.80}.")
        if (line := await process.ask(json.dumps(given).encode())) is None:
            result = await process.finish()
            if not result.stopped and result.exit_code in (-signal.SIGKILL, -signal.SIGTERM):
                raise await _failure(process, "finish")  # no answer can send those
            return None
        owner = stack.pop_all()
        spares.keep(key, (process, owner), owner.aclose)
        return bool(json.loads(line)["same"])


async def _failure(process: Process, step: str) -> EnvError:
    result = await process.finish()
    return EnvError(f"math-verify did not {step}: {result.stderr[-300:] or result.ending}")
