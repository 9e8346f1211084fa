"""Save and restore the weights of a learner that spans several ranks."""

from pathlib import Path

import torch.distributed as dist

from forkgym.engine import weights
from forkgym.engine.learner import PackedLearner
from forkgym.engine.orders import Orders
from forkgym.engine.whole_weights import WholeWeights


class RankWeights:
    """The weights and the optimiser's state on all ranks. Each rank makes one."""

    def __init__(self, learner: PackedLearner, whole: WholeWeights, orders: Orders) -> None:
        self._learner, self._whole, self._orders = learner, whole, orders
        orders.register("save", self._save)
        orders.register("restore", self._restore)

    def save(self, folder: Path) -> None:
        """Save the weights from the first rank, and each rank's part of the optimiser's state."""
        self._whole.save(folder)
        self._orders.give("save", folder)

    def restore(self, folder: Path, version: int) -> None:
        """Have each rank read its part of a checkpoint, and set the version."""
        self._orders.give("restore", folder, version)

    def _save(self, folder: Path) -> None:
        weights.save_moments(self._learner, folder)
        dist.barrier(self._orders.group)

    def _restore(self, folder: Path, version: int) -> None:
        weights.restore_learner(self._learner, folder, version)
        dist.barrier(self._orders.group)  # the first rank may delete the checkpoint later
