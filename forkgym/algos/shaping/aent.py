"""AEnt's shaper: an entropy bonus over the likely tokens alone."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, PrivateAttr, model_validator

from forkgym.core.batch import Logits, Reduction, TokenBatch
from forkgym.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

_NAME = "clamped_entropy"


class AEnt(Settings):
    """AEnt (arXiv 2509.03493) adds an entropy bonus that ignores the least likely tokens."""

    separable: ClassVar[bool] = True

    drop_fraction: float = Field(0.4, ge=0, lt=1)
    """The share of the vocabulary that is left out of the entropy, least likely tokens first."""
    coef: float = Field(2e-4, gt=0)
    """The weight of the bonus, or its starting weight if `rate` is above 0."""
    rate: float = Field(0.0, ge=0)
    """How fast the weight adapts to keep the entropy in `band`. 0 keeps it fixed, and the authors'
    option is 1e-3."""
    band: tuple[float, float] = (0.05, 0.23)
    """The lowest and highest entropy at which the weight stays as it is."""
    coef_range: tuple[float, float] = (1e-5, 3e-3)
    """The least and greatest weight that adapting may reach."""
    warmup_steps: int = Field(29, ge=0)
    """How many training steps pass before the weight adapts."""

    _coef: float | None = PrivateAttr(None)
    _steps: int = PrivateAttr(0)

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if not all(0 <= low <= high for low, high in (self.band, self.coef_range)):
            raise ValueError("band and coef_range are each a low and a high number, from 0 up")
        if self.rate and not self.coef_range[0] <= self.coef <= self.coef_range[1]:
            raise ValueError("to adapt, coef must start within coef_range")
        return self

    @property
    def reductions(self) -> dict[str, Reduction]:
        return {_NAME: self._entropy}

    @property
    def weight(self) -> float:
        """The current weight of the bonus."""
        return self.coef if self._coef is None else self._coef

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        return batch.penalized(-self.weight * batch.reduced[_NAME])

    def _entropy(self, logits: Logits) -> "Tensor":
        size = logits.own.shape[1]
        kept = logits.own.topk(size - int(self.drop_fraction * size), sorted=False).values
        logprobs = kept.log_softmax(-1)
        return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)

    def adapt(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Move the weight against the entropy's distance from `band`, and report the one used."""
        used = self.weight
        self._steps += 1
        if self.rate and self._steps > self.warmup_steps and _NAME in metrics:
            low, high = self.band
            least, most = self.coef_range
            excess = min(0, metrics[_NAME] - low) + max(0, metrics[_NAME] - high)
            self._coef = min(max(used - self.rate * excess, least), most)
        return {"aent_coef": used}

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.weight, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._coef, self._steps = state["coef"], state["steps"]
