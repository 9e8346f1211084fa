"""RSI-S's shaper, which drops the tokens that are far more or less surprising than expected."""

from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field, model_validator

from forkgym.algos.losses import parts
from forkgym.algos.shaping.entropy import entropies
from forkgym.algos.shaping.scaling import Scaling
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_ENTROPY = 1e-6
_TIE = 1e-4
"""Tokens with equal contexts differ by rounding between passes, and must be kept alike."""


class RSI(Scaling):
    """RSI-S keeps the tokens whose surprisal, relative to the entropy, is within an interval.

    That much is from the abstract. We take -log p / entropy, and an interval between two quantiles
    of the update's tokens.
    """

    label: ClassVar[str] = "rsi_s"
    needs: ClassVar[tuple[str, ...]] = ("entropy",)

    low_quantile: float = Field(0.1, ge=0, le=1)
    high_quantile: float = Field(0.99, ge=0, le=1)

    @model_validator(mode="after")
    def _is_an_interval(self) -> Self:
        if not 0 < self.high_quantile - self.low_quantile < 1:
            raise ValueError("low_quantile must be below high_quantile, and they must drop a token")
        return self

    def factors(self, batch: TokenBatch) -> "Tensor":
        surprise = -batch.logprobs.detach() / entropies(batch).clamp(min=_LEAST_ENTROPY)
        together = batch.path_ids.new_zeros(len(surprise))
        low = parts.quantile_within(surprise, together, self.low_quantile)
        high = parts.quantile_within(surprise, together, self.high_quantile)
        is_kept = (surprise >= low * (1 - _TIE)) & (surprise <= high * (1 + _TIE))
        return is_kept.to(surprise.dtype)
