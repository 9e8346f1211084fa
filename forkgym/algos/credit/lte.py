"""LTE's credit, which tells the loss which episodes were sampled with a hint."""

from collections.abc import Sequence

from forkgym.algos.credit.outcome import GRPO
from forkgym.core.batch import Path
from forkgym.core.tree import Tree


class LTE(GRPO):
    """GRPO's credit, in which the copy of a hinted episode is marked as a demonstration."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = super().__call__(trees)
        for path in paths:
            path.demonstration = any("copy" in turn.marks for turn in path.turns)
        return paths
