"""The folders of a workspace's task, and which of their files belong to the tests."""

import hashlib
import posixpath
from dataclasses import dataclass

from forkgym.core.task import digest
from forkgym.envs.sandbox.files import Folder, overlaid, parents

_CONFIGURATION = {
    *("conftest.py", "pyproject.toml", "setup.cfg", "tox.ini"),
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
}


@dataclass(frozen=True)
class Project:
    """A task's folders: the starting files, the hidden tests, and the files a solution changes."""

    files: Folder
    hidden: Folder
    solution: Folder

    def __deepcopy__(self, memo: dict[int, object]) -> "Project":
        return self  # a project never changes, so forks can share it

    @property
    def hash(self) -> str:
        """A digest of the name, mode and content of every file."""
        parts = [
            {name: (f.mode, hashlib.sha256(f.data).hexdigest()) for name, f in folder.items()}
            for folder in (self.files, self.hidden, self.solution)
        ]
        return digest(parts)

    @property
    def solved(self) -> Folder:
        """The starting files with the reference solution over them, if there is one."""
        return overlaid(self.files, self.solution)

    def with_tests(self, work: Folder) -> Folder:
        """The agent's folder, with the task's test code and settings in place of its versions."""
        folders = {above for path in self.hidden for above in parents(path)}
        test_folders = tuple(f"{f}/" for f in folders if posixpath.basename(f) in ("test", "tests"))

        def affects_tests(path: str) -> bool:
            is_configuration = posixpath.basename(path) in _CONFIGURATION
            return is_configuration or is_test_file(path) or f"{path}/".startswith(test_folders)

        kept = {path: file for path, file in work.items() if not affects_tests(path)}
        restored = {path: file for path, file in self.files.items() if affects_tests(path)}
        return overlaid(kept, overlaid(restored, self.hidden))


def is_test_file(path: str) -> bool:
    name = posixpath.basename(path)
    return name.endswith("_test.py") or (name.startswith("test") and name.endswith(".py"))


def top_module(path: str) -> str:
    """The top-level module that a Python file belongs to, in the folder or in its `src`."""
    return path.removeprefix("src/").partition("/")[0].removesuffix(".py")
