"""Hang the viewer's branches onto a copy of a stored tree."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from forkgym.core.tree import Tree, Turn
from forkgym.harness.viewer import links
from forkgym.harness.viewer.forking.branches import StoredBranch, past_of, unpacked_chain

if TYPE_CHECKING:
    from forkgym.harness.viewer.workbench import ShownTree


class ShownBranch(NamedTuple):
    """A branch, and where it is in the shown tree."""

    stored: StoredBranch
    parent: Turn | None
    turns: list[Turn]
    is_orphan: bool = False
    """Whether the episode that it left is gone. Its turns are then not in the tree."""


def grafted(stored: "ShownTree", branches: list[StoredBranch], version: str) -> "ShownTree":
    """A stored tree with branches, which come oldest first. Its `values` leave them out."""
    tree, copies = _copied(stored.tree)
    by_id = {stored.ids[turn]: copies[turn] for turn in stored.ids}
    shown = []
    for branch in branches:
        if branch.parent and branch.parent not in by_id:  # it may leave an earlier branch
            by_id = {turn_id: turn for turn, turn_id in links.turn_ids(tree).items()}
        parent = by_id.get(branch.parent or "")
        if past_of(tree, parent) != branch.past:
            shown.append(ShownBranch(branch, None, [], is_orphan=True))
            continue
        turns = [tree.add(turn) for turn in unpacked_chain(branch.turns, parent)]
        shown.append(ShownBranch(branch, parent, turns))
    return dataclasses.replace(
        stored,
        tree=tree,
        ids=links.turn_ids(tree),
        values={copies[turn]: value for turn, value in stored.values.items()},
        version=f"{stored.version}-{version}",
        added=frozenset(turn for branch in shown for turn in branch.turns),
        branches=tuple(shown),
    )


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
