"""A branch that was made in the viewer, in the form in which it is stored."""

import dataclasses
from collections.abc import Sequence

from pydantic import BaseModel, Field

from forkgym.core import tree_format
from forkgym.core.task import Task, digest
from forkgym.core.tree import Tree, Turn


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
    run: str
    """The folder in which its run was then. A copy or a repeat of that run finds the branch too."""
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
