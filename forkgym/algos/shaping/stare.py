"""STARE's shaper, which holds entropy up by reweighting surprising tokens."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from forkgym.algos.losses import parts
from forkgym.algos.shaping.entropy import entropies, portion
from forkgym.core.batch import TokenBatch
from forkgym.core.settings import Settings


class STARE(Settings):
    """STARE (arXiv 2606.19236) boosts the positive advantages of unlikely tokens at low entropy."""

    needs: ClassVar[tuple[str, ...]] = ("entropy",)

    target: float = Field(0.3, gt=0)
    """The mean entropy below which the weights apply."""
    top_fraction: float = Field(0.1, gt=0, le=1)
    """The share of each sign's tokens that is reweighted, least likely first."""
    w_pos: float = Field(1.1, ge=1, le=1.5)
    """The factor on the chosen positive advantages."""
    w_neg: float = Field(0.9, ge=0.5, le=1)
    """The factor on the chosen negative advantages, if `two_sided`."""
    two_sided: bool = False
    """Whether the least likely tokens of negative advantage also weigh less."""
    rate: float = Field(0.0, ge=0)
    """How far the weights move each step: away from 1 while entropy is below `target`, and towards
    1 while it is above. 0 keeps them fixed, and the authors' option is 0.01."""

    _weights: tuple[float, float] | None = PrivateAttr(None)

    @property
    def weights(self) -> tuple[float, float]:
        """The current factors on positive and on negative advantages."""
        return self._weights or (self.w_pos, self.w_neg)

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        if entropies(batch).mean() >= self.target:
            return batch
        advantages = batch.advantages
        positive, negative = self.weights
        sides = [(advantages > 0, positive)]
        if self.two_sided:
            sides.append((advantages < 0, negative))
        for among, weight in sides:
            count = math.ceil(portion(self.top_fraction, among))
            chosen = parts.highest(-batch.logprobs.detach(), among, count)
            advantages = (advantages * weight).where(chosen, advantages)
        return replace(batch, advantages=advantages)

    def adapt(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Move the weights by `rate`, and report the step's factor on positive advantages."""
        gap = self.target - metrics.get("entropy", self.target)
        if gap > 0:
            move = self.rate
        elif gap < 0:
            move = -self.rate
        else:
            move = 0.0
        positive, negative = self.weights
        # The weights stay within the bounds of `w_pos` and `w_neg`.
        new_positive = min(max(positive + move, 1.0), 1.5)
        new_negative = min(max(negative - move, 0.5), 1.0)
        self._weights = (new_positive, new_negative)
        return {"stare_weight": positive if gap > 0 else 1.0}

    def state_dict(self) -> dict[str, Any]:
        return {"weights": [*self.weights]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._weights = tuple(state["weights"])
