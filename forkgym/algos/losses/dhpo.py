"""DHPO's loss, which mixes a token's clipped term with its turn's."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.losses.clipped import Bounded, Bounds, clipped_terms
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_RANGE = 1e-3
"""Entropies that differ only by rounding must not be spread over all of 0 to 1."""


class DHPO(Bounded):
    """DHPO clips the token's ratio and the sequence's apart, and mixes the two terms.

    That much is from the abstract. Our sequence is a turn, and the widths are ours.
    """

    scope: Literal["token"] = "token"
    mixing: Literal["even", "entropy"] = "even"
    """The token's term has the weight 0.5, or its entropy scaled to 0..1 over the update. The
    turn's term has the rest."""
    eps_low: float = Field(0.2, gt=0, le=1)
    eps_high: float = Field(0.28, gt=0)
    turn_eps_low: float = Field(0.2, gt=0, le=1)
    turn_eps_high: float = Field(0.28, gt=0)

    @property
    def needs(self) -> tuple[str, ...]:
        if self.mixing == "entropy":
            return (*super().needs, "entropy")
        return super().needs

    @property
    def separable(self) -> bool:
        return super().separable and self.mixing == "even"

    def bounds(self, batch: TokenBatch) -> Bounds:
        one = batch.old.new_ones(())
        return one - self.eps_low, one + self.eps_high, None

    def terms(self, batch: TokenBatch) -> "Tensor":
        gaps = parts.log_ratio(batch.logprobs.detach(), batch.old)
        ratio = parts.lifted(batch.logprobs, parts.mean_within(gaps, batch.turn_ids))
        one = batch.old.new_ones(())
        bounds = (one - self.turn_eps_low, one + self.turn_eps_high, None)
        of_turn = clipped_terms(ratio, batch.advantages, bounds) * self.corrections(batch)
        share = self._token_share(batch)
        return share * super().terms(batch) + (1 - share) * of_turn

    def _token_share(self, batch: TokenBatch) -> "Tensor | float":
        if self.mixing == "even":
            return 0.5
        assert batch.entropy is not None
        above_least = (batch.entropy - batch.entropy.min()).detach()
        return above_least / above_least.max().clamp(min=_LEAST_RANGE)
