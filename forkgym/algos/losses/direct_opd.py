"""Direct-OPD's loss: learn what training changed in a teacher, and not the teacher itself."""

from typing import TYPE_CHECKING

from pydantic import Field

from forkgym.algos.losses.divergence import FromTeacher, log_probabilities
from forkgym.core.batch import Logits, Reduction, TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class DirectOPD(FromTeacher):
    """Direct-OPD (arXiv 2607.05394) rewards the tokens that the teacher's training made likelier.

    A candidate's reward is its log-probability under the teacher less that under the teacher's
    start. A token's term is minus the mean reward of the student's likeliest candidates, weighted
    by the student's probabilities.
    """

    candidates: int = Field(16, ge=2)
    kl_coef: float = Field(2.5, ge=0)
    """The weight of the penalty for leaving the starting weights. The authors' starts at 2.5, and
    adapts down to 0.5."""

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, "teacher_start")

    @property
    def reductions(self) -> dict[str, Reduction]:
        return {"teacher_shift": self._mean_reward}

    def terms(self, batch: TokenBatch) -> "Tensor":
        return -batch.reduced["teacher_shift"]

    def _mean_reward(self, logits: Logits) -> "Tensor":
        assert logits.teacher_start is not None
        student, teacher = log_probabilities(logits)
        start = logits.teacher_start.log_softmax(-1).clamp(min=-1e4)
        likeliest = student.topk(min(self.candidates, student.shape[-1]))
        rewards = (teacher - start).gather(-1, likeliest.indices)
        chances = likeliest.values.exp()
        # The divisor is a constant, so this is the policy gradient with each candidate's weight.
        return (chances * rewards).sum(-1) / chances.detach().sum(-1)
