"""Shapers that treat a token by the entropy of the distribution that it came from."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.core.batch import TokenBatch
from forkgym.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


def entropies(batch: TokenBatch) -> "Tensor":
    """Each token's entropy, without a gradient. The shaper must have `entropy` in its `needs`."""
    assert batch.entropy is not None
    return batch.entropy.detach()


def portion(share: float, among: "Tensor") -> float:
    """`share` times the number of tokens that `among` marks.

    The product is rounded, so that a tenth of 30 tokens is not a little over 3.
    """
    return round(share * int(among.sum()), 9)


class ForkingTokens(Settings):
    """Trains only the batch's forking tokens (arXiv 2506.01939), those of the highest entropy."""

    needs: ClassVar[tuple[str, ...]] = ("entropy",)

    top_fraction: float = Field(0.2, gt=0, le=1)
    """The share of the batch's tokens that is trained on."""

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        among = batch.weights > 0
        kept = parts.highest(entropies(batch), among, math.ceil(portion(self.top_fraction, among)))
        return replace(batch, weights=batch.weights * kept, advantages=batch.advantages * kept)


class EntropyAdvantage(Settings):
    """Adds an entropy bonus to each advantage, without changing its sign (arXiv 2506.14758).

    The bonus is min(`alpha` * entropy, |advantage| / `kappa`).
    """

    needs: ClassVar[tuple[str, ...]] = ("entropy",)
    separable: ClassVar[bool] = True
    needs_advantage: ClassVar[bool] = True

    alpha: float = Field(0.4, gt=0)
    kappa: float = Field(2.0, gt=1)

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        bonus = (self.alpha * entropies(batch)).minimum(batch.advantages.abs() / self.kappa)
        return replace(batch, advantages=batch.advantages + bonus)


class ArcherClip(Settings):
    """Archer (arXiv 2507.15778) gives high-entropy tokens a wider clip and a smaller KL penalty.

    The `eps_` settings are the clip widths of low- and high-entropy tokens, on both sides of 1. The
    `kl_` settings are the weights of their KL penalties.
    """

    quantile: float = Field(0.8, ge=0, le=1)
    """A token has high entropy if it is above this quantile of its episode's entropies."""
    eps_low_entropy: float = Field(0.2, gt=0)
    eps_high_entropy: float = Field(0.5, gt=0)
    kl_low_entropy: float = Field(0.001, ge=0)
    kl_high_entropy: float = Field(0.0, ge=0)

    @property
    def needs(self) -> tuple[str, ...]:
        if self.kl_low_entropy or self.kl_high_entropy:
            return ("entropy", "reference")
        return ("entropy",)

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        entropy, weights = entropies(batch), batch.weights
        high = entropy > parts.quantile_within(entropy, batch.path_ids, self.quantile)
        clip = entropy.new_full((), self.eps_high_entropy).where(high, self.eps_low_entropy)
        if batch.clip is not None:
            clip = clip.where(batch.clip.isnan(), batch.clip)
        batch = replace(batch, clip=clip)
        for coef, among in ((self.kl_low_entropy, ~high), (self.kl_high_entropy, high)):
            if coef:
                assert batch.reference is not None
                # Scaled so that low- and high-entropy tokens are each averaged among themselves.
                scale = coef * weights.sum() / (weights * among).sum().clamp(min=1e-12) * among
                batch = batch.penalized(scale * parts.kl(batch.logprobs, batch.reference, "k3"))
        return batch
