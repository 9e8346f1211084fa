"""Tensor operations that losses and shapers share.

`ids`, such as `TokenBatch.path_ids`, say which sequence each token belongs to. `sum_so_far`,
`places` and `quantile_within` need them in ascending order.
"""

import math
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Estimator = Literal["k1", "k2", "k3", "k3+"]

MAX_LOG_RATIO = 20.0
_TIE = 5e-5


def sum_within(values: "Tensor", ids: "Tensor") -> "Tensor":
    """For each token, the sum over the tokens with its id."""
    return values.new_zeros(len(ids)).index_add(0, ids, values)[ids]


def mean_within(values: "Tensor", ids: "Tensor") -> "Tensor":
    """For each token, the mean over the tokens with its id."""
    # Counting with `bincount` would make the host wait for the GPU, after every forward pass.
    return sum_within(values, ids) / sum_within(ids.new_ones(len(ids)), ids)


def sum_so_far(values: "Tensor", ids: "Tensor") -> "Tensor":
    """For each token, the sum over the tokens with its id, up to and including itself."""
    # In double precision, since a difference of two long sums would lose the small terms.
    totals = values.double().cumsum(0)
    return (totals - (totals - values)[_starts(ids)]).to(values.dtype)


def places(ids: "Tensor") -> "Tensor":
    """For each token, how many tokens with its id come before it."""
    return ids.new_ones(len(ids)).cumsum(0) - 1 - _starts(ids)


def quantile_within(values: "Tensor", ids: "Tensor", share: float) -> "Tensor":
    """For each token, a linearly interpolated quantile of the tokens with its id."""
    order = values.argsort()
    ranked = values[order[ids[order].argsort(stable=True)]]
    place = (ids.bincount()[ids] - 1).double() * share
    low, high = (ranked[_starts(ids) + each.long()] for each in (place.floor(), place.ceil()))
    return low.lerp(high, place.frac().to(values.dtype))


def _starts(ids: "Tensor") -> "Tensor":
    sizes = ids.bincount()
    return (sizes.cumsum(0) - sizes)[ids]


def highest(values: "Tensor", among: "Tensor", count: int) -> "Tensor":
    """A mask of the `count` tokens with the highest values, out of those that `among` marks.

    Ties go to the earlier token. Tokens with equal contexts differ by rounding when they are in
    different forward passes, and the choice must not depend on that. So values that are almost
    equal count as tied.
    """
    if not count:
        return among.new_zeros(len(among))
    edge = values[among].topk(count).values[-1]
    above = among & (values > edge + _TIE)
    tied = among & ~above & (values >= edge - _TIE)
    return above | (tied & (tied.cumsum(0) <= count - above.sum()))


def token_mean(values: "Tensor", weights: "Tensor") -> "Tensor":
    """The weighted mean of the values, or 0 if all weights are 0."""
    return (values * weights).sum() / weights.sum().clamp(min=1e-12)


def log_ratio(logprobs: "Tensor", old: "Tensor") -> "Tensor":
    """The log of the probability ratio, clamped so that its exponential cannot overflow."""
    return (logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def lifted(logprobs: "Tensor", pooled: "Tensor") -> "Tensor":
    """A ratio with the value exp(`pooled`), whose gradient goes only to each token's own logprob.

    `pooled` is a log-ratio pooled over several tokens, and is capped at 10 here. Since each token
    keeps only its own gradient, advantages may vary within the pool.
    """
    return (logprobs - logprobs.detach() + pooled.detach()).clamp(max=10.0).exp()


def scaled_entropy(logits: "Tensor") -> "Tensor":
    """The entropy of each row of logits, over that of a uniform distribution: from 0 to 1."""
    logprobs = logits.log_softmax(-1)
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1) / math.log(logits.shape[-1])


def kl(logprobs: "Tensor", reference: "Tensor", estimator: Estimator) -> "Tensor":
    """A per-token estimate of KL(policy, reference), from both models' log-probabilities.

    With d = reference - logprobs, `k1` is -d, `k2` is d ** 2 / 2, and `k3` is exp(d) - d - 1,
    capped at 10. `k3+` has k3's value and k2's gradient.
    """
    gap = reference - logprobs
    if estimator == "k1":
        return -gap
    k2 = gap.square() / 2
    if estimator == "k2":
        return k2
    gap = gap.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    k3 = (gap.exp() - gap - 1).clamp(max=10.0)
    return k3 if estimator == "k3" else k3.detach() + (k2 - k2.detach())
