"""Distillation from a teacher's whole distribution."""

import math
from typing import TYPE_CHECKING

from pydantic import Field

from forkgym.algos.losses.objective import Objective
from forkgym.core.batch import Logits, Reduction, TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class Divergence(Objective):
    """GKD (arXiv 2306.13649) minimises the generalised Jensen-Shannon divergence from a teacher."""

    beta: float = Field(0.5, ge=0, le=1)
    """The teacher's share of the mixture. 0 is KL(teacher, student), and 1 the reverse."""
    temperature: float = Field(1.0, gt=0)
    """Divides the logits of both models, on top of the sampling temperature."""

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, "teacher_logits")

    @property
    def needs_advantage(self) -> bool:
        return False

    @property
    def reductions(self) -> dict[str, Reduction]:
        return {"divergence": self._divergence}

    def terms(self, batch: TokenBatch) -> "Tensor":
        return batch.reduced["divergence"]

    def _divergence(self, logits: Logits) -> "Tensor":
        assert logits.teacher is not None
        student, teacher = (
            (each / self.temperature).log_softmax(-1).clamp(min=-1e4)
            for each in (logits.own, logits.teacher)
        )
        if self.beta in (0, 1):
            return _kl(student, teacher) if self.beta else _kl(teacher, student)
        mixture = (teacher + math.log(self.beta)).logaddexp(student + math.log1p(-self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)


def _kl(p: "Tensor", q: "Tensor") -> "Tensor":
    return (p.exp() * (p - q)).sum(-1)
