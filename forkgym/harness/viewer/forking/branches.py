"""The branches that were made in the viewer. Each is a file in the user's cache, not in the run."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from forkgym.core import tree_format
from forkgym.core.cache import cache_folder
from forkgym.core.task import Task, digest
from forkgym.core.tree import Tree, Turn
from forkgym.harness.runs import atomic


class Divergence(BaseModel):
    """Where a replay went otherwise than the stored episode."""

    turn: int
    """The turn's number in its episode, from 1. It is 0 for the opening."""
    cause: str
    stored: str = ""
    now: str = ""


class StoredBranch(BaseModel):
    """A chain of turns that hangs below a turn of a run's tree, or below another such branch."""

    id: int
    """When it was begun, in milliseconds."""
    parent: str | None
    """The id of the turn before its first one. None if it starts an episode."""
    past: str
    """`past_of` that turn. A resumed run may store another episode under the same ids."""
    turns: list[str] = Field(default_factory=list)
    """Each as `packed` gives it."""
    notes: list[str] = Field(default_factory=list)
    """What the user should know of it, such as a reward that differed in the replay."""
    error: str | None = None
    divergence: Divergence | None = None
    """`error` and `divergence` say why the latest try to grow it failed, if it did."""


def past_of(tree: Tree, turn: Turn | None) -> str:
    """A hash of all that leads up to the point after a turn."""
    said = [message.to_dict() for message in turn.conversation()] if turn else []
    return digest(tree.task.key, tree.meta.get("seed"), said)


def packed(turn: Turn) -> str:
    """A turn by itself, as a line of JSON."""
    alone = dataclasses.replace(turn, parent=None, extends=None, children=[])
    meta = {"extends_parent": turn.extends is not None}
    return tree_format.dumps(Tree(Task(), [alone], meta))


def unpacked(line: str, parent: Turn | None) -> Turn:
    """The turn that `packed` wrote, as the next after `parent`. Raises `ValueError` if damaged."""
    tree = tree_format.loads(line)
    (turn,) = tree.roots
    turn.parent = parent
    if tree.meta.get("extends_parent"):
        turn.extends = parent
    return turn


def unpacked_chain(lines: Sequence[str], parent: Turn | None = None) -> list[Turn]:
    """Packed turns of which each follows the one before. They are not hung into a tree."""
    turns = []
    for line in lines:
        parent = unpacked(line, parent)
        turns.append(parent)
    return turns


class BranchFolder:
    """The branches of one tree."""

    def __init__(self, run: Path, tree_key: str) -> None:
        self.path = cache_folder("branches") / digest(str(run.resolve())) / digest(tree_key)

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
                branch = StoredBranch(id=int(file.stem), parent=None, past="", error=error)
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
