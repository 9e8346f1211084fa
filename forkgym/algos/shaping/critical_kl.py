"""A KL penalty that leaves the policy free on the tokens that the starting model was unsure of."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.core.batch import Logits, Reduction, TokenBatch
from forkgym.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class CriticalKL(Settings):
    """Adds a KL penalty that favours exploring on critical tokens.

    That idea is from an abstract. Our term is the `k3` estimate, times `coef` and the starting
    model's certainty, which is 1 - its entropy / log(the vocabulary's size).
    """

    needs: ClassVar[tuple[str, ...]] = ("teacher_logits", "start_as_teacher")
    separable: ClassVar[bool] = True

    coef: float = Field(0.04, gt=0)
    """The weight of the penalty on a token of which the starting model was certain."""

    @property
    def reductions(self) -> dict[str, Reduction]:
        return {"start_certainty": _start_certainty, "start_logprob": _start_logprob}

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        drift = parts.kl(batch.logprobs, batch.reduced["start_logprob"].detach(), "k3")
        return batch.penalized(self.coef * batch.reduced["start_certainty"].detach() * drift)


def _start_certainty(logits: Logits) -> "Tensor":
    assert logits.teacher is not None
    return 1 - parts.scaled_entropy(logits.teacher)


def _start_logprob(logits: Logits) -> "Tensor":
    assert logits.teacher is not None
    return logits.teacher.log_softmax(-1).gather(1, logits.targets[:, None])[:, 0]
