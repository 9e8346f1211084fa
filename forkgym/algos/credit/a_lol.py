"""A-LoL's credit: a stored episode's advantage is how far it beat its task's mean."""

from collections.abc import Sequence
from typing import ClassVar

from forkgym.algos.credit.imitation import Imitate
from forkgym.core.batch import Path
from forkgym.core.tree import OFFLINE_ADVANTAGE, Tree


class ALoL(Imitate):
    """A-LoL (abaheti95/LoL-RL) gives each demonstration the advantage that it had in its run."""

    needs: ClassVar[tuple[str, ...]] = ("offline_advantages",)

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        return [
            Path.per_episode(episode, tree.meta[OFFLINE_ADVANTAGE], group=group)
            for group, tree in enumerate(trees)
            if OFFLINE_ADVANTAGE in tree.meta
            for episode in tree.kept()
        ]
