"""Tests in one sandbox, the solution in another, and forkgym passing plain data between them."""

import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import AsyncExitStack
from typing import Any

from forkgym.core.errors import EnvError
from forkgym.envs import guest
from forkgym.envs.guest.meter import PATIENCE
from forkgym.envs.sandbox.base import Sandbox, slot
from forkgym.envs.sandbox.files import Files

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
    # The runner's clock goes on while it waits, so it must outlast the solution's.
    seconds = limits.seconds * (1 if solution is None else PATIENCE + 2)
    patient = limits.model_copy(update={"seconds": seconds})
    async with slot(), AsyncExitStack() as stack:
        command = guest.command("plain", "remote", runner)
        tester = await stack.enter_async_context(sandbox.open(command, files=tests, limits=patient))
        tester.send(json.dumps(job).encode() + b"\n")
        if await tester.read_line() is None:
            if (result := await tester.finish()).stopped != "disk":  # which the agent can fill
                raise EnvError(f"The tests did not start: {result.stderr[-300:] or result.ending}")
            yield {"ended": result.ending}
            return
        solver, last = None, tester
        while (line := await tester.read_line()) is not None:
            if "ask" not in (report := _read(line)) or solution is None:
                yield report
                continue
            if solver is None:
                opening = sandbox.open(
                    guest.command("plain", "solution"), files=solution, limits=limits
                )
                solver = await stack.enter_async_context(opening)
                if await solver.read_line() is None and (await solver.finish()).stopped != "disk":
                    result = await solver.finish()
                    raise EnvError(f"Python did not start: {result.stderr[-300:] or result.ending}")
            solver.send(line + b"\n")
            if (reply := await solver.read_line()) is None:
                last = solver
                break
            tester.send(reply + b"\n")
        yield {"ended": (await last.finish()).ending or "the program exited"}


def _read(line: bytes) -> dict[str, Any]:
    try:
        report = json.loads(line)
    except (ValueError, RecursionError):  # code under test that shares the runner's process
        report = None
    return report if isinstance(report, dict) else {"ended": "the report was overwritten"}
