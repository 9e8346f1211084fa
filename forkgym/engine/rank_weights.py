"""Save and restore the weights of a learner that spans several ranks."""

from pathlib import Path

import torch
import torch.distributed as dist

from forkgym.engine import weights
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.orders import Orders


class RankWeights:
    """The weights and the optimiser's state on all ranks. Each rank makes one."""

    def __init__(self, learner: PackedLearner, orders: Orders, network: Network | None) -> None:
        """`network` is the first rank's whole model, and None on the other ranks."""
        self._learner, self._orders, self._network = learner, orders, network
        orders.register("refresh", self._refresh)
        orders.register("save", self._save)
        orders.register("restore", self._restore)

    def refresh(self) -> None:
        """Bring the first rank's whole copy of a sharded model up to date."""
        assert self._network is not None
        if self._network.version != self._learner.network.version:
            self._orders.give("refresh")

    def save(self, folder: Path) -> None:
        """Save the first rank's whole weights, and the ranks' optimiser state."""
        assert self._network is not None
        weights.save_weights(self._network.model, folder)
        self._orders.give("save", folder)

    def restore(self, folder: Path, version: int) -> None:
        """Load a checkpoint's weights and optimiser state on all ranks, and set the version."""
        assert self._network is not None
        weights.restore_weights(self._network.model, folder)
        self._network.version = version
        self._orders.give("restore", folder, version)

    def _refresh(self) -> None:
        learner = self._learner
        own = dict(self._network.model.named_parameters()) if self._network else {}
        for name, parameter in learner.parameters.items():
            whole = learner.team.whole(parameter.detach())
            if own:
                own[name].detach().copy_(whole)
        if self._network:
            self._network.version = learner.network.version

    def _save(self, folder: Path) -> None:
        weights.save_moments(self._learner, folder)
        dist.barrier(self._orders.group)

    @torch.no_grad()
    def _restore(self, folder: Path, version: int) -> None:
        learner = self._learner
        own = dict(self._network.model.named_parameters()) if self._network else {}
        for name, parameter in learner.parameters.items():
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
            dist.broadcast(whole.copy_(own[name]) if own else whole, 0)
            parameter.copy_(learner.team.like(parameter, whole))
        learner.network.version = version
        weights.restore_moments(learner, folder)
