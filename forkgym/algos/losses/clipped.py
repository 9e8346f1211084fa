"""The clipped policy gradient: a ratio over some scope, held within bounds."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from forkgym.algos.losses import parts
from forkgym.algos.losses.objective import Aggregation, Corrected
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor

Scope = Literal["token", "sentence", "turn", "episode", "prefix"]
Bounds = tuple["Tensor", "Tensor", "Tensor | float | None"]
"""The least and the greatest ratio, and the greatest that counts for a negative advantage."""


class Bounded(Corrected):
    """A subclass writes `bounds`."""

    scope: Scope = "token"
    """A ratio is a token's own, the geometric mean over its sentence, turn or episode, or the
    product over its episode so far."""

    def bounds(self, batch: TokenBatch) -> Bounds:
        raise NotImplementedError

    @property
    def needs(self) -> tuple[str, ...]:
        if self.scope == "sentence":
            return (*super().needs, "sentences")
        return super().needs

    @property
    def turns_are_sequences(self) -> bool:
        return self.scope == "turn"

    @property
    def couples_turns(self) -> bool:
        return self.scope in ("episode", "prefix")

    def terms(self, batch: TokenBatch) -> "Tensor":
        ratio, advantages = self.ratio(batch), batch.advantages
        low, high, dual = self.bounds(batch)
        if batch.clip is not None:
            usual = batch.clip.isnan()
            low, high = low.where(usual, 1 - batch.clip), high.where(usual, 1 + batch.clip)
        costs = -advantages
        terms = (costs * ratio).maximum(costs * ratio.clamp(low, high))
        if dual is not None:
            terms = terms.minimum(costs * dual).where(advantages < 0, terms)
        return terms * self.corrections(batch)

    def ratio(self, batch: TokenBatch) -> "Tensor":
        if self.scope == "token":
            return parts.log_ratio(batch.logprobs, batch.old).exp()
        return parts.lifted(batch.logprobs, self.pooled(batch))

    def pooled(self, batch: TokenBatch) -> "Tensor":
        gaps = parts.log_ratio(batch.logprobs.detach(), batch.old)
        if self.scope == "prefix":
            return parts.sum_so_far(gaps, batch.path_ids)
        ids = {"sentence": batch.sentence_ids, "turn": batch.turn_ids, "episode": batch.path_ids}
        pools = ids[self.scope]
        assert pools is not None
        return parts.mean_within(gaps, pools)


class Clipped(Bounded):
    """PPO's objective (arXiv 1707.06347), with one ratio per token or pooled over more."""

    eps_low: float = Field(0.2, gt=0, le=1)
    eps_high: float = Field(0.2, gt=0)
    dual_clip: float | None = Field(None, gt=1)
    """The largest ratio that counts for a negative advantage."""
    call_damping: float = Field(0.0, ge=0)
    call_power: float = Field(1.0, gt=0)
    """TN-GSPO divides an episode's log-ratio by 1 + `call_damping` * its calls ** `call_power`."""

    @model_validator(mode="after")
    def _damping_has_a_use(self) -> Self:
        if self.call_damping and self.scope != "episode":
            raise ValueError("call_damping counts an episode's calls, so scope must be 'episode'")
        return self

    def bounds(self, batch: TokenBatch) -> Bounds:
        one = batch.old.new_ones(())
        return one - self.eps_low, one + self.eps_high, self.dual_clip

    def pooled(self, batch: TokenBatch) -> "Tensor":
        if not self.call_damping:
            return super().pooled(batch)
        assert batch.calls is not None
        return super().pooled(batch) / (1 + self.call_damping * batch.calls**self.call_power)


class CTPO(Bounded):
    """The product of the ratios so far, within bounds that widen with it (arXiv 2605.07331)."""

    scope: Scope = "prefix"
    log_low: float = Field(0.025, gt=0)
    log_high: float = Field(0.05, gt=0)
    log_dual: float = Field(0.05, gt=0)
    power: float = Field(0.5, ge=0)

    def bounds(self, batch: TokenBatch) -> Bounds:
        growth = (parts.places(batch.path_ids) + 1).to(batch.old.dtype) ** self.power
        low, high, dual = (
            (width * growth).clamp(max=parts.MAX_LOG_RATIO).exp()
            for width in (-self.log_low, self.log_high, self.log_dual)
        )
        return low, high, dual


class DCPOLoss(Bounded):
    """DCPO's bounds, which are wider for an unlikely token (arXiv 2509.02333)."""

    aggregation: Aggregation = "sequence_mean"
    eps_low: float = Field(0.16, gt=0)
    eps_high: float = Field(0.2, gt=0)
    dual_clip: float = Field(10.0, gt=1)

    def bounds(self, batch: TokenBatch) -> Bounds:
        chance = batch.old.exp()
        low = 0.5 + 0.5 * (1 - 4 * self.eps_low / chance).clamp(min=0).sqrt()
        high = 0.5 + 0.5 * (1 + 4 * self.eps_high / chance).sqrt()
        return low, high.clamp(max=max(self.dual_clip, 10.0)), self.dual_clip
