"""Ask math-verify, in a sandbox that is kept warm and ended at the deadline."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import AsyncExitStack

from forkgym.core.errors import EnvError
from forkgym.envs import guest, spares
from forkgym.envs.sandbox.base import Sandbox, slot
from forkgym.envs.sandbox.process import Limits, Process

# It serves many answers, and each has its own deadline.
_LIMITS = Limits(seconds=1e7, output_kb=2**30)
_START_SECONDS = 120


async def verify(
    sandbox: Sandbox, expected: Sequence[str], given: str, seconds: float
) -> bool | None:
    """None if the answer ran the checker out of time or memory. Its own failures raise."""
    await sandbox.check()
    key = ("verifier", *sandbox.python(_LIMITS))
    async with slot(), AsyncExitStack() as stack:
        if spare := spares.take(key):
            process, owner = spare
            stack.push_async_exit(owner)
        else:
            opening = sandbox.open(guest.command("plain", "verifier"), limits=_LIMITS)
            process = await stack.enter_async_context(opening)
            await _expect(process, "start")
        process.send(json.dumps({"expected": expected, "given": given}).encode() + b"\n")
        if not (await _expect(process, "read the right answer"))["readable"]:
            raise EnvError(f"math-verify cannot read the right answer {expected[0]!r:.80}.")
        try:
            verdict = await asyncio.wait_for(process.read_line(), seconds)
        except TimeoutError:
            return None
        if verdict is None:
            return None
        owner = stack.pop_all()
        spares.keep(key, (process, owner), owner.aclose)
        return bool(json.loads(verdict)["same"])


async def _expect(process: Process, step: str) -> dict[str, bool]:
    try:
        line = await asyncio.wait_for(process.read_line(), _START_SECONDS)
    except TimeoutError:
        raise EnvError(f"math-verify did not {step} in {_START_SECONDS} s.") from None
    if line is None:
        result = await process.finish()
        raise EnvError(f"math-verify did not {step}: {result.stderr[-300:] or result.ending}")
    return dict(json.loads(line))
