"""Run one attempt at a problem against its tests."""

import math
import re
from contextlib import aclosing
from dataclasses import dataclass, field

from forkgym.core.errors import EnvError
from forkgym.core.messages import clipped
from forkgym.core.task import Task
from forkgym.envs.builtin.code.examination import examine
from forkgym.envs.sandbox.base import Sandbox

_SHOWN = 400
_DECIMAL = re.compile(r"[-+]?\d+\.\d+")


@dataclass
class Marks:
    """What the tests said, in order. It may stop early, and those that did not run have failed."""

    visible: int
    thorough: bool
    """Go on after a failure, to count the tests that pass."""
    failures: list[str | None] = field(default_factory=list)
    unloaded: str = ""
    """Why no test could run."""
    timed_out: bool = False

    @property
    def settled(self) -> bool:
        return not self.thorough and len(self.failures) >= self.visible and any(self.failures)

    @property
    def feedback(self) -> str:
        """Nothing of a hidden test is in it. Empty if there is nothing to mend."""
        return self.unloaded or "\n\n".join(filter(None, self.failures[: self.visible]))


async def run_calls(sandbox: Sandbox, task: Task, code: str, marks: Marks) -> None:
    files = {"prompt.py": task["prefix"], "solution.py": code}
    if task["prefix"] and _is_body(code):
        files = {"solution.py": task["prefix"] + code}
    job = {key: task[key] for key in ("prefix", "entry_points", "setup", "tests")}
    loaded = False
    reports = examine(sandbox, "checker", job | {"files": [*files]}, {}, files)
    async with aclosing(reports):
        async for report in reports:
            if "error" in report:
                raise EnvError(f"The tests of the task {task.id} cannot run: {report['error']}.")
            why = report.get("unloaded") or report.get("failure")
            if "ended" in report:
                why = f"It did not finish ({report['ended']})."
                marks.timed_out = report.get("stopped") == "time"
            printed = report.get("printed", "").strip()
            printed = f"\nIt printed:\n{clipped(printed, _SHOWN)}" if printed else ""
            if "unloaded" in report or (why and not loaded):
                marks.unloaded = f"The code could not be loaded. {str(why)[:_SHOWN]}{printed}"
            elif "test" in report or why:
                source = clipped(task["tests"][len(marks.failures)], _SHOWN)
                marks.failures.append(why and f"Failed: {source}\n{why[:_SHOWN]}{printed}")
            loaded |= "loaded" in report
            if marks.unloaded or marks.settled or len(marks.failures) == len(task["tests"]):
                return


async def run_program(
    sandbox: Sandbox, task: Task, code: str, marks: Marks, tolerance: float
) -> None:
    """Each test has a sandbox of its own, which gets the input and nothing else."""
    for test in task["tests"]:
        room = sandbox.limits.output_kb + max(map(len, test["output"])) // 256
        result = await sandbox.arun(
            ["python", "solution.py"],
            stdin=test["input"],
            files={"solution.py": code},
            limits=sandbox.limits.model_copy(update={"output_kb": room}),
        )
        if not result.ending and any(_same(result.stdout, o, tolerance) for o in test["output"]):
            marks.failures.append(None)
        else:
            parts = {
                "Failed on the input": test["input"],
                "Expected": test["output"][0],
                "It printed": result.stdout,
            }
            if result.ending:
                parts[f"It ended badly ({result.ending})"] = result.stderr
            lines = (f"{title}:\n{clipped(text.strip(), _SHOWN)}" for title, text in parts.items())
            marks.failures.append("\n".join(lines).strip())
        marks.timed_out = result.stopped == "time"
        if marks.settled or marks.timed_out:
            return


def _is_body(code: str) -> bool:
    """Whether it goes on from the prompt's signature, as a completion model's does."""
    lines = (line for line in code.splitlines() if line.strip())
    return next(lines, "")[:1].isspace()


def _same(printed: str, expected: str, tolerance: float) -> bool:
    """Word for word and line for line, whatever the spaces and empty lines."""
    ours, theirs = (
        [line.split() for line in text.split("\n") if line.strip()] for text in (printed, expected)
    )
    return [*map(len, ours)] == [*map(len, theirs)] and all(
        word == wanted or _close(word, wanted, tolerance)
        for line, wanted_line in zip(ours, theirs, strict=True)
        for word, wanted in zip(line, wanted_line, strict=True)
    )


def _close(word: str, wanted: str, tolerance: float) -> bool:
    try:
        return bool(tolerance and _DECIMAL.fullmatch(wanted)) and math.isclose(
            float(word), float(wanted), rel_tol=tolerance, abs_tol=tolerance
        )
    except ValueError:
        return False
