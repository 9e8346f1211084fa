"""ROVER's loss, which fits log-ratios to the values of a uniformly random policy."""

from typing import TYPE_CHECKING

from forkgym.algos.losses import parts
from forkgym.algos.losses.objective import Objective
from forkgym.core.batch import Logits, Reduction, TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class ROVER(Objective):
    """ROVER (arXiv 2509.24981) reads a token's log-ratio to the old policy as its Q-value.

    The loss is the squared error from a target without a gradient: the advantage, plus the mean
    log-ratio over the vocabulary at the next place. The theory needs deterministic steps, which a
    tool's need not be, so we end that look-ahead with each turn.
    """

    @property
    def needs_advantage(self) -> bool:
        return False

    @property
    def reductions(self) -> dict[str, Reduction]:
        return {"mean_logprob": _mean_logprob}

    @property
    def old_reductions(self) -> dict[str, Reduction]:
        return {"old_mean_logprob": _mean_logprob}

    def terms(self, batch: TokenBatch) -> "Tensor":
        mean_value = (batch.reduced["mean_logprob"] - batch.reduced["old_mean_logprob"]).detach()
        has_next = batch.turn_ids.roll(-1) == batch.turn_ids
        has_next[-1:].fill_(False)
        target = batch.advantages + mean_value.roll(-1).where(has_next, 0.0)
        return (parts.log_ratio(batch.logprobs, batch.old) - target).square()


def _mean_logprob(logits: Logits) -> "Tensor":
    return logits.own.detach().log_softmax(-1).clamp(min=-1e4).mean(-1)
