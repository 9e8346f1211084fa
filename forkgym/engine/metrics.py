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
        "trained_tokens": int(trained.sum()),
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
    gaps = (logprobs - layout.recorded).abs()
    is_known, is_stale = sampled & layout.recorded.isfinite(), layout.versions < fresh
    current, stale = gaps[is_known & ~is_stale], gaps[is_known & is_stale]
    metrics: dict[str, float] = {"missing_logprobs": int(sampled.sum()) - len(current) - len(stale)}
    if len(stale):
        metrics["stale_gap"] = stale.mean().item()
    if len(current) and (len(current) >= _FEW_TOKENS or not len(stale)):
        metrics["logprob_gap"] = current.mean().item()
        metrics["logprob_gap_max"] = current.max().item()
    return metrics
