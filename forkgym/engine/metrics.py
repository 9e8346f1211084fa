"""The metrics that an update reports about its tokens. docs/formats.md describes each one."""

from collections.abc import Collection, Mapping

from torch import Tensor

from forkgym.engine.layout import Layout

_FEW_TOKENS = 32
"""The fewest fresh tokens for which `logprob_gap` is reported if the batch has stale ones too.

A mean over fewer says little beside bfloat16's noise.
"""
_MOST_OUTLIERS = 16
"""How many of the largest gaps `logprob_gap_trimmed` leaves out, up to a tenth of the tokens.

Rounding in bfloat16 now and then moves one token by over 1, and a whole group may share that token.
In a small batch, this alone would look like other weights.
"""


def update_metrics(
    layout: Layout,
    scores: Mapping[str, Tensor],
    fixed: Mapping[str, Tensor],
    fresh: int,
    of_teacher: Collection[str] = (),
) -> dict[str, float]:
    """Compute an update's metrics.

    Args:
        layout: The batch's layout.
        scores: The log-probabilities and the reductions, by column.
        fixed: The constants that the loss read, by column.
        fresh: The version of the weights at the start of the step. Earlier tokens are stale.
        of_teacher: The names of the `scores` that mean nothing where the teacher has not read.
    """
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
    if "old" in fixed:
        means["log_ratio"] = (logprobs - fixed["old"]).abs()
    if "teacher" in fixed:
        means["teacher_kl"] = logprobs - fixed["teacher"]
    among = sampled if sampled.any() else trained
    taught = among & fixed["taught"] if "taught" in fixed else among
    for name in sorted(means):
        if name != "teacher_kl" and name not in of_teacher:
            metrics[name] = means[name][among].mean().item()
        elif taught.any():
            metrics[name] = means[name][taught].mean().item()
    return metrics


def _gaps(layout: Layout, logprobs: Tensor, sampled: Tensor, fresh: int) -> dict[str, float]:
    """Measure how far the sampler's log-probabilities are from the learner's."""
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
        outliers = gaps.topk(min(_MOST_OUTLIERS, current // 10))
        rest = gaps.index_fill_(0, outliers.indices, 0).sum().item()
        metrics["logprob_gap_trimmed"] = rest / (current - len(outliers.indices))
    return metrics


def _count(mask: Tensor) -> int:
    """Count a mask's true entries. `sum` would first copy the mask into 64-bit integers."""
    return int(mask.count_nonzero())
