"""LaSeR's loss, which also fits the model's self-score."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field

from forkgym.algos.losses.clipped import Clipped
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class LaSeRLoss(Clipped):
    """LaSeR (arXiv 2510.14943) adds the self-score's mean squared error to the clipped loss.

    The credit rule `laser` gives each self-score's token as a demonstration. Its advantage holds
    the log-probability to aim at, and its weight turns the error into that of the score.
    """

    score_coef: float = Field(0.1, gt=0)

    def __call__(self, batch: TokenBatch) -> "Tensor":
        is_score = batch.demonstrated
        if is_score is None:
            return super().__call__(batch)
        errors = batch.weights * (batch.logprobs - batch.advantages) ** 2
        mean_error = errors.where(is_score, 0.0).sum() / is_score.sum().clamp(min=1)
        # A weight of 0 leaves a token out. Selecting the others would wait for the device.
        weights, advantages = batch.weights * ~is_score, batch.advantages * ~is_score
        episodes = replace(batch, weights=weights, advantages=advantages)
        return super().__call__(episodes) + self.score_coef * mean_error
