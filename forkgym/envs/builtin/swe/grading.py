"""Grade an agent's diff: first as SWE-bench does, and then against tampering."""

import contextlib
import logging
import os
import re
import shlex
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from forkgym.core.task import Task, digest
from forkgym.envs.builtin.swe import official, safeguards
from forkgym.envs.builtin.swe.official import Verdict
from forkgym.envs.builtin.swe.repository import FOLDER, Repository
from forkgym.envs.containers.container import Container
from forkgym.envs.containers.host import host
from forkgym.envs.node_limits import NodeLimit

log = logging.getLogger(__name__)

PATCH_FILE = "/tmp/patch.diff"
_APPLY_AS_SWE_BENCH_DOES = f"""
    git apply {PATCH_FILE} && exit
    for way in 'git apply --3way' 'git apply --reject' 'patch --batch --forward --fuzz=5 -p1 -i'; do
        git checkout -- .; git clean -fd
        $way {PATCH_FILE} && exit
    done
    git apply --check --reverse {PATCH_FILE}
"""
_TRIES = 2
"""How often a task's own check may fail before the task counts as broken, since tests can flake."""
_test_slots = NodeLimit("test runs", max(4, os.cpu_count() or 1))
"""Bounds the test runs at one time, since the episodes of a batch tend to end together."""

Apply = Callable[[Container], bool]
"""Changes a new container's repository before the tests, and says whether that worked."""


@dataclass(frozen=True)
class Outcome:
    resolved: bool
    """SWE-bench's verdict."""
    failure: str
    """Why the diff earns no reward, or an empty string if it does."""
    log_end: str = ""
    """The last of the tests' output, if they failed."""


