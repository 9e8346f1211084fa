"""Apply a curriculum's weights of tasks to the paths that a step trains on."""

import math
from collections.abc import Sequence
from dataclasses import replace

from forkgym.core.batch import Path
from forkgym.core.contracts import CurriculumContract
from forkgym.core.errors import UsageError
from forkgym.core.tree import Tree


def weighted_by_task(
    paths: list[Path], trees: Sequence[Tree], curriculum: CurriculumContract
) -> list[Path]:
    """The paths, each with its weight multiplied by that of its task."""
    if curriculum.loss_weights is None:
        return paths
    weights = list(curriculum.loss_weights([tree.task for tree in trees]))
    if len(weights) != len(trees) or not all(0 <= weight < math.inf for weight in weights):
        raise UsageError("loss_weights must give a finite weight of 0 or more for each task.")
    by_turn = {t: weight for tree, weight in zip(trees, weights, strict=True) for t in tree.turns()}
    weighted = []
    for path in paths:
        if path.turns:
            first = path.turns[0]
            known = first if first in by_turn else first.parent
            if known is None or known not in by_turn:
                raise UsageError("The curriculum weighs tasks, and a path is in no task's tree.")
            path = replace(path, weight=path.weight * by_turn[known])
        weighted.append(path)
    return weighted
