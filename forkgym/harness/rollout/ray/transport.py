"""Trees on their way from a worker to the run's own process.

A step has tens of millions of tokens, so they travel as the arrays that they are, and not as JSON.
"""

import pickle
from collections.abc import Sequence
from typing import Any

from ray import cloudpickle

from forkgym.core.tree import Tree, Turn, compact

_LINKS = ("parent", "follows", "extends", "reuses")


def pack(trees: Sequence[Tree]) -> bytes:
    """Pickle trees as flat lists of turns, since pickle would recurse along a long episode."""
    packed: bytes = cloudpickle.dumps([(tree.task, tree.meta, _rows(tree)) for tree in trees])  # type: ignore[no-untyped-call]
    return packed


def unpack(packed: bytes) -> list[Tree]:
    """The inverse of `pack`. Only for what the run's own workers send, since it unpickles."""
    trees = []
    for task, meta, rows in pickle.loads(packed):
        tree = Tree(task, meta=meta)
        turns = [Turn.__new__(Turn) for _ in rows]
        for turn, row in zip(turns, rows, strict=True):
            for name in _LINKS:
                if row[name] is not None:
                    row[name] = turns[row[name]]
            turn.__dict__ = row
            turn.children = []
            siblings = tree.roots if turn.parent is None else turn.parent.children
            siblings.append(turn)
        trees.append(tree)
    return trees


def _rows(tree: Tree) -> list[dict[str, Any]]:
    """Each turn's fields, parents first, with numbers in place of the links to other turns."""
    numbers = {turn: number for number, turn in enumerate(tree.turns())}
    rows: list[dict[str, Any]] = []
    for turn in numbers:
        compact(turn)
        row = dict(vars(turn))
        del row["children"]
        for name in _LINKS:
            if row[name] is not None:
                row[name] = numbers[row[name]]
        eldest = (turn.parent.children if turn.parent else tree.roots)[0]
        if eldest is not turn:
            _share(row, rows[numbers[eldest]], ("prompt", "history", "tools"))
            _share(row["_arrays"], rows[numbers[eldest]]["_arrays"], ("context_ids",))
        rows.append(row)
    return rows


def _share(fields: dict[str, Any], eldest: dict[str, Any], names: Sequence[str]) -> None:
    """Take a sibling's value where it is equal, so that pickle sends it once."""
    for name in names:
        if name in fields and name in eldest and fields[name] == eldest[name]:
            fields[name] = eldest[name]
