"""A-LoL's loss: REINFORCE, weighted by an episode's ratio to the model that training began with."""

from typing import TYPE_CHECKING

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.losses.objective import Objective
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class ALoLLoss(Objective):
    """A-LoL (abaheti95/LoL-RL) minimises -advantage * w * log-probability, with no gradient in w.

    w is the episode's probability now, divided by that under the starting weights.
    """

    clip: float = Field(0.9, gt=0, lt=1)
    """w is kept within 1 ± this."""

    @property
    def couples_turns(self) -> bool:
        return True

    @property
    def needs(self) -> tuple[str, ...]:
        return ("reference",)

    def terms(self, batch: TokenBatch) -> "Tensor":
        assert batch.reference is not None
        gaps = parts.sum_within(batch.logprobs.detach() - batch.reference, batch.path_ids)
        ratios = gaps.clamp(max=parts.MAX_LOG_RATIO).exp()
        return -ratios.clamp(1 - self.clip, 1 + self.clip) * batch.advantages * batch.logprobs
