"""The DPO loss, which learns from pairs of a better and a worse path."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.core.batch import TokenBatch
from forkgym.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class Preference(Settings):
    """DPO (arXiv 2305.18290) trains the model to prefer the winner of each pair of paths.

    Each group must be one pair: the winner with advantages of 1, and the loser with -1.
    """

    needs: ClassVar[tuple[str, ...]] = ("reference",)

    beta: float = Field(0.1, gt=0)
    """DPO's beta, which scales the margin between the two paths' log-ratios to the reference."""
    imitation: float = Field(0.01, ge=0)
    """The weight of the winners' mean negative log-likelihood."""
    turn_means: bool = False
    """Whether a turn's log-ratio is the mean over its tokens, and not their sum."""

    def __call__(self, batch: TokenBatch) -> "Tensor":
        assert batch.reference is not None
        gains = (batch.logprobs - batch.reference) * batch.advantages.sign()
        if self.turn_means:
            gains = gains / batch.turn_ids.bincount()[batch.turn_ids]
        margins = gains.new_zeros(int(batch.group_ids.max()) + 1).index_add(
            0, batch.group_ids, gains
        )
        loss = (-self.beta * margins).logaddexp(margins.new_zeros(())).mean()
        winners = batch.weights * (batch.advantages > 0)
        return loss - self.imitation * parts.token_mean(batch.logprobs, winners)
