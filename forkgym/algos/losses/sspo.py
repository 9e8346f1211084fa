"""SSPO's loss: one ratio for each sentence, clipped more widely where the model is unsure."""

from typing import Literal

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.losses.clipped import Bounded, Bounds
from forkgym.core.batch import TokenBatch

_NO_ENTROPY = 1e-6
"""Added to both sides of the ratio of entropies, which is thus 1 in an update without any."""


class SSPO(Bounded):
    """SSPO clips a sentence's ratio within bounds that widen with the sentence's entropy.

    That much is from the abstract. We multiply both widths by the sentence's mean entropy over the
    update's, kept within a factor of `stretch` from 1.
    """

    scope: Literal["sentence"] = "sentence"
    eps_low: float = Field(0.2, gt=0, le=1)
    """The width below a ratio of 1, for a sentence of the update's mean entropy."""
    eps_high: float = Field(0.2, gt=0)
    """Likewise, above a ratio of 1."""
    stretch: float = Field(2.0, gt=1)

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, "entropy")

    @property
    def separable(self) -> bool:
        return False

    def bounds(self, batch: TokenBatch) -> Bounds:
        assert batch.entropy is not None and batch.sentence_ids is not None
        entropy = batch.entropy.detach() + _NO_ENTROPY
        relative = parts.mean_within(entropy, batch.sentence_ids) / entropy.mean()
        scale = relative.clamp(1 / self.stretch, self.stretch)
        return 1 - self.eps_low * scale, 1 + self.eps_high * scale, None
