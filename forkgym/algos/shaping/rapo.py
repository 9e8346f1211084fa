"""RAPO's shaper: a KL penalty that holds the policy back only where it already succeeds."""

from typing import ClassVar

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.core.batch import TokenBatch
from forkgym.core.settings import Settings


class RAPO(Settings):
    """RAPO penalises a forward KL, to a reference that is reweighted by reward.

    That much is from the abstract. Our term is the `k3` estimate, whose gradient is that of
    KL(reference, policy), times `coef` and the group's success rate. So the policy is free to leave
    the reference on the tasks that it fails.
    """

    needs: ClassVar[tuple[str, ...]] = ("reference", "success_rates")
    separable: ClassVar[bool] = True

    coef: float = Field(0.04, gt=0)
    """The weight of the penalty in a group whose episodes all succeed."""

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        assert batch.reference is not None and batch.success_rates is not None
        drift = parts.kl(batch.logprobs, batch.reference, "k3")
        return batch.penalized(self.coef * batch.success_rates * drift)
