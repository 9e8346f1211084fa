"""Clipped policy-gradient losses: PPO's, and variants with other ratios or other bounds."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from forkgym.algos.losses import parts
from forkgym.algos.losses.objective import Aggregation, Corrected
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor

Scope = Literal["token", "sentence", "turn", "episode", "prefix"]
Bounds = tuple["Tensor", "Tensor", "Tensor | float | None"]
"""The lower and upper clip bounds of the ratio, and the dual clip: the greatest ratio that counts
for a negative advantage, or None."""


def clipped_terms(ratio: "Tensor", advantages: "Tensor", bounds: Bounds) -> "Tensor":
    """PPO's term for each token: the worse of -advantage * ratio with and without the clip."""
    low, high, dual = bounds
    costs = -advantages
    terms = (costs * ratio).maximum(costs * ratio.clamp(low, high))
    if dual is None:
        return terms
    return terms.minimum(costs * dual).where(advantages < 0, terms)


class Bounded(Corrected):
    """The base of losses that clip a probability ratio as PPO does. A subclass writes `bounds`."""

    scope: Scope = "token"
    """Which ratio a token gets. `token` is its own. `sentence`, `turn` and `episode` are the
    geometric mean over that span, and `prefix` is the product over its episode so far."""

    def bounds(self, batch: TokenBatch) -> Bounds:
        """The lower, upper and dual clip bounds, each for all tokens or for each token."""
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
        low, high, dual = self.bounds(batch)
        # A shaper's width replaces the loss's, and a width for one side replaces one for both.
        for width in (batch.clip, batch.clip_low):
            if width is not None:
                low = low.where(width.isnan(), 1 - width)
        for width in (batch.clip, batch.clip_high):
            if width is not None:
                high = high.where(width.isnan(), 1 + width)
        terms = clipped_terms(self.ratio(batch), batch.advantages, (low, high, dual))
        return terms * self.corrections(batch)

    def ratio(self, batch: TokenBatch) -> "Tensor":
        """Each token's ratio of current to old probability, pooled over `scope`."""
        if self.scope == "token":
            return parts.log_ratio(batch.logprobs, batch.old).exp()
        return parts.lifted(batch.logprobs, self.pooled(batch))

    def pooled(self, batch: TokenBatch) -> "Tensor":
        """Each token's log-ratio pooled over a `scope` other than `token`, without a gradient."""
        gaps = parts.log_ratio(batch.logprobs.detach(), batch.old)
        if self.scope == "prefix":
            return parts.sum_so_far(gaps, batch.path_ids)
        ids = {"sentence": batch.sentence_ids, "turn": batch.turn_ids, "episode": batch.path_ids}
        pools = ids[self.scope]
        assert pools is not None
        return parts.mean_within(gaps, pools)


class Clipped(Bounded):
    """PPO (arXiv 1707.06347) clips a probability ratio, per token or pooled over a longer span.

    With `scope = "episode"` the ratio is that of GSPO (arXiv 2507.18071), which LUSPO
    (arXiv 2602.05261) also uses. `call_damping` turns it into TN-GSPO's (arXiv 2606.27974).
    """

    eps_low: float = Field(0.2, gt=0, le=1)
    """The ratio's lower clip bound is 1 - `eps_low`."""
    eps_high: float = Field(0.2, gt=0)
    """The ratio's upper clip bound is 1 + `eps_high`."""
    dual_clip: float | None = Field(None, gt=1)
    """The largest ratio that counts for a negative advantage."""
    call_damping: float = Field(0.0, ge=0)
    """TN-GSPO divides an episode's log-ratio by 1 + `call_damping` * calls ** `call_power`, where
    calls is the episode's number of tool calls."""
    call_power: float = Field(1.0, gt=0)
    """The exponent in the formula of `call_damping`."""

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
    """CTPO (arXiv 2605.07331) clips the product of the ratios so far, within widening bounds."""

    scope: Scope = "prefix"
    log_low: float = Field(0.025, gt=0)
    """At an episode's t-th token, the log-ratio's lower bound is -`log_low` * t ** `power`."""
    log_high: float = Field(0.05, gt=0)
    """The log-ratio's upper bound is `log_high` * t ** `power`."""
    log_dual: float = Field(0.05, gt=0)
    """For a negative advantage, the log-ratio counts only up to `log_dual` * t ** `power`."""
    power: float = Field(0.5, ge=0)

    def bounds(self, batch: TokenBatch) -> Bounds:
        growth = (parts.places(batch.path_ids) + 1).to(batch.old.dtype) ** self.power
        low, high, dual = (
            (width * growth).clamp(max=parts.MAX_LOG_RATIO).exp()
            for width in (-self.log_low, self.log_high, self.log_dual)
        )
        return low, high, dual


class DCPOLoss(Bounded):
    """DCPO (arXiv 2509.02333) clips the ratio within bounds that widen for unlikely tokens."""

    aggregation: Aggregation = "sequence_mean"
    eps_low: float = Field(0.16, gt=0)
    """The lower bound is (1 + sqrt(max(0, 1 - 4 * `eps_low` / p))) / 2, for old probability p."""
    eps_high: float = Field(0.2, gt=0)
    """The upper bound is (1 + sqrt(1 + 4 * `eps_high` / p)) / 2, capped at the greater of 10 and
    `dual_clip`."""
    dual_clip: float = Field(10.0, gt=1)
    """The largest ratio that counts for a negative advantage."""

    def bounds(self, batch: TokenBatch) -> Bounds:
        chance = batch.old.exp()
        low = 0.5 + 0.5 * (1 - 4 * self.eps_low / chance).clamp(min=0).sqrt()
        high = 0.5 + 0.5 * (1 + 4 * self.eps_high / chance).sqrt()
        return low, high.clamp(max=max(self.dual_clip, 10.0)), self.dual_clip


class AMPO(Clipped):
    """AMPO (arXiv 2510.02227) clips the policy's own tokens, and shapes those of a demonstration.

    A demonstration's token has the term -A * p / (p + `softness`), which pulls hardest on unlikely
    tokens and needs no probability from whoever wrote it.
    """

    softness: float = Field(0.1, gt=0)

    def terms(self, batch: TokenBatch) -> "Tensor":
        assert batch.demonstrated is not None
        chance = batch.logprobs.exp()
        shaped = -batch.advantages * chance / (chance + self.softness)
        return shaped.where(batch.demonstrated, super().terms(batch))
