"""NudgeRL's loss, which carries what was found under a hint over to the task without it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field

from forkgym.algos.losses.clipped import Clipped
from forkgym.algos.losses.reinforce import Reinforce
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor

_BY_EPISODE = Reinforce(aggregation="sequence_mean")


class NudgeLoss(Clipped):
    """NudgeRL (arXiv 2605.15726) adds a distillation term to the clipped loss of its episodes.

    That term is the mean over episodes of -A * the episode's mean log-probability without its hint.
    It reads the paths that are marked as demonstrations, and the clipped loss reads the others.
    """

    distill_coef: float = Field(0.1, ge=0)

    def __call__(self, batch: TokenBatch) -> "Tensor":
        played = super().__call__(_weighing(batch, demonstrations=False))
        return played + self.distill_coef * _BY_EPISODE(_weighing(batch, demonstrations=True))

    def mean(self, terms: "Tensor", batch: TokenBatch) -> "Tensor":
        """Average over the played episodes alone, so that the copies dilute no shaper's penalty."""
        return super().mean(terms, _weighing(batch, demonstrations=False))


def _weighing(batch: TokenBatch, *, demonstrations: bool) -> TokenBatch:
    """The batch with weights only on its demonstrations, or only on its other paths.

    Selecting those tokens instead would make the host wait for the GPU after every pass.
    """
    assert batch.demonstrated is not None
    return replace(batch, weights=batch.weights * (batch.demonstrated == demonstrations))
