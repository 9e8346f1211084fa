"""The seeds of a tree's branches. They follow from places in the tree, so a replay finds them."""

from collections.abc import Sequence

from forkgym.core.task import derive_seed
from forkgym.core.tree import Turn


def branch_seed(node_seed: int, rank: int) -> int:
    """The seed of the branch with this rank among those that start at a node."""
    return derive_seed(node_seed, rank)


def node_seed(branch_seed: int, turns: int) -> int:
    """The seed of the point at which a branch stands after this many turns of its episode."""
    return derive_seed(branch_seed, "node", turns)


def branch_seeds(tree_seed: int, turns: Sequence[Turn]) -> dict[Turn, int]:
    """For each turn from a root down, the seed of the branch that played it."""
    seed = branch_seed(tree_seed, turns[0].rank)
    seeds = {}
    for earlier, turn in enumerate(turns):
        if earlier and turn.rank:  # below the root, rank 0 continues its parent's branch
            seed = branch_seed(node_seed(seed, earlier), turn.rank)
        seeds[turn] = seed
    return seeds
