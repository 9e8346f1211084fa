"""Where branches are kept: each in a file among the user's own data, and not in the run.

They are typed work, so they are in no cache. They are found by what their run is and not by where
it is, so they follow a run that moves, and a new run in an old one's folder does not get them.
"""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from forkgym.core.task import digest
from forkgym.harness.config.values import flatten
from forkgym.harness.runs import atomic
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.runs.resume import MAY_CHANGE_ON_RESUME
from forkgym.harness.viewer.forking.branches import StoredBranch, unpacked_chain

# Resuming allows these to differ, where a comment, a library or a model's path has changed.
_NO_PART_OF_A_RUN = (
    "record.env_hash",
    "record.syntax_hash",
    "record.sources.forkgym",
    "record.sources.libraries",
)
_MAY_MOVE = ("env", "model", "teacher", "chat.template")


@dataclass(frozen=True)
class BranchFolder:
    """The branches of one tree."""

    path: Path

    @classmethod
    def of(cls, run: StoredRun, tree_key: str) -> "BranchFolder":
        """The folder for a run's tree. It need not exist."""
        usual = platformdirs.user_data_path("forkgym") / "branches"
        top = Path(os.environ.get("FORKGYM_BRANCHES") or usual).expanduser().absolute()
        return cls(top / _identity(run) / digest(tree_key))

    def version(self) -> str:
        """Text that changes whenever a branch does. It is empty if there is none."""
        stamps = []
        for file in self._files():
            with contextlib.suppress(FileNotFoundError):
                found = file.stat()
                stamps.append((file.name, found.st_ino, found.st_mtime_ns, found.st_size))
        return digest(stamps) if stamps else ""

    def read(self) -> list[StoredBranch]:
        """The branches, oldest first. A damaged file becomes a branch that says so."""
        branches = []
        for file in self._files():
            try:
                branch = StoredBranch.model_validate(json.loads(file.read_bytes()))
                unpacked_chain(branch.turns)
            except FileNotFoundError:
                continue
            except ValueError:
                error = f"Its file {file} is damaged."
                branch = StoredBranch(id=int(file.stem), run="", parent=None, past="", error=error)
            branches.append(branch)
        return branches

    def write(self, branch: StoredBranch) -> None:
        """Store a branch, in place of any with its id."""
        with atomic.writing(self.path):
            os.makedirs(self.path, mode=0o700, exist_ok=True)
        atomic.replace_json(self.path / f"{branch.id}.json", branch.model_dump())

    def delete(self, branch_id: int) -> None:
        (self.path / f"{branch_id}.json").unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        return sorted(file for file in self.path.glob("*.json") if file.stem.isdecimal())


def _identity(run: StoredRun) -> str:
    """A hash of a run's settings, model, code and data, which resuming or moving it keeps."""
    fixed = {}
    for key, value in flatten(run.config):
        if MAY_CHANGE_ON_RESUME.fullmatch(key) or key.startswith(_NO_PART_OF_A_RUN):
            continue
        is_path = key in _MAY_MOVE and os.path.isabs(str(value))
        fixed[key] = os.path.basename(value) if is_path else value
    return digest(fixed)
