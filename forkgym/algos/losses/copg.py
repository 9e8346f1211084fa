"""CoPG's loss, which learns from any policy's episodes without importance weights."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.core.batch import TokenBatch
from forkgym.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class CoPG(Settings):
    """CoPG contrasts a task's episodes by their reward, less a penalty for leaving the reference.

    With u = reward - `beta` * the episode's log-ratio to the reference, the best policy gives all
    of a task's episodes the same u. That idea is from the abstract. Our loss is u's variance in
    each group, over 2 * `beta`, so that at the reference it has the gradient of REINFORCE with the
    group's mean as its baseline. An episode's advantage stands for its reward.
    """

    needs: ClassVar[tuple[str, ...]] = ("reference",)
    couples_turns: ClassVar[bool] = True

    beta: float = Field(0.1, gt=0)
    """The weight of the KL penalty in the objective whose best policy is sought."""

    def __call__(self, batch: TokenBatch) -> "Tensor":
        assert batch.reference is not None
        paths, groups = batch.path_ids, batch.group_ids
        drift = parts.sum_within(batch.logprobs - batch.reference, paths)
        utility = parts.mean_within(batch.advantages, paths) - self.beta * drift
        # Each token has an equal share of its episode's weight.
        shares = batch.weights / parts.sum_within(batch.weights.new_ones(len(paths)), paths)
        total = parts.sum_within(shares, groups).clamp(min=1e-12)
        mean = parts.sum_within(shares * utility, groups) / total
        return parts.token_mean((utility - mean).square(), shares) / (2 * self.beta)
