"""Run the tests in one sandbox and the solution in another, passing plain data between them."""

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
"""The limit on all that a solution returns. What it prints is cut inside its sandbox."""
# The modules of `guest` that each program needs, with each after those that it imports.
_LINK = ("plain", "errors", "proxy", "link", "shared_files")
_TESTER = (*_LINK, "surroundings", "lending", "operators", "remote", "rewriting")
_PROGRAMS = {
    "solution": (*_LINK, "solution"),
    "checker": (*_TESTER, "checker"),
    "suite": (*_TESTER, "importing", "suite"),
}


async def examine(
    sandbox: Sandbox, runner: str, job: Mapping[str, Any], tests: Files, solution: Files | None
) -> AsyncGenerator[dict[str, Any], None]:
    """Run the tests, and yield the test runner's reports.

    If either side stops before the caller has finished reading, the last report is
    `{"ended": why, "stopped": limit}`.

    Args:
        sandbox: The sandbox that both sides run in, each in a separate instance.
        runner: The module of `forkgym.envs.sandbox.guest` that runs the tests.
        job: The runner's instructions, which are sent as JSON.
        tests: The files in the runner's sandbox.
        solution: The files in the solution's sandbox. With None, the runner imports the code under
            test itself.
    """
    await sandbox.check()
    limits = sandbox.limits.model_copy(update={"output_kb": _RESULTS_KB})
    async with slot(), AsyncExitStack() as stack:

        async def started(files: Files, program: str) -> Process:
            opening = sandbox.open(
                guest.command(*_PROGRAMS[program]), files=files, limits=limits, clock="lines"
            )
            process = await stack.enter_async_context(opening)
            if await process.read_line() is None:
                result = await process.finish()
                # Files that fill the disk are the agent's doing, and no error of the environment.
                if result.stopped != "disk":
                    cause = result.stderr[-300:] or result.ending
                    raise EnvError(f"The tests did not start: {cause}")
            return process

        tester = await started(tests, runner)
        solver = None  # started when the tests first call the solution
        first_to_stop = tester
        reply = json.dumps(job).encode()
        while (line := await tester.ask(reply)) is not None:
            report = _read(line)
            is_for_solution = "ask" in report or "value" in report
            if solution is None or not is_for_solution:
                yield report
                reply = b"null"
                continue
            solver = solver or await started(solution, "solution")
            if (answer := await solver.ask(line)) is None:
                first_to_stop = solver
                break
            reply = answer
        result = await first_to_stop.finish()
        yield {"ended": result.ending or "the program exited", "stopped": result.stopped}


def _read(line: bytes) -> dict[str, Any]:
    """Parse one line of the runner's output as a report."""
    try:
        report = json.loads(line)
    except (ValueError, RecursionError):  # code under test may share the runner's process
        report = None
    return report if isinstance(report, dict) else {"ended": "the report was overwritten"}
