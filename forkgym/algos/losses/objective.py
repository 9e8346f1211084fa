"""What most losses share: a term for each token, a KL penalty, and a way to average them."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from forkgym.algos.losses import parts
from forkgym.core.batch import TokenBatch
from forkgym.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

Aggregation = Literal["token_mean", "sequence_mean", "constant", "balanced"]


class Objective(Settings):
    """The base of losses that average a term for each token, and may add a KL penalty.

    A subclass writes `terms`, and sets `couples_turns` if a term reads other turns' tokens.
    `LossContract` explains the properties that the learner reads.
    """

    aggregation: Aggregation = "token_mean"
    """How the tokens' terms are averaged. `token_mean` is the mean over all tokens. `sequence_mean`
    averages within each sequence first, which is an episode or, under turn scope, a turn.
    `constant` divides each episode's sum by `length_constant`, as in Dr. GRPO (arXiv 2503.20783).
    `balanced` averages the tokens of positive and of negative advantage apart (Balanced
    Aggregation, arXiv 2605.04077)."""
    length_constant: float | None = Field(None, gt=0)
    """The divisor of the `constant` aggregation. By default it is 4096, the number of action tokens
    that the default limits allow an episode."""
    kl_coef: float = Field(0.0, ge=0)
    """The weight of a penalty for leaving the weights that training started from."""
    kl_estimator: parts.Estimator = "k3"
    """How that penalty estimates the KL divergence from the sampled tokens: see `parts.kl`."""

    @model_validator(mode="after")
    def _constant_has_a_use(self) -> Self:
        if self.length_constant and self.aggregation != "constant":
            raise ValueError("length_constant has an effect only with aggregation = 'constant'")
        return self

    def terms(self, batch: TokenBatch) -> "Tensor":
        """Each token's loss, of shape [tokens], before averaging and without the KL penalty."""
        raise NotImplementedError

    @property
    def couples_turns(self) -> bool:
        return False

    @property
    def turns_are_sequences(self) -> bool:
        """Whether `sequence_mean` averages within each turn, and not within each episode."""
        return False

    @property
    def needs(self) -> tuple[str, ...]:
        return ("reference",) if self.kl_coef else ()

    @property
    def separable(self) -> bool:
        return not self.couples_turns and self.aggregation != "balanced"

    @property
    def needs_advantage(self) -> bool:
        return self.separable and not self.kl_coef

    def __call__(self, batch: TokenBatch) -> "Tensor":
        terms = self.terms(batch)
        loss = (
            _balanced(terms, batch) if self.aggregation == "balanced" else self.mean(terms, batch)
        )
        if not self.kl_coef:
            return loss
        assert batch.reference is not None
        drift = parts.kl(batch.logprobs, batch.reference, self.kl_estimator)
        return loss + self.kl_coef * self.mean(drift, batch)

    def mean(self, terms: "Tensor", batch: TokenBatch) -> "Tensor":
        """Average the tokens' terms by `aggregation`. For `balanced`, this is a token mean.

        A path of weight 2 counts as two copies of itself, in the divisor too.
        """
        if self.aggregation == "sequence_mean":
            return parts.token_mean(terms, _shares(batch, by_turn=self.turns_are_sequences))
        if self.aggregation == "constant":
            divisor = _shares(batch).sum() * (self.length_constant or 4096)
            return (terms * batch.weights).sum() / divisor.clamp(min=1e-12)
        return parts.token_mean(terms, batch.weights)


class Corrected(Objective):
    """The base of losses that can correct for a gap between the sampler and the old policy.

    Their ratios are taken against the old policy, which is the learner before the batch's first
    update. The sampler that drew the tokens may have had other probabilities. With `correction =
    "token"` and `correction_mode = "mask"`, a clipped loss is decoupled PPO (arXiv 2505.24298).
    """

    correction: Literal["none", "token", "episode"] = "none"
    """Whether to weigh each term by an importance weight: the old probability divided by the
    sampler's, either of its token or of its whole episode."""
    correction_cap: float = Field(2.0, gt=1)
    correction_mode: Literal["clamp", "mask"] = "clamp"
    """A weight over the cap is cut to it (truncated importance sampling), or to 0 (AReaL)."""

    @model_validator(mode="after")
    def _cap_has_a_use(self) -> Self:
        usual = (self.correction_cap, self.correction_mode) == (2.0, "clamp")
        if self.correction == "none" and not usual:
            raise ValueError("correction_cap and correction_mode have no effect without correction")
        return self

    @property
    def separable(self) -> bool:
        return super().separable and self.correction != "episode"

    def corrections(self, batch: TokenBatch) -> "Tensor":
        """Each token's importance weight, after the cap. All are 1 without a `correction`."""
        if self.correction == "none":
            return batch.old.new_ones(len(batch.old))
        gaps = batch.old - batch.sampled
        if self.correction == "episode":
            gaps = parts.sum_within(gaps, batch.path_ids)
        weights = gaps.clamp(-parts.MAX_LOG_RATIO, parts.MAX_LOG_RATIO).exp()
        over = self.correction_cap if self.correction_mode == "clamp" else 0.0
        return weights.where(weights <= self.correction_cap, over)


def _shares(batch: TokenBatch, *, by_turn: bool = False) -> "Tensor":
    """Share each sequence's weight among its tokens, but for those whose weight a shaper zeroed."""
    kept = (batch.weights > 0).to(batch.weights.dtype)
    sizes = parts.sum_within(kept, batch.turn_ids if by_turn else batch.path_ids)
    return batch.weights / sizes.clamp(min=1)


def _balanced(terms: "Tensor", batch: TokenBatch) -> "Tensor":
    """Average the terms by Balanced Aggregation (arXiv 2605.04077).

    In each group, each sign of the advantage gets its own token mean, which is weighted by that
    sign's share of the episodes.
    """
    shares, groups = _shares(batch), batch.group_ids
    sides = groups * 3 + batch.advantages.sign().long() + 1
    sides = sides.unique(return_inverse=True)[1]
    of_group = shares / parts.sum_within(shares, groups).clamp(min=1e-12)
    within = batch.weights / parts.sum_within(batch.weights, sides).clamp(min=1e-12)
    weights = parts.sum_within(of_group, sides) * within
    return parts.token_mean(terms * (batch.advantages != 0), weights)