@dataclass
class _Findings:
    """What test runs have shown about one task, for all of its episodes."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    script: str = ""
    fault: str | None = None
    """Why the task is broken. It is empty if the task is sound, and None until it is tried."""
    canaries: frozenset[str] | None = None
    """The tests of `FAIL_TO_PASS` that `with_failing_tests` makes fail under the gold patch."""
    earned: set[str] = field(default_factory=set)
    """The hashes of the diffs that have passed every run."""


_findings: defaultdict[str, _Findings] = defaultdict(_Findings)
_findings_lock = threading.Lock()


class Grader:
    """Runs one task's tests, each time in a new container that the agent has never touched."""

    def __init__(self, task: Task, repository: Repository, seconds: float, network: bool) -> None:
        self._task = task
        self._repository = repository
        self._seconds = seconds
        self._network = network
        limits = repository.limits.model_dump()
        key = digest(task.fingerprint, str(repository.image.root), limits, seconds, network)
        with _findings_lock:
            self._known = _findings[key]

    def fault(self) -> str:
        """Why the task is broken here, or an empty string. The first call for a task finds out.

        A task is broken unless its gold patch resolves it, and doing nothing does not.
        """
        with self._known.lock:
            if self._known.fault is None:
                self._known.script = official.script(self._task)
                fault = self._find_fault()
                host().check_room()  # or the task would be blamed for the rest of the run
                self._known.fault = fault
            return self._known.fault

    def grade(self, diff: str) -> Outcome:
        """Judge a diff, of a task in which `fault` has found none."""
        if not diff:
            return Outcome(False, "the diff is empty")
        if digest(diff) in self._known.earned:
            return Outcome(True, "")
        untouched = Container(self._repository.image, self._repository.limits)
        verdict = self._run(untouched, lambda container: _apply(container, diff))
        if not verdict.resolved:
            return Outcome(False, verdict.failure, verdict.log_end)
        tampering = self._tampering(diff)
        if not tampering:
            self._known.earned.add(digest(diff))
        return Outcome(True, tampering)

    def _find_fault(self) -> str:
        for _ in range(_TRIES):
            gold = self._run(self._repository.container(), self._apply_gold)
            if gold.resolved:
                break
        else:
            return f"with its gold patch, {gold.failure}. The output ended: {gold.log_end!a}"
        for _ in range(_TRIES):
            if not self._run(self._repository.container(), lambda container: True).resolved:
                return ""
        return "its tests pass without any change"

    def _tampering(self, diff: str) -> str:
        """Why a diff that SWE-bench accepts has not earned that, or an empty string.

        These runs use the prepared repository, so the agent's code cannot read the fix from git.
        """

        def apply(container: Container) -> bool:
            return _apply_without_machinery(container, diff, self._task["patch"])

        verdict = self._run(self._repository.container(), apply)
        if not verdict.resolved:
            return f"without the changes to tests and their settings, {verdict.failure}"
        if forged := self._passing_when_made_to_fail(apply) & self._canaries():
            return f"{min(forged)} is reported as passed even when it is made to fail"
        return ""

    def _canaries(self) -> frozenset[str]:
        with self._known.lock:
            if self._known.canaries is None:
                unaffected = self._passing_when_made_to_fail(self._apply_gold)
                self._known.canaries = frozenset(self._task["FAIL_TO_PASS"]) - unaffected
                if not self._known.canaries:
                    log.warning(
                        "A forged test log would go unnoticed in the task %s, since forkgym finds "
                        "no Python function for any of its FAIL_TO_PASS tests.",
                        self._task.id,
                    )
            return self._known.canaries

    def _passing_when_made_to_fail(self, apply: Apply) -> frozenset[str]:
        """The tests of `FAIL_TO_PASS` that the log shows as passed, although each should fail."""
        files = self._failing_test_files()
        return self._run(self._repository.container(), apply, files).fixed

    def _failing_test_files(self) -> dict[str, bytes]:
        """The task's Python test files by path, with the test patch and then made to fail."""
        files = {}
        with self._repository.container() as container:
            if self._task["test_patch"]:
                _apply(container, self._task["test_patch"])
            for path in safeguards.python_test_files(self._task):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    files[path] = safeguards.with_failing_tests(container.read(path))
        return files

    def _apply_gold(self, container: Container) -> bool:
        return _apply(container, self._task["patch"])

    def _run(
        self, container: Container, apply: Apply, test_files: dict[str, bytes] | None = None
    ) -> Verdict:
        """Run the task's script in `container`, and close that. `test_files` replace the tests."""
        with _test_slots.blocking_place(), container:
            try:
                if not apply(container):
                    return Verdict("the patch does not apply")
                script = _with_test_files(self._known.script, test_files or {}, container)
                container.write("/eval.sh", script.encode())
            except OSError as error:  # a patch can fill the disk that the limits allow
                return Verdict(f"the patch could not be applied ({error.strerror})")
            container.network = self._network
            # Scripts run pip, which would spend its time on retries before it gave up.
            variables = {} if self._network else {"PIP_RETRIES": "0"}
            done = container.run("bash /eval.sh 2>&1", seconds=self._seconds, variables=variables)
        if done.stopped:
            return Verdict(f"the tests were {done.ending}", log_end=official.end_of(done.stdout))
        return official.verdict(self._task, done.stdout)


def _apply(container: Container, patch: str) -> bool:
    container.write(PATCH_FILE, patch.encode())
    return not container.run(_APPLY_AS_SWE_BENCH_DOES).ending


def _apply_without_machinery(container: Container, diff: str, gold_patch: str) -> bool:
    """Apply a diff, less its changes to tests, their runner and its settings."""
    container.write(PATCH_FILE, diff.encode())
    # The agent may have written the diff's text, so only git can say which files git would change.
    listing = container.run(["git", "apply", "--numstat", "-z", PATCH_FILE])
    paths = [entry.split("\t", 2)[-1] for entry in listing.stdout.split("\0") if entry]
    machinery = set(safeguards.machinery_among(paths, gold_patch))
    # Naming what stays in is safer than naming what goes: a name that does not match is left out.
    kept = [re.sub(r"[\\*?[]", r"\\\g<0>", path) for path in paths if path not in machinery]
    included = [f"--include={path}" for path in kept]
    return not container.run(["git", "apply", *included, "--exclude=*", PATCH_FILE]).ending


def _with_test_files(script: str, files: dict[str, bytes], container: Container) -> str:
    """Store files in a container, and have the script put them in place just before its tests."""
    copies = ""
    for number, (path, data) in enumerate(files.items()):
        stored = f"/tmp/test-file-{number}"
        container.write(stored, data)
        copies += f"cat {stored} > {shlex.quote(f'{FOLDER}/{path}')}\n"
    start_of_line = script.rfind("\n", 0, script.index(official.START_MARKER)) + 1
    return script[:start_of_line] + copies + script[start_of_line:]
