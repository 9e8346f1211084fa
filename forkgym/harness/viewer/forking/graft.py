"""Hang the viewer's branches onto a copy of a stored tree."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from forkgym.core.tree import Tree, Turn
from forkgym.harness.viewer import links
from forkgym.harness.viewer.forking.branches import StoredBranch, past_of, unpacked_chain


class ShownBranch(NamedTuple):
    """A branch, and where it is in the shown tree."""

    stored: StoredBranch
    parent: Turn | None
    turns: list[Turn]
    is_orphan: bool = False
    """Whether the episode that it left is gone. Its turns are then not in the tree."""


class Grafted(NamedTuple):
    """A copy of a stored tree, with branches."""

    tree: Tree
    copies: dict[Turn, Turn]
    """For each turn of the stored tree, its copy."""
    branches: tuple[ShownBranch, ...]


def grafted(stored: Tree, branches: list[StoredBranch]) -> Grafted:
    """Hang branches, which come oldest first, onto a copy of a tree."""
    tree, copies = _copied(stored)
    by_id: dict[str, Turn] = {}
    shown = []
    for branch in branches:
        if branch.parent and branch.parent not in by_id:
            # Anew, since it may leave an earlier branch.
            by_id = {turn_id: turn for turn, turn_id in links.turn_ids(tree).items()}
        parent = by_id.get(branch.parent or "")
        if past_of(tree, parent) != branch.past:
            shown.append(ShownBranch(branch, None, [], is_orphan=True))
            continue
        turns = [tree.add(turn) for turn in unpacked_chain(branch.turns, parent)]
        shown.append(ShownBranch(branch, parent, turns))
    return Grafted(tree, copies, tuple(shown))


def branches_below(branches: Sequence[ShownBranch], branch: ShownBranch) -> list[ShownBranch]:
    """Those of the branches that leave `branch`, or leave one that does."""
    own = set(branch.turns)
    return [each for each in branches if each.parent and own & set(each.parent.lineage())]


def _copied(tree: Tree) -> tuple[Tree, dict[Turn, Turn]]:
    """A tree of new turns, which share the old ones' tokens, and each turn's copy."""
    new = Tree(tree.task, meta=tree.meta)
    copies: dict[Turn, Turn] = {}
    for turn in tree.turns():
        twin = copies[turn] = copy.copy(turn)
        twin.children = []
        for name in ("parent", "follows", "extends", "reuses"):
            setattr(twin, name, copies.get(getattr(turn, name)))
        new.add(twin)
    return new, copies
