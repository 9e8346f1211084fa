"""Take turns on a GPU with a vLLM server, which sleeps while the learner works."""

import torch
import torch.distributed as dist

from forkgym.engine.descent import Descent
from forkgym.engine.memory import free_bytes
from forkgym.engine.orders import Orders

_COPIES_IN_SAVING = 3
"""A weight is gathered and may be converted, while the one before it is still held."""


class SharedCard:
    """Frees what the learner does not need between two updates. Each rank makes one.

    The weights stay, since they are sent to the servers and checked against them. Adam's two
    moments, which are twice their size, wait in the computer's memory.
    """

    def __init__(self, learner: Descent, orders: Orders | None) -> None:
        self._optimizer, self._device = learner.optimizer, learner.network.device
        self._orders = orders
        if orders:
            orders.register("leave_card", self._leave)
            orders.register("take_card", self._take)

    def leave(self) -> None:
        """Make room on every rank's card, and return when all ranks have done so."""
        if self._orders:
            self._orders.give("leave_card")
        else:
            self._leave()

    def take(self) -> None:
        """Bring back on every rank what `leave` has moved away."""
        if self._orders:
            self._orders.give("take_card")
        else:
            self._take()

    def has_room_to_save(self) -> bool:
        """Whether this rank's card has room, as it is now, to gather the weights one at a time."""
        largest: int = max(
            each.nbytes for g in self._optimizer.param_groups for each in g["params"]
        )
        return free_bytes(self._device) > _COPIES_IN_SAVING * largest

    def _leave(self) -> None:
        self._move_moments(torch.device("cpu"))
        # torch keeps the memory that it has freed, where no other process can have it.
        torch.cuda.empty_cache()
        if self._orders:
            dist.barrier(self._orders.group)

    def _take(self) -> None:
        self._move_moments(self._device)

    def _move_moments(self, device: torch.device) -> None:
        for state in self._optimizer.state.values():
            for key in state.keys() - {"step"}:
                state[key] = state[key].to(device)
