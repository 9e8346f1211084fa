"""GEPO's shaper, which damps the advantages that push a group's entropy further from the usual."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, PrivateAttr

from forkgym.algos.losses import parts
from forkgym.algos.shaping.entropy import entropies
from forkgym.algos.shaping.scaling import Scaling
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class GEPO(Scaling):
    """GEPO damps positive advantages in groups of low entropy, and negative ones in those of high.

    The abstract says that the bounds come from history. Ours lie `deviations` to each side of a
    running mean of the groups' entropies, so a run's first step is left as it is.
    """

    label: ClassVar[str] = "gepo"
    needs: ClassVar[tuple[str, ...]] = ("entropy",)
    couples_turns: ClassVar[bool] = True

    damping: float = Field(0.5, ge=0, lt=1)
    """The factor on a damped advantage."""
    deviations: float = Field(1.0, ge=0)
    """How many standard deviations from the running mean a group's entropy must be."""
    rate: float = Field(0.1, gt=0, le=1)
    """The weight of each step's last update in the running mean and deviation."""

    # Each holds the mean of the groups' entropies, and the mean of their squares.
    _history: list[float] | None = PrivateAttr(None)
    _latest: "tuple[Tensor, Tensor] | None" = PrivateAttr(None)

    def factors(self, batch: TokenBatch) -> "Tensor":
        entropy = parts.mean_within(entropies(batch), batch.group_ids)
        ones = entropy.new_ones(len(entropy))
        each_group_once = 1 / parts.sum_within(ones, batch.group_ids)
        self._latest = (
            parts.token_mean(entropy, each_group_once),
            parts.token_mean(entropy.square(), each_group_once),
        )
        if self._history is None:
            return ones
        mean, square = self._history
        width = self.deviations * math.sqrt(max(0.0, square - mean**2))
        narrows = (entropy < mean - width) & (batch.advantages > 0)
        widens = (entropy > mean + width) & (batch.advantages < 0)
        return ones.where(~(narrows | widens), self.damping)

    def adapt(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Add the groups of the step's last update to the history."""
        if self._latest is not None:
            latest = [float(moment) for moment in self._latest]
            pairs = zip(self._history or latest, latest, strict=True)
            self._history = [old + self.rate * (new - old) for old, new in pairs]
            self._latest = None
        return super().adapt(metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = state["history"]
