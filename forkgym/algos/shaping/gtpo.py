"""GTPO's and GRPO-S's shaper, which gives more of a success's credit to its uncertain parts."""

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.shaping.entropy import entropies
from forkgym.algos.shaping.scaling import Scaling
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor

_NO_ENTROPY = 1e-6
"""Added to both sides of the ratio, which is thus 1 in a group without any entropy."""


class GTPO(Scaling):
    """GTPO weighs a positive advantage by its token's entropy, and GRPO-S by its episode's.

    That much is from the abstract. The factor is ours: 1 - `share` + `share` * the entropy / the
    mean entropy of the group's tokens.
    """

    label: ClassVar[str] = "gtpo"
    needs: ClassVar[tuple[str, ...]] = ("entropy",)
    couples_turns: ClassVar[bool] = True

    scope: Literal["token", "episode"] = "token"
    """Whose entropy counts: the token's (GTPO), or the mean of its episode (GRPO-S)."""
    share: float = Field(0.1, gt=0, le=1)
    """The share of an advantage that goes by entropy."""

    def factors(self, batch: TokenBatch) -> "Tensor":
        entropy = entropies(batch) + _NO_ENTROPY
        usual = parts.mean_within(entropy, batch.group_ids)
        if self.scope == "episode":
            entropy = parts.mean_within(entropy, batch.path_ids)
        factors = 1 - self.share + self.share * entropy / usual
        return factors.where(batch.advantages > 0, 1.0)
