"""Keep a slow-starting grader alive in its sandbox between answers, with a deadline for each."""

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
    """A running grader, which answers each line of JSON with one line of JSON."""

    process: Process
    has_ended: bool = False

    async def ask(self, question: Any, *, is_code: bool = False) -> Any:
        """Send the grader a question, and return its answer.

        Returns None if the grader ended instead, as when it runs out of time or memory. Raises
        `EnvError` if it was killed from outside, unless the question `is_code`, which could have
        sent the signal itself.
        """
        if (line := await self.process.ask(json.dumps(question).encode())) is not None:
            return json.loads(line)
        result = await self.process.finish()
        self.has_ended = True
        question_to_blame = result.stopped or is_code
        if not question_to_blame and result.exit_code in _FROM_OUTSIDE:
            raise await self.failure("finish")
        return None

    async def failure(self, step: str) -> EnvError:
        """Wait for the grader to end, and make the error that says which `step` it failed at."""
        result = await self.process.finish()
        return EnvError(f"The grader did not {step}: {result.stderr[-300:] or result.ending}")


@asynccontextmanager
async def warm(sandbox: Sandbox, module: str, seconds: float) -> AsyncIterator[Program]:
    """Borrow an idle grader, or start one, and keep it afterwards if it is still running.

    `module` names a program in `guest` that prints one line when it is ready, and then answers
    each input line with one line. `seconds` is the time limit for each answer.
    """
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
