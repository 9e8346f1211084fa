"""Pieces that losses share."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Estimator = Literal["k1", "k2", "k3", "k3+"]

MAX_LOG_RATIO = 20.0


def mean_within(values: "Tensor", ids: "Tensor") -> "Tensor":
    """For each token, the mean over the tokens with its id."""
    sizes = ids.bincount()
    return (values.new_zeros(len(sizes)).index_add(0, ids, values) / sizes)[ids]


def share_within(ids: "Tensor", like: "Tensor") -> "Tensor":
    """For each token, one over the number of tokens with its id."""
    return 1 / ids.bincount()[ids].to(like.dtype)


def ratio(logprobs: "Tensor", old: "Tensor", ids: "Tensor | None" = None) -> "Tensor":
    """Each token's own ratio or, with ids, the geometric mean over its id (as in GSPO)."""
    if ids is None:
        return (logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    # The value is pooled but each token keeps its own gradient, so advantages may vary within.
    pooled = mean_within(logprobs - old, ids).detach()
    return (logprobs - logprobs.detach() + pooled).clamp(max=10.0).exp()


def kl(logprobs: "Tensor", reference: "Tensor", estimator: Estimator) -> "Tensor":
    """A per-token estimate of KL(policy, reference). `k3+` has k3's value and k2's gradient."""
    gap = reference - logprobs
    if estimator == "k1":
        return -gap
    k2 = gap.square() / 2
    if estimator == "k2":
        return k2
    gap = gap.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    k3 = (gap.exp() - gap - 1).clamp(max=10.0)
    return k3 if estimator == "k3" else k3.detach() + (k2 - k2.detach())
