"""Tests in one sandbox, the solution in another, and forkgym passing plain data between them."""

import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import AsyncExitStack
from typing import Any

from forkgym.core.errors import EnvError
from forkgym.envs.sandbox import guest
from forkgym.envs.sandbox.base import Sandbox, slot
from forkgym.envs.sandbox.files import Files
from forkgym.envs.sandbox.process import Process

_RESULTS_KB = 2**16
"""For all that a solution returns. What it prints is cut inside its sandbox."""


async def examine(
    sandbox: Sandbox, runner: str, job: Mapping[str, Any], tests: Files, solution: Files | None
) -> AsyncGenerator[dict[str, Any], None]:
    """Yields the runner's reports; and `{"ended": why}` if either side stops before the last.

    Without `solution`, the runner imports the code under test itself.
    """
    await sandbox.check()
    limits = sandbox.limits.model_copy(update={"output_kb": _RESULTS_KB})
    async with slot(), AsyncExitStack() as stack:

        async def started(files: Files, *modules: str) -> Process:
            opening = sandbox.open(
                guest.command("plain", *modules), files=files, limits=limits, clock="lines"
            )
            process = await stack.enter_async_context(opening)
            # Files that fill the disk are the agent's doing.
            if (
                await process.read_line() is None
                and (result := await process.finish()).stopped != "disk"
            ):
                raise EnvError(f"The tests did not start: {result.stderr[-300:] or result.ending}")
            return process

        last = tester = await started(tests, "remote", runner)
        solver, reply = None, json.dumps(job).encode()
        while (line := await tester.ask(reply)) is not None:
            if "ask" not in (report := _read(line)) or solution is None:
                yield report
                reply = b"null"
                continue
            solver = solver or await started(solution, "solution")
            if (answer := await solver.ask(line)) is None:
                last = solver
                break
            reply = answer
        result = await last.finish()
        yield {"ended": result.ending or "the program exited", "stopped": result.stopped}


def _read(line: bytes) -> dict[str, Any]:
    try:
        report = json.loads(line)
    except (ValueError, RecursionError):  # code under test that shares the runner's process
        report = None
    return report if isinstance(report, dict) else {"ended": "the report was overwritten"}
