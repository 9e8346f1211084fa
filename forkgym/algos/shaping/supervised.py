"""Shapers that add supervision, from a teacher or from demonstrations, to an RL step."""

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
    """On-policy distillation adds to each advantage how much likelier a teacher finds the token.

    The term is the teacher's log-probability minus the policy's, clipped to between -`limit` and
    `limit`, times `weight`.
    """

    needs: ClassVar[tuple[str, ...]] = ("teacher",)
    separable: ClassVar[bool] = True

    weight: float = Field(1.0, gt=0)
    limit: float = Field(10.0, gt=0)

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        assert batch.teacher is not None
        gaps = (batch.teacher - batch.logprobs.detach()).clamp(-self.limit, self.limit)
        return replace(batch, advantages=batch.advantages + self.weight * gaps)


class CHORD(Settings):
    """CHORD (arXiv 2508.11408) mixes the imitation of demonstrations into the RL loss.

    The imitation has the weight `mu`, and the RL loss has 1 - `mu`.
    """

    needs: ClassVar[tuple[str, ...]] = ("demonstrations",)

    share: float = Field(0.2, gt=0, lt=1)
    """The share of a step's episodes that are demonstrations."""
    phi: bool = True
    """Whether to weigh a demonstration's token by p(1 - p), where p is its current probability."""
    mu_peak: float = Field(0.1, ge=0, le=1)
    mu_valley: float = Field(0.1, ge=0, le=1)
    warmup_steps: int = Field(0, ge=0)
    decay_steps: int = Field(200, ge=0)

    _steps: int = PrivateAttr(0)

    @property
    def mu(self) -> float:
        """The current weight of the imitation loss.

        It rises linearly from 0 to `mu_peak` over `warmup_steps`, and then falls on a cosine to
        `mu_valley` over `decay_steps`.
        """
        if (past := self._steps - self.warmup_steps) < 0:
            return self.mu_peak * self._steps / self.warmup_steps
        if past >= self.decay_steps:
            return self.mu_valley
        height = (1 + math.cos(math.pi * past / self.decay_steps)) / 2
        return self.mu_valley + (self.mu_peak - self.mu_valley) * height

    def demonstrations(self, episodes: int) -> int:
        """How many demonstrations to add to a step that sampled `episodes` episodes."""
        return max(1, round(episodes * self.share / (1 - self.share)))

    def mix(self, batch: TokenBatch, loss: Loss) -> "Tensor":
        """The weighted sum of imitation on the demonstrations and `loss` on the sampled tokens."""
        assert batch.demonstrated is not None
        shown, chances = batch.demonstrated, batch.logprobs.detach().exp()
        terms = -batch.logprobs * (chances * (1 - chances) if self.phi else 1)
        total = self.mu * parts.token_mean(terms, batch.weights * shown)
        return total if shown.all() else total + (1 - self.mu) * loss(batch.only(~shown))

    def adapt(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Advance the schedule of `mu` by one step, and report the value that was used."""
        used = self.mu
        self._steps += 1
        return {"chord_mu": used}

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
