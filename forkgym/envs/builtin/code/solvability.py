"""Tell a workspace's task that no agent can pass from an agent that failed.

The judgement rests on the task's own files: its reference solution, or else its starting files.
So an agent cannot turn its failure into an error.
"""

import asyncio
import logging
import weakref
from dataclasses import dataclass

from forkgym.core.errors import EnvError
from forkgym.core.task import Task
from forkgym.envs.builtin.code.hidden_tests import Verdict, grade
from forkgym.envs.builtin.code.isolation import OPT_OUT
from forkgym.envs.builtin.code.layout import Project
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.files import Folder

log = logging.getLogger(__name__)


@dataclass
class _Trial:
    """What has been found out about one task."""

    fault: str
    """Why the task cannot be graded, or nothing if no reason is known."""
    not_collected: str
    """Why no test runs on the starting files, until a warning has said so."""
    in_doubt: bool
    """Whether isolation may still be what fails the agents, since nothing has passed under it."""


_trials: dict[object, _Trial] = {}
_locks: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()


async def check(
    sandbox: Sandbox, task: Task, project: Project, work: Folder, verdict: Verdict
) -> None:
    """Raise an `EnvError` if the `verdict` on the agent's `work` is the task's doing."""
    key = (task.fingerprint, sandbox.packages, sandbox.limits.model_dump_json())
    # The episodes of a group end together, and one trial serves them all.
    async with _locks.setdefault((key, asyncio.get_running_loop()), asyncio.Lock()):
        if key not in _trials:
            _trials[key] = await _try(sandbox, project, task["isolated"])
    trial = _trials[key]
    if trial.fault:
        raise EnvError(f"The task {task.id} cannot be graded: {trial.fault}.")
    if verdict.obstacle and not project.solution:  # the starting files did not get that far
        raise EnvError(f"The task {task.id} cannot be graded: {_cannot_isolate(verdict)}.")
    if not verdict.collected and trial.not_collected:
        # The task may be to write the very code that is missing.
        log.warning(
            "No hidden test of the task %s can run: %a. If that is not for the agent to mend, "
            "see env_args.packages.",
            task.id,
            trial.not_collected,
        )
        trial.not_collected = ""
    if not verdict.failure:
        trial.in_doubt = False
    elif trial.in_doubt and not (await grade(sandbox, project, work, isolated=False)).failure:
        trial.in_doubt = False
        log.warning(
            "An answer to the task %s scored 0, but passes without isolation: %a. Either it "
            "tampers, or the test needs `isolated = false`. With a `solution`, forkgym can tell.",
            task.id,
            _with_refusal(verdict.failure, verdict),
        )


async def _try(sandbox: Sandbox, project: Project, isolated: bool) -> _Trial:
    """Grade the task's own files, and if they fail under isolation, grade them without it too."""
    verdict = await grade(sandbox, project, project.solved, isolated=isolated)
    fault = ""
    if verdict.failure and isolated:
        together = await grade(sandbox, project, project.solved, isolated=False)
        lost = [test for test in verdict.failed if test not in together.failed]
        if verdict.obstacle or lost or not together.failure:
            fault = _cannot_isolate(verdict, *lost[:1])
    failure = verdict.failure.strip()
    if not fault and failure and project.solution:
        fault = f"its reference solution fails: {failure}"
    if not fault and "unrecognized arguments" in failure:
        fault = f"pytest does not start: {failure}"
    not_collected = "" if verdict.collected else failure
    return _Trial(fault, not_collected, in_doubt=isolated and bool(failure))


def _cannot_isolate(verdict: Verdict, test: str = "") -> str:
    """Say why the tests cannot run isolated. `test` is one that passes only without isolation."""
    cause = verdict.failure
    if test and verdict.collected:
        cause = f"{test}: {verdict.failed[test]}"
    cause = verdict.obstacle or _with_refusal(cause, verdict)
    return f"its tests cannot run isolated ({cause}). {OPT_OUT}"


def _with_refusal(failure: str, verdict: Verdict) -> str:
    return "; ".join(filter(None, [failure.strip(), verdict.refused]))
