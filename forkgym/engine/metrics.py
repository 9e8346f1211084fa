"""What an update reports about its tokens. docs/formats.md describes each figure."""

from collections.abc import Mapping

from torch import Tensor

from forkgym.engine.layout import Layout

_FEW_TOKENS = 32
"""Among stale ones, fewer fresh tokens than these say little beside bfloat16's noise."""


def update_metrics(
    layout: Layout, scores: Mapping[str, Tensor], fixed: Mapping[str, Tensor], fresh: int
) -> dict[str, float]:
    """`scores` has the log-probabilities and the reductions by column, and `fixed` the constants
    that the loss read. Tokens of a version before `fresh` are stale."""
    logprobs = scores["logprobs"]
    trained, sampled = layout.counted(), layout.counted(sampled=True)
    metrics: dict[str, float] = {
        "trained_tokens": _count(trained),
        "advantage_share": layout.advantage_share,
    }
    metrics |= _gaps(layout, fixed.get("old", logprobs), sampled, fresh)

    means = {name: values for name, values in scores.items() if name != "logprobs"}
    if "reference" in fixed:
        means["kl"] = logprobs - fixed["reference"]
    if "teacher" in fixed:
        means["teacher_kl"] = logprobs - fixed["teacher"]
    if "old" in fixed:
        means["log_ratio"] = (logprobs - fixed["old"]).abs()
    among = sampled if sampled.any() else trained
    return metrics | {name: means[name][among].mean().item() for name in sorted(means)}


def _gaps(layout: Layout, logprobs: Tensor, sampled: Tensor, fresh: int) -> dict[str, float]:
    """How far the sampler's log-probabilities are from the learner's."""
    gaps = (logprobs - layout.recorded).abs_()
    is_known = sampled & layout.recorded.isfinite()
    is_stale = is_known & (layout.versions < fresh)
    is_current = is_known & ~is_stale
    current, stale = _count(is_current), _count(is_stale)
    metrics: dict[str, float] = {"missing_logprobs": _count(sampled) - current - stale}
    if stale:
        metrics["stale_gap"] = gaps[is_stale].mean().item()
    if current and (current >= _FEW_TOKENS or not stale):
        gaps.masked_fill_(~is_current, 0)
        metrics["logprob_gap"] = gaps.sum().item() / current
        metrics["logprob_gap_max"] = gaps.max().item()
    return metrics


def _count(mask: Tensor) -> int:
    """How many entries are true. `sum` would first copy the mask into 64-bit integers."""
    return int(mask.count_nonzero())
