"""EKSFT's loss: imitation that spares the tokens where it would cost the model most."""

import math
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.losses.divergence import kl, log_probabilities
from forkgym.core.batch import Logits, Reduction, TokenBatch
from forkgym.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

_NO_DRIFT = 1e-4
"""A KL divergence below this is rounding. On the first update, every token's is."""


class EKSFT(Settings):
    """EKSFT does not imitate the tokens of highest entropy, nor those of highest KL from the start.

    It rewards the entropy of the first kind, and penalises the KL divergence of the second. A call
    syntax that is new to the model is just what it would mask. Unlike the authors, we choose over
    the whole update, and never choose a token by a KL divergence of 0.
    """

    needs: ClassVar[tuple[str, ...]] = ("teacher_logits", "start_as_teacher")

    top_fraction: float = Field(0.2, gt=0, lt=0.5)
    """The share of the tokens that is masked for its entropy, and likewise for its KL."""
    entropy_coef: float = Field(0.05, ge=0)
    """The weight of the mean entropy, which is divided by the log of the vocabulary's size."""
    kl_coef: float = Field(0.05, ge=0)

    @property
    def reductions(self) -> dict[str, Reduction]:
        return {"scaled_entropy": _scaled_entropy, "start_kl": _start_kl}

    def __call__(self, batch: TokenBatch) -> "Tensor":
        entropy, drift = batch.reduced["scaled_entropy"], batch.reduced["start_kl"]
        weights = batch.weights
        is_trained = weights > 0
        has_drifted = is_trained & (drift > _NO_DRIFT)
        count = math.floor(round(self.top_fraction * int(is_trained.sum()), 9))
        is_unsure = parts.highest(entropy.detach(), is_trained, count)
        is_far = parts.highest(drift.detach(), has_drifted, min(count, int(has_drifted.sum())))
        is_imitated = ~(is_unsure | is_far)
        return (
            parts.token_mean(-batch.advantages * batch.logprobs, weights * is_imitated)
            - self.entropy_coef * parts.token_mean(entropy, weights * is_unsure)
            + self.kl_coef * parts.token_mean(drift, weights * is_far)
        )


def _scaled_entropy(logits: Logits) -> "Tensor":
    return parts.scaled_entropy(logits.own)


def _start_kl(logits: Logits) -> "Tensor":
    return kl(*log_probabilities(logits))
