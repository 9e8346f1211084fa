"""A loss that fits an episode's log-ratio to its advantage, and needs no importance weights."""

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from forkgym.algos.losses import parts
from forkgym.algos.losses.objective import Aggregation, Objective
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class Regression(Objective):
    """The mean over episodes of (`beta` * the sum of the tokens' log-ratios - A) ** 2.

    MInTRL regresses on the advantage, so that it does not matter who wrote a token. The formula is
    ours.
    """

    aggregation: Aggregation = "sequence_mean"
    beta: float = Field(0.1, gt=0)
    """An episode's target is A / `beta` in log-probability above the old policy."""

    @model_validator(mode="after")
    def _has_one_term_an_episode(self) -> Self:
        if self.aggregation != "sequence_mean":
            raise ValueError("there is one term an episode, so aggregation must be 'sequence_mean'")
        return self

    @property
    def couples_turns(self) -> bool:
        return True

    def terms(self, batch: TokenBatch) -> "Tensor":
        """Each token gets its episode's term, which the mean within the episode leaves as it is."""
        moved = parts.sum_within(batch.logprobs - batch.old, batch.path_ids)
        return (self.beta * moved - parts.mean_within(batch.advantages, batch.path_ids)).square()
