"""Losses that drop the tokens which have moved too far from the sampler's probabilities."""

from typing import TYPE_CHECKING

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.losses.objective import Objective
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class SAO(Objective):
    """SAO (arXiv 2607.07508) drops a token whose ratio is out of bounds, whatever its advantage."""

    eps_low: float = Field(0.3, gt=0, le=1)
    """A token's ratio to the sampler's probability must be above 1 - `eps_low`."""
    eps_high: float = Field(5.0, gt=0)
    """The ratio must also be below 1 + `eps_high`."""

    def terms(self, batch: TokenBatch) -> "Tensor":
        ratio = parts.log_ratio(batch.logprobs.detach(), batch.sampled).exp()
        inside = (ratio > 1 - self.eps_low) & (ratio < 1 + self.eps_high)
        return -ratio * inside * batch.advantages * batch.logprobs


class CPPO(Objective):
    """CPPO (arXiv 2606.10968) drops the tokens that drift beyond their episode's running budget.

    A token's drift is the absolute difference between its current probability and the sampler's. It
    may drift by what the episode's earlier tokens have left of the budget. A token is always kept
    if its update moves it back towards the sampler's probability.
    """

    delta: float = Field(0.15, gt=0)
    """The budget at an episode's start, and the most weighted drift that one token may have."""
    w_min: float = Field(0.8, gt=0, le=1)
    """The weight of the drift of an episode's last token. Weights fall linearly to it from 1."""
    delta_b: float = Field(0.02, gt=0)
    """The least drift that each token adds to the budget. It adds the 0.9 quantile of its episode's
    drifts, held between this value and twice this value."""

    @property
    def couples_turns(self) -> bool:
        return True

    def terms(self, batch: TokenBatch) -> "Tensor":
        ids = batch.path_ids
        ratio = parts.log_ratio(batch.logprobs, batch.sampled).exp()
        drift = (batch.logprobs.detach().exp() - batch.sampled.exp()).abs()
        way = parts.places(ids).to(drift.dtype) / (ids.bincount()[ids] - 1).clamp(min=1)
        weights = 1 - (1 - self.w_min) * way
        allowance = parts.quantile_within(drift, ids, 0.9).clamp(self.delta_b, 2 * self.delta_b)
        saved = weights * (allowance - drift)
        limit = (self.delta + parts.sum_so_far(saved, ids) - saved).clamp(max=self.delta)
        kept = (batch.advantages * (ratio - 1) <= 0) | (weights * drift <= limit)
        return -batch.advantages * ratio * kept
