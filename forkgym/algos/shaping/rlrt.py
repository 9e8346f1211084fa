"""RLRT's shaper: in a success, what the student found by itself counts more."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from forkgym.algos.losses import parts
from forkgym.core.batch import TokenBatch
from forkgym.core.settings import Settings


class RLRT(Settings):
    """RLRT (arXiv 2605.10781) raises the credit of tokens that the teacher would not have chosen.

    With w the student's probability over the teacher's, clipped to within `clip` of 1, a positive
    advantage is multiplied by 1 - strength + strength * w.
    """

    needs: ClassVar[tuple[str, ...]] = ("teacher",)
    needs_advantage: ClassVar[bool] = True
    separable: ClassVar[bool] = True

    clip: float = Field(0.5, gt=0, le=1)
    strength: float = Field(0.5, gt=0, le=1)
    """The strength in the first step, which is the paper's lambda."""
    decay_steps: int = Field(30, ge=0)
    """The steps over which the strength falls in a line to 0. With 0, it stays."""

    _steps: int = PrivateAttr(0)

    @property
    def current_strength(self) -> float:
        if not self.decay_steps:
            return self.strength
        return self.strength * max(0.0, 1 - self._steps / self.decay_steps)

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        assert batch.teacher is not None
        # A token that the teacher has not read has the student's log-probability, so its w is 1.
        ratios = parts.log_ratio(batch.logprobs.detach(), batch.teacher).exp()
        weights = ratios.clamp(1 - self.clip, 1 + self.clip)
        factors = 1 + self.current_strength * (weights - 1)
        return replace(batch, advantages=batch.advantages * factors.where(batch.advantages > 0, 1))

    def adapt(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Advance the decay by one step, and report the strength that was used."""
        used = self.current_strength
        self._steps += 1
        return {"rlrt_strength": used}

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
