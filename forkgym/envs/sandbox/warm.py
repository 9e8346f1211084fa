"""A grader that is slow to start, kept in its sandbox between answers and ended at a deadline."""

import json
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from forkgym.core.errors import EnvError
from forkgym.envs import resource_pool
from forkgym.envs.sandbox import guest
from forkgym.envs.sandbox.base import Sandbox, slot
from forkgym.envs.sandbox.process import Limits, Process

_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)


@dataclass
class Program:
    process: Process
    has_ended: bool = False

    async def ask(self, question: Any, *, is_code: bool = False) -> Any:
        """None if the question ran it out of time or memory or, being code, ended it."""
        if (line := await self.process.ask(json.dumps(question).encode())) is not None:
            return json.loads(line)
        self.has_ended, result = True, await self.process.finish()
        if not (result.stopped or is_code) and result.exit_code in _FROM_OUTSIDE:
            raise await self.failure("finish")
        return None

    async def failure(self, step: str) -> EnvError:
        result = await self.process.finish()
        return EnvError(f"The grader did not {step}: {result.stderr[-300:] or result.ending}")


@asynccontextmanager
async def warm(sandbox: Sandbox, module: str, seconds: float) -> AsyncIterator[Program]:
    """`module` is a guest that says one line when it is ready, and one for each that it is sent."""
    await sandbox.check()
    limits = Limits(seconds=seconds, output_kb=2**30)
    key = (module, seconds, *sandbox.python(limits))
    async with slot(), AsyncExitStack() as stack:
        if spare := resource_pool.take(key):
            program, owner = spare
            stack.push_async_exit(owner)
        else:
            opening = sandbox.open(guest.command("plain", module), limits=limits, clock="line")
            program = Program(await stack.enter_async_context(opening))
            if await program.process.read_line() is None:
                raise await program.failure("start")
        yield program
        if not program.has_ended:
            owner = stack.pop_all()
            resource_pool.keep(key, (program, owner), owner.aclose)
