"""`forkgym/Workspace-v0`: a coding agent in its own copy of a folder."""

import asyncio
import logging
import posixpath
import stat
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import PositiveInt

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import EnvError, require
from forkgym.core.messages import Message, ToolCall, clipped, exchange
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import Task
from forkgym.envs.builtin.benchmark import Benchmark
from forkgym.envs.builtin.code import diffs, hidden_tests, projects
from forkgym.envs.data import fields
from forkgym.envs.registry import register
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.choice import choose
from forkgym.envs.sandbox.files import File, Folder, inside, next_time, overlaid, parents
from forkgym.envs.sandbox.guest.meter import MAX_DEPTH
from forkgym.envs.tool import tool
from forkgym.envs.tool_env import ToolEnv

log = logging.getLogger(__name__)

_CACHES = {"__pycache__", ".pytest_cache"}
_LISTED = 50
_unaided: dict[object, hidden_tests.Verdict] = {}


class Files:
    """A folder whose copies share the bytes of every file, so that a fork costs almost nothing."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def __deepcopy__(self, memo: dict[int, Any]) -> "Files":
        return Files(dict(self.folder))


@register("forkgym/Workspace-v0")
class Workspace(Benchmark, ToolEnv):
    """Do the task in the project's folder with the tools. When you are done, reply without a call.

    Hidden tests will judge your work.
    """

    @checked_options
    def __init__(
        self,
        *,
        data: Any = None,
        partial_credit: bool = False,
        examples: bool = False,
        max_chars: PositiveInt = 4000,
        sandbox: str | Sandbox = "bubblewrap",
        limits: Mapping[str, Any] | None = None,
        packages: Sequence[str] = (),
    ) -> None:
        require("workspace", "Workspace", "pytest")
        self._use(data)
        self.partial_credit = partial_credit
        self.max_chars = max_chars
        self.sandbox = choose(sandbox, limits, ["pytest", *packages], seconds=60)
        if examples:
            self.worked_examples = _EXAMPLES

    def _generate(self, split: str, index: int) -> dict[str, Any]:
        return projects.repair_task(split, index)

    def prepare_tasks(self, rows: Sequence[Task]) -> list[Task]:
        run_sync(self.sandbox.check())
        limit = self.sandbox.limits.disk_mb << 20
        return fields.convert(rows, lambda row: projects.read_project(row, limit))

    def start(self, task: Task) -> str:
        self.project = projects.project_of(task)
        self.files = Files(self.project.files)
        names = sorted(n for n, file in self.files.folder.items() if not stat.S_ISDIR(file.mode))
        more = f", and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        return f"{task['instruction']}\n\nFiles: {', '.join(names[:_LISTED]) or 'none'}{more}"

    @tool
    async def shell(self, command: str) -> str:
        """Run a command in the folder. Only the folder's files last until the next command."""
        words = ["bash", "-c", f"exec 2>&1; {command}"]
        result = await self.sandbox.arun(words, files=self.files.folder)
        await self._keep(
            {n: f for n, f in result.files.items() if _CACHES.isdisjoint(n.split("/"))}
        )
        output = clipped((result.stdout + result.stderr).rstrip(), self.max_chars)
        ending = result.ending + ("; its changes to files were undone" if result.stopped else "")
        return f"{output}\n[{ending}]".lstrip("\n") if ending else output or "[no output]"

    @tool
    def read(self, path: str, line: PositiveInt = 1) -> str:
        """A file's text, from a line on."""
        lines = self._file(path)[1].text.split("\n")[line - 1 :]
        if len(text := "\n".join(lines)) <= self.max_chars:
            return text or "[no text]"
        shown = text[: self.max_chars].rpartition("\n")[0] or text[: self.max_chars]
        return f"{shown}\n[cut; read on with line={line + shown.count(chr(10)) + 1}]"

    @tool
    async def edit(self, path: str, old: str, new: str) -> str:
        """Replace `old`, which must occur once, by `new`. An empty `old` writes the whole file."""
        name, file = self._file(path, create=not old)
        before, data = (text.encode("utf-8", "replace") for text in (old, new))
        if old:
            if before not in file.data and b"\r\n" in file.data:
                before, data = (part.replace(b"\n", b"\r\n") for part in (before, data))
            if (count := file.data.count(before)) != 1:
                raise ValueError(f"`old` must stand once in {name}, and stands {count} times")
            data = file.data.replace(before, data)
        folder = self.files.folder
        await self._keep(folder | {name: File(data, file.mode, next_time(folder))})
        return f"Wrote {name}."

    def _file(self, path: str, create: bool = False) -> tuple[str, File]:
        name = inside(posixpath.normpath(path).removeprefix("/tmp/work/"))
        folder, parts = self.files.folder, name.split("/")
        name.encode()  # refuses half a character, which no file system takes
        if len(name) > 1000 or len(parts) > MAX_DEPTH or any(len(p.encode()) > 255 for p in parts):
            raise ValueError("the path is too long")
        above = [folder[parent] for parent in parents(name) if parent in folder]
        if any(not stat.S_ISDIR(file.mode) for file in above):
            raise NotADirectoryError(f"a file or a link stands in the way of {name}")
        if any(other.startswith(f"{name}/") for other in folder):
            raise IsADirectoryError(f"{name} is a folder")
        if name not in folder and not create:
            raise FileNotFoundError(f"there is no file {name}")
        if not stat.S_ISREG((file := folder.get(name, File(b""))).mode):
            raise ValueError(f"{name} is a folder or a link")
        return name, file

    async def _keep(self, folder: Folder) -> None:
        if folder != self.files.folder:
            self.files = Files(folder)
            await self._save_diff()  # now too, since a budget may end the episode before `score`

    async def _save_diff(self) -> None:
        patch = await asyncio.to_thread(diffs.diff, self.project.files, self.files.folder)
        self.add_details(diff=patch)

    async def score(self, answer: str) -> Score:
        share, failure, collected = await self._test(self.files.folder)
        if not collected:
            await self._blame_task()
        await self._save_diff()
        self.add_details(tests_passed=share, first_failure=failure)
        # Every test may pass in a run that does not end well, which earns no full reward.
        partial = share if self.partial_credit and share < 1 else 0.0
        return {"success": not failure, "tests": partial if failure else 1.0}

    async def _test(self, folder: Folder) -> hidden_tests.Verdict:
        files, hidden, isolated = self.project.files, self.project.hidden, self.task["isolated"]
        return await hidden_tests.grade(self.sandbox, folder, files, hidden, isolated=isolated)

    async def _blame_task(self) -> None:
        """No test ran. If none runs without the agent's changes either, that is no score."""
        key = (self.task.fingerprint, self.sandbox.packages)
        if is_new := key not in _unaided:
            _unaided[key] = await self._test(overlaid(self.project.files, self.project.solution))
        if (verdict := _unaided[key]).collected:
            return
        said = f"No hidden test of the task {self.task.id} can run: {verdict.failure.strip()}"
        if self.project.solution or "unrecognized arguments" in verdict.failure:
            raise EnvError(said)
        if is_new:  # the task may be to write the very code that is missing
            log.warning(
                "%s. If that is not for the agent to mend, see env_args.packages.",
                ascii(said)[1:-1],
            )

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Writes the files of the task's `solution`."""
        if messages[-1].role == "tool":
            return Message("assistant", "Done.")
        calls = tuple(
            ToolCall("edit", {"path": name, "old": "", "new": file.text})
            for name, file in projects.project_of(Task(task)).solution.items()
            if stat.S_ISREG(file.mode)
        )
        if not calls:
            raise NotImplementedError("the task has no reference solution")
        return Message("assistant", tool_calls=calls)


def _example(source: str, old: str, new: str) -> tuple[Message, ...]:
    return (
        Message("user", f"{projects.REPAIR}\n\nFiles: helpers.py, test_helpers.py"),
        *exchange("read", {"path": "helpers.py"}, source),
        *exchange("edit", {"path": "helpers.py", "old": old, "new": new}, "Wrote helpers.py."),
        Message("assistant", "Done."),
    )


_EXAMPLES = (
    *_example('def area(w, h):\n    """Width times height."""\n    return w + h', "w + h", "w * h"),
    *_example('def top(xs):\n    """The largest number."""\n    return min(xs)', "min(", "max("),
)
