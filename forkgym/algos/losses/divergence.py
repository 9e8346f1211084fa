"""Distillation from a teacher's whole distribution."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from forkgym.algos.losses.objective import Objective
from forkgym.core.batch import Logits, Reduction, TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class FromTeacher(Objective):
    """The base of losses that read a teacher's logits, and no advantages.

    Tokens that the teacher has not read enter no sum and no divisor.
    """

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, "teacher_logits")

    @property
    def needs_advantage(self) -> bool:
        return False

    def __call__(self, batch: TokenBatch) -> "Tensor":
        if batch.taught is not None:
            batch = replace(batch, weights=batch.weights * batch.taught)
        return super().__call__(batch)


class Divergence(FromTeacher):
    """GKD (arXiv 2306.13649) minimises the generalised Jensen-Shannon divergence from a teacher."""

    beta: float = Field(0.5, ge=0, le=1)
    """The teacher's share of the mixture. 0 is KL(teacher, student), and 1 the reverse."""
    temperature: float = Field(1.0, gt=0)
    """Divides the logits of both models, on top of the sampling temperature."""
    form: Literal["jensen_shannon", "kl_mix"] = "jensen_shannon"
    """`kl_mix` is (1 - beta) * KL(teacher, student) + beta * KL(student, teacher)."""

    @property
    def reductions(self) -> dict[str, Reduction]:
        return {"divergence": self._divergence}

    def terms(self, batch: TokenBatch) -> "Tensor":
        return batch.reduced["divergence"]

    def _divergence(self, logits: Logits) -> "Tensor":
        student, teacher = log_probabilities(logits, self.temperature)
        if self.beta in (0, 1):
            return kl(student, teacher) if self.beta else kl(teacher, student)
        if self.form == "kl_mix":
            return (1 - self.beta) * kl(teacher, student) + self.beta * kl(student, teacher)
        mixture = (teacher + math.log(self.beta)).logaddexp(student + math.log1p(-self.beta))
        return self.beta * kl(teacher, mixture) + (1 - self.beta) * kl(student, mixture)


def log_probabilities(logits: Logits, temperature: float = 1.0) -> "tuple[Tensor, Tensor]":
    """The student's and the teacher's log-probabilities of the whole vocabulary, all finite."""
    assert logits.teacher is not None
    student, teacher = (
        (each / temperature).log_softmax(-1).clamp(min=-1e4)
        for each in (logits.own, logits.teacher)
    )
    return student, teacher


def kl(p: "Tensor", q: "Tensor") -> "Tensor":
    """KL(p, q) for each row, from log-probabilities."""
    return (p.exp() * (p - q)).sum(-1)
