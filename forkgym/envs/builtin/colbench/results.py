"""Run a task's calls against a function, in a sandbox that is never told the right results."""

import json
from collections.abc import Sequence

from forkgym.envs.builtin.code.attempts import Marks
from forkgym.envs.builtin.code.calling import Report, caller
from forkgym.envs.sandbox import guest
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.guest.fingerprint import fingerprint

_LOAD_SECONDS = 10
_NONE = fingerprint(None)


async def run_calls(
    sandbox: Sandbox, code: str, calls: Sequence[str], seconds: float
) -> list[Report]:
    """Report what each call gives within `seconds`. One that hangs or exits fails alone."""
    job = {
        "sources": [guest.source("expressions"), f"evaluate = evaluator({code!r})"],
        "function": "evaluate",
        "may_be_method": False,
        "form": "value",
    }
    limits = sandbox.limits.model_copy(update={"seconds": _LOAD_SECONDS + seconds * len(calls)})
    reports: list[Report] = []
    while remaining := calls[len(reports) :]:
        async with caller(sandbox, limits) as solution:
            marks = Marks(0, thorough=True)
            if not await solution.load(job, marks):
                return reports + [Report(error=marks.unloaded)] * len(remaining)
            for call in remaining:
                reports.append(await solution.ask({"lines": [json.dumps(call)]}, seconds))
                if solution.has_ended:
                    break
    return reports


def result_of(report: Report) -> str | None:
    """The fingerprint of a call's result, or None if the call failed or returned None."""
    if report.error or report.fingerprint in ("", _NONE):
        return None
    return report.fingerprint
