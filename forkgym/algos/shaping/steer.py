"""STEER's shaper, which damps the tokens that would change the entropy most."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from forkgym.algos.shaping.entropy import entropies
from forkgym.algos.shaping.scaling import Scaling
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_CHANCE = 1e-8
_LEAST_SCALE = 0.02
"""An update whose estimates are all below this is damped less than in full."""


class STEER(Scaling):
    """STEER (arXiv 2510.10150) weighs a token down by how much its update would move the entropy.

    With p its probability and H the entropy, that change is estimated as m = |advantage / old p *
    p * (1 - p) * (log p + H)|. The factor is `min_weight` ** (m / the greatest m). The authors take
    the greatest m of a microbatch, and we that of the whole update.
    """

    label: ClassVar[str] = "steer"
    needs: ClassVar[tuple[str, ...]] = ("entropy",)
    needs_advantage: ClassVar[bool] = True

    min_weight: float = Field(0.8, gt=0, lt=1)
    """The factor on the token with the greatest estimate."""

    def factors(self, batch: TokenBatch) -> "Tensor":
        chance = batch.logprobs.detach().exp().clamp(min=_LEAST_CHANCE)
        old_chance = batch.old.exp().clamp(min=_LEAST_CHANCE)
        slope = chance * (1 - chance) * (chance.log() + entropies(batch))
        change = (batch.advantages / old_chance * slope).abs()
        return self.min_weight ** (change / change.max().clamp(min=_LEAST_SCALE))
