"""REINFORCE-style losses: -weight * advantage * log-probability, with no gradient in the weight."""

import math
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from forkgym.algos.losses import parts
from forkgym.algos.losses.objective import Corrected, Objective
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class Reinforce(Objective):
    """REINFORCE minimises -advantage * log-probability, with no ratio and no clip.

    With advantages of 1, this is supervised learning.
    """

    scale: float = Field(1.0, gt=0)
    """A factor on each token's term. It does not apply to the KL penalty."""

    def terms(self, batch: TokenBatch) -> "Tensor":
        return -self.scale * batch.advantages * batch.logprobs


class CISPO(Corrected):
    """CISPO (arXiv 2506.13585) weighs REINFORCE by the clipped ratio, so no gradient is cut off.

    The ratio is clipped to between `weight_min` and `weight_max`.
    """

    weight_min: float = Field(0.0, ge=0, le=1)
    weight_max: float = Field(5.0, ge=1)

    def terms(self, batch: TokenBatch) -> "Tensor":
        ratio = parts.log_ratio(batch.logprobs.detach(), batch.old).exp()
        weights = ratio.clamp(self.weight_min, self.weight_max) * self.corrections(batch)
        return -weights * batch.advantages * batch.logprobs


class VESPO(Corrected):
    """VESPO (arXiv 2602.10693) weighs REINFORCE by a smooth function of the sequence's ratio.

    With W the product of the ratios of a sequence's tokens, the weight is the bump W ** k *
    exp(lambda * (1 - W)). A token uses `k_neg` and `lambda_neg` if its advantage is negative, and
    otherwise `k_pos` and `lambda_pos`.
    """

    scope: Literal["turn", "episode"] = "episode"
    """Whether a sequence is a turn or a whole episode."""
    k_pos: float = Field(2.0, gt=0)
    lambda_pos: float = Field(3.0, ge=1e-4)
    k_neg: float = Field(3.0, gt=0)
    lambda_neg: float = Field(2.0, ge=1e-4)

    @model_validator(mode="after")
    def _corrects_once(self) -> Self:
        if self.correction == "episode":
            raise ValueError("VESPO multiplies the tokens' corrections itself, so give 'token'")
        return self

    @property
    def couples_turns(self) -> bool:
        return self.scope == "episode"

    @property
    def turns_are_sequences(self) -> bool:
        return self.scope == "turn"

    def terms(self, batch: TokenBatch) -> "Tensor":
        gaps = parts.log_ratio(batch.logprobs.detach(), batch.old)
        gaps = gaps + self.corrections(batch).clamp(min=1e-8).log()
        total = parts.sum_within(gaps, batch.turn_ids if self.scope == "turn" else batch.path_ids)
        total = total.clamp(math.log(1e-8), parts.MAX_LOG_RATIO)
        rise, fall = (
            (k * total + decay * (1 - total.exp())).exp()
            for k, decay in ((self.k_pos, self.lambda_pos), (self.k_neg, self.lambda_neg))
        )
        weights = rise.where(batch.advantages >= 0, fall).nan_to_num(0.0, 0.0)
        return -weights * batch.advantages * batch.logprobs
