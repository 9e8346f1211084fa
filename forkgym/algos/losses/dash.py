"""DASH's loss: a divergence from a teacher, in which a token also answers for those after it."""

from typing import TYPE_CHECKING

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.losses.divergence import FromTeacher, log_probabilities
from forkgym.core.batch import Logits, Reduction, TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


class DASH(FromTeacher):
    """DASH (arXiv 2608.06243) sums a turn's divergences from its end, through gates.

    With d the KL from the teacher to the student, S_t = d_t + g_t * S_{t+1}, and the loss is the
    mean of S. The gate g_t closes where d_t is above the turn's mean, and has no gradient.
    """

    cap: float | None = Field(None, gt=0)
    """The most that one entry of the vocabulary adds to a token's divergence. The paper's is 0.05.

    It is off by default. An entry over the cap has no gradient, while the others still pull, so the
    student moves away from a token that the teacher much prefers.
    """
    sharpness: float = Field(5.0, ge=0)
    """The gate is sigmoid(-sharpness * (d - the turn's mean d))."""

    @property
    def reductions(self) -> dict[str, Reduction]:
        return {"divergence": self._capped_kl}

    def terms(self, batch: TokenBatch) -> "Tensor":
        divergences = batch.reduced["divergence"]
        excess = divergences.detach() - parts.mean_within(divergences.detach(), batch.turn_ids)
        gates = (-self.sharpness * excess).sigmoid()
        # A turn's sum of S counts each d as often as it reaches back, so no S has to be built.
        return _reach(gates, batch.turn_ids) * divergences

    def _capped_kl(self, logits: Logits) -> "Tensor":
        student, teacher = log_probabilities(logits)
        entries = teacher.exp() * (teacher - student)
        if self.cap is not None:
            entries = entries.clamp(max=self.cap)
        return entries.sum(-1)


def _reach(gates: "Tensor", ids: "Tensor") -> "Tensor":
    """For each token, c_t = 1 + g_{t-1} * c_{t-1}, which starts at 1 in each sequence.

    Each round doubles the distance covered, so a batch takes some twenty rounds.
    """
    reach = gates.new_ones(len(gates))
    factors = gates.new_zeros(len(gates))
    factors[1:] = gates[:-1] * (ids[1:] == ids[:-1])
    distance = 1
    while distance < len(gates):
        reach[distance:] = reach[distance:] + factors[distance:] * reach[:-distance]
        factors[distance:] = factors[distance:] * factors[:-distance]
        distance *= 2
    return reach
