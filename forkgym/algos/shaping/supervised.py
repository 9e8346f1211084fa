"""Supervision inside a step of reinforcement learning."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, PrivateAttr

from forkgym.algos.losses import parts
from forkgym.core.batch import TokenBatch
from forkgym.core.protocols import Loss
from forkgym.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class Distillation(Settings):
    """On-policy distillation: adds how much likelier the teacher finds each token."""

    needs: ClassVar[tuple[str, ...]] = ("teacher",)
    separable: ClassVar[bool] = True

    weight: float = Field(1.0, gt=0)
    limit: float = Field(10.0, gt=0)

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        assert batch.teacher is not None
        gaps = (batch.teacher - batch.logprobs.detach()).clamp(-self.limit, self.limit)
        return replace(batch, advantages=batch.advantages + self.weight * gaps)


class CHORD(Settings):
    """Mixes the imitation of demonstrations into the loss, with a weight mu (arXiv 2508.11408)."""

    needs: ClassVar[tuple[str, ...]] = ("demonstrations",)

    share: float = Field(0.2, gt=0, lt=1)
    """Of a step's episodes, those that are demonstrations."""
    phi: bool = True
    """Weigh a demonstration's token by p(1 - p)."""
    mu_peak: float = Field(0.1, ge=0, le=1)
    mu_valley: float = Field(0.1, ge=0, le=1)
    warmup_steps: int = Field(0, ge=0)
    decay_steps: int = Field(200, ge=0)

    _steps: int = PrivateAttr(0)

    @property
    def mu(self) -> float:
        """It rises in a line from 0 to the peak, and then falls on a cosine to the valley."""
        if (past := self._steps - self.warmup_steps) < 0:
            return self.mu_peak * self._steps / self.warmup_steps
        if past >= self.decay_steps:
            return self.mu_valley
        height = (1 + math.cos(math.pi * past / self.decay_steps)) / 2
        return self.mu_valley + (self.mu_peak - self.mu_valley) * height

    def demonstrations(self, episodes: int) -> int:
        """How many go with so many sampled episodes."""
        return max(1, round(episodes * self.share / (1 - self.share)))

    def mix(self, batch: TokenBatch, loss: Loss) -> "Tensor":
        assert batch.demonstrated is not None
        shown, chances = batch.demonstrated, batch.logprobs.detach().exp()
        terms = -batch.logprobs * (chances * (1 - chances) if self.phi else 1)
        total = self.mu * parts.token_mean(terms, batch.weights * shown)
        return total if shown.all() else total + (1 - self.mu) * loss(batch.only(~shown))

    def adapt(self, metrics: Mapping[str, float]) -> dict[str, float]:
        used = self.mu
        self._steps += 1
        return {"chord_mu": used}

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
