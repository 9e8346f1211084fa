"""UloRL's mask, which stops rewarding the tokens that the model has mastered."""

import math
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from forkgym.algos.shaping.entropy import entropies
from forkgym.algos.shaping.scaling import Scaling
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class UloRL(Scaling):
    """UloRL masks mastered tokens of positive advantage while the entropy is low.

    The rule is from the paper's abstract. The two thresholds are ours.
    """

    label: ClassVar[str] = "ulorl"
    needs: ClassVar[tuple[str, ...]] = ("entropy",)

    target: float = Field(0.2, gt=0)
    """The update's mean entropy below which the mask applies."""
    mastered: float = Field(0.99, gt=0, lt=1)
    """The probability above which a token is mastered."""

    def factors(self, batch: TokenBatch) -> "Tensor":
        is_low = entropies(batch).mean() < self.target
        is_mastered = batch.logprobs.detach() > math.log(self.mastered)
        is_masked = is_low & is_mastered & (batch.advantages > 0)
        return (~is_masked).to(batch.advantages.dtype)
