"""CriPO's shaper: distil a teacher only where its note changes the most."""

import math
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.losses.divergence import kl, log_probabilities
from forkgym.core.batch import Logits, Reduction, TokenBatch
from forkgym.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class CriPO(Settings):
    """CriPO adds a local forward KL from a teacher that is told of criteria which no episode met.

    The formula is ours: the penalty is `weight` * KL(teacher, student), on the `share` of the
    taught tokens where that KL is highest.
    """

    needs: ClassVar[tuple[str, ...]] = ("teacher_logits",)

    weight: float = Field(0.1, gt=0)
    share: float = Field(0.1, gt=0, le=1)

    @property
    def reductions(self) -> dict[str, Reduction]:
        return {"cripo_kl": _forward_kl}

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        divergences = batch.reduced["cripo_kl"]
        among = batch.weights > 0
        if batch.taught is not None:
            among = among & batch.taught
        count = math.ceil(round(self.share * int(among.sum()), 9))
        chosen = parts.highest(divergences.detach(), among, count)
        return batch.penalized(self.weight * divergences * chosen)


def _forward_kl(logits: Logits) -> "Tensor":
    student, teacher = log_probabilities(logits)
    return kl(teacher, student)
