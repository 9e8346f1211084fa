"""The names by which a link finds a tree and a turn.

They come from what was played, and not from where it is stored, since an evaluation's trees are
written again when they grow and put in order when it ends.
"""

from collections import Counter

from forkgym.core.task import digest
from forkgym.core.tree import Tree, Turn


def tree_key(set_name: str, tree: Tree) -> str:
    """A tree's name among those of its run. The index numbers any trees that share one."""
    meta = tree.meta
    return digest(set_name, tree.task.key, meta.get("step"), meta.get("index"), meta.get("seed"))


def turn_ids(tree: Tree) -> dict[Turn, str]:
    """Each turn's name within its tree, depth first. Adding turns to a tree changes no name."""
    ids: dict[Turn, str] = {}
    seen: Counter[tuple[str, int]] = Counter()
    for turn in tree.turns():
        place = (ids[turn.parent] if turn.parent else "", turn.rank)
        seen[place] += 1  # a copied episode may have the rank of its original
        ids[turn] = digest(*place, seen[place])[:10]
    return ids
