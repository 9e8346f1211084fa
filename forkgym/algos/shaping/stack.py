"""Combines a loss and its shapers into one loss."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from forkgym.algos.losses import parts
from forkgym.core.batch import Reduction, TokenBatch
from forkgym.core.contracts import LossContract, ShaperContract
from forkgym.core.errors import UsageError
from forkgym.core.protocols import Loss

if TYPE_CHECKING:
    from torch import Tensor


class Shaped:
    """A loss that passes each batch through the shapers in order, and then adds their penalties.

    Each shaper gets the batch that the one before it made. Demonstrations that are mixed in go only
    to the shaper's `mix`, and pass through no shaper.
    """

    def __init__(self, loss: Loss, shapers: Sequence[Any]) -> None:
        self._loss = loss
        self._mean = LossContract.of(loss).mean
        contracts = [ShaperContract.of(shaper) for shaper in shapers]
        self._shapers = [contract.shape for contract in contracts if contract.shape is not None]
        self._mix = next((contract.mix for contract in contracts if contract.mix), None)

        # As a loss, it asks for all that any of its members asks for.
        members = [LossContract.of(member) for member in (loss, *self._shapers)]
        self.needs = {need for member in members for need in member.needs}
        self.separable = all(member.separable for member in members)
        self.needs_advantage = all(member.needs_advantage for member in members)
        self.teacher_reductions = {name for each in members for name in each.teacher_reductions}
        self.reductions: dict[str, Reduction] = {}
        self.old_reductions: dict[str, Reduction] = {}
        for member in members:
            self.reductions.update(member.reductions)
            self.old_reductions.update(member.old_reductions)

    def __call__(self, batch: TokenBatch) -> "Tensor":
        if self._mix:
            return self._mix(batch, self._sampled)
        return self._sampled(batch)

    def _sampled(self, batch: TokenBatch) -> "Tensor":
        for shaper in self._shapers:
            batch = shaper(batch)
            if not isinstance(batch, TokenBatch):
                raise UsageError("A shaper must return a TokenBatch.")
        loss = self._loss(batch)
        if batch.penalties is None:
            return loss
        if self._mean:
            return loss + self._mean(batch.penalties, batch)
        return loss + parts.token_mean(batch.penalties, batch.weights)
