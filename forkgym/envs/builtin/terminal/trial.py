"""Try a task out before an agent plays it, to tell a broken task from an agent that fails.

A trial uses only the task's own files, so no agent can turn its failure into an error.
"""

import collections
import logging
import os
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from forkgym.core.errors import EnvError, UsageError
from forkgym.core.task import SOURCE, Task, digest
from forkgym.envs.builtin.terminal import machine, verifier
from forkgym.envs.builtin.terminal.options import Options
from forkgym.envs.builtin.terminal.task_folder import SOLVE, TEST, TaskFolder, resolved
from forkgym.envs.builtin.terminal.verifier import Verdict, Verifier
from forkgym.envs.containers.container import Container, Output
from forkgym.envs.containers.image import Image, folder_digest
from forkgym.envs.node_limits import NodeLimit

log = logging.getLogger(__name__)

_ATTEMPTS = 5
"""How often a solution is tried. Some draw random numbers, and pass only most of the time."""
_ATTEMPTS_SECONDS = 300
"""After this time, no further attempt begins."""
_SOLUTION_SECONDS = 3600
"""The solution's time, in a task that gives its agent no limit."""
_RETRY_SECONDS = 600
"""How long a task counts as broken. The cause may pass, as an outage of the network does."""
_QUOTED_CHARS = 400


@dataclass(frozen=True)
class Trial:
    """A task that can be played here, and how its solution, or else an idle agent, did."""

    folder: TaskFolder
    image: Image
    verifier: Verifier
    verdict: Verdict
    is_of_solution: bool
    tests_digest: str

    def __deepcopy__(self, memo: object) -> "Trial":
        return self

    def start(self) -> Container:
        """A new container for an agent."""
        return machine.start(self.folder, self.image, self.verifier.options)

    def grade(self, container: Container) -> Verdict:
        if folder_digest(self.folder.path / "tests") != self.tests_digest:
            raise UsageError(f"{self.folder.path} has changed since the run began.")
        return self.verifier.grade(container)


_outcomes: dict[str, tuple[Trial | str, float]] = {}
"""For each task, its trial or why it is broken, and when that was found."""
_locks: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
_finding_lock = threading.Lock()
# A step may begin with hundreds of new tasks, whose builds would all run out of time together.
_at_once = NodeLimit("trials", max(2, (os.cpu_count() or 1) // 2))


def trial_of(task: Task, options: Options) -> Trial:
    """Try the task, once in a process. Raises `EnvError`, with the reason, if it is broken."""
    key = digest(task[SOURCE], task["contents"], vars(options))
    with _finding_lock:
        lock = _locks[key]
    with lock:  # a task's episodes start together, and one trial serves them all
        outcome, found_at = _outcomes.get(key, ("", -float("inf")))
        if isinstance(outcome, str) and time.monotonic() > found_at + _RETRY_SECONDS:
            with _at_once.blocking_place():
                try:
                    outcome = _try(task, options)
                except EnvError as error:
                    outcome = str(error)
            _outcomes[key] = outcome, time.monotonic()
    if isinstance(outcome, str):
        raise EnvError(outcome)
    return outcome


def _try(task: Task, options: Options) -> Trial:
    if folder_digest(Path(task[SOURCE])) != task["contents"]:
        raise UsageError(f"{task[SOURCE]} has changed since the run began.")
    folder = TaskFolder(task[SOURCE])
    image = machine.image_of(folder, options)
    tests = Verifier(folder, options, user=folder.settings.verifier.user or image.user)
    is_of_solution = folder.has_solution and options.try_solutions
    tests, verdict = _try_solution(tests, image) if is_of_solution else _try_idling(tests, image)
    tests_digest = folder_digest(folder.path / "tests")
    return Trial(folder, image, tests, verdict, is_of_solution, tests_digest)


def _try_idling(tests: Verifier, image: Image) -> tuple[Verifier, Verdict]:
    """Check that the tests write a reward. Returns them with their shells guarded."""
    with machine.start(tests.task, image, tests.options) as container:
        tests = _guarding(tests, verifier.program_paths(container, verifier.SHELLS), container)
        verdict = tests.grade(container)
    if verdict.failure:
        raise EnvError(explained("an idle agent", verdict, tests))
    return tests, verdict


def _try_solution(tests: Verifier, image: Image) -> tuple[Verifier, Verdict]:
    """Check that the solution earns something. Returns the tests with what that has shown."""
    folder, options = tests.task, tests.options
    names = [*verifier.SHELLS, *verifier.names_in(folder.script(TEST))]
    attempts, deadline = [], time.monotonic() + _ATTEMPTS_SECONDS
    for _ in range(_ATTEMPTS):
        with machine.start(folder, image, options) as container:
            programs = verifier.program_paths(container, names)
            solving = _solve(container, folder, options)
            tests = _guarding(tests, programs, container)
            verdict = tests.grade(container)
        attempts.append((verdict, solving))
        if verdict.reward >= 1 or verdict.failure or time.monotonic() > deadline:
            break
    verdict, solving = max(attempts, key=lambda attempt: attempt[0].reward)
    if verdict.reward <= 0:
        raise EnvError(explained("its solution", verdict, tests, solving))
    if (first := attempts[0][0].reward) < verdict.reward:
        text = "The task %s depends on luck: its solution scored %g, and then %g."
        log.warning(text, folder.path.name, first, verdict.reward)
    # With both files allowed, the code under test could outvote a reward.txt with a reward.json.
    return replace(tests, reward_files=[verdict.file]), verdict


def _guarding(tests: Verifier, programs: dict[str, set[str]], container: Container) -> Verifier:
    """Guard the programs, except those that the task itself has changed in the container."""
    guarded = {path for paths in programs.values() for path in paths}
    changed = set(verifier.changed(container, guarded))
    for name, paths in programs.items():
        # An agent may mend a program in another place than the solution does, as in /usr/local.
        if paths & changed and name not in verifier.SHELLS:
            guarded -= paths
    return replace(tests, guarded=guarded - changed)


def _solve(container: Container, folder: TaskFolder, options: Options) -> Output:
    """Run the solution as Harbor's oracle does."""
    try:
        container.copy_in(folder.path / "solution", "/solution")
        container.write(f"/{SOLVE}", folder.script(SOLVE), mode=0o755, user=machine.ROOT)
    except OSError as error:
        raise EnvError(f"its solution cannot be copied into the container: {error}") from None
    variables = resolved(folder.settings.solution.env, options.host_variables)
    return container.run(
        f"exec /{SOLVE} 2>&1",
        seconds=folder.settings.agent.timeout_sec or _SOLUTION_SECONDS,
        variables={"DEBIAN_FRONTEND": "noninteractive", **variables},
    )


def explained(who: str, verdict: Verdict, tests: Verifier, solving: Output | None = None) -> str:
    """Say what an attempt scored, and what may be the cause."""
    text = f"{who} scores {verdict.reward:g}"
    if verdict.failure:
        text += f", since {verdict.failure}"
    if solving is not None and solving.ending:
        said = tests.without_secrets(solving.stdout).strip()
        text += f". solve.sh ended with {said[-_QUOTED_CHARS:]!r} ({solving.ending})"
    if verdict.log:
        text += f". The tests ended with {verdict.log[-_QUOTED_CHARS:]!r}"
    if tests.may_lack_network():
        text += ". The tests seem to download, and have no network: see env_args.network"
    return text
