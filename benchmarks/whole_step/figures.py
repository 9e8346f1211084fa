"""What a trainer did in a step, and the figures that are worked out from it in one way for both."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import transformers

from benchmarks.devices import peak_gb
from benchmarks.flops import Tokens, count_work, update_flops


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Where and for how long a trainer runs."""

    device: str = "cpu"
    dtype: str = "float32"
    steps: int = 1
    warmup_steps: int = 0
    """These come first and are not counted. A GPU compiles its kernels in them."""
    peak_flops: float
    """The device's measured operations a second in `dtype`."""


@dataclass(frozen=True, kw_only=True)
class Step:
    sampling_seconds: float
    update_seconds: float
    episodes: list[Tokens]
    tool_calls: float


def figures(steps: Sequence[Step], model: str, setup: Setup, *, shared: bool) -> dict[str, float]:
    """Average the steps after the warm-up.

    `shared` says whether the trainer computes a common prefix once. `update_share_of_peak` credits
    each trainer with the tokens that it has to compute, so it measures kernels and not sharing.
    """
    config = transformers.AutoConfig.from_pretrained(model)
    rows = []
    for step in steps[setup.warmup_steps :]:
        plain = count_work(step.episodes, shared=False)
        distinct = count_work(step.episodes, shared=True)
        flops = update_flops(config, distinct if shared else plain, lora=True)
        rows.append(
            {
                "step": step.sampling_seconds + step.update_seconds,
                "sampling": step.sampling_seconds,
                "update": step.update_seconds,
                "tokens": plain.tokens,
                "sampled_tokens": plain.sampled_tokens,
                "distinct_tokens": distinct.tokens,
                "turns": sum(map(_count_replies, step.episodes)),
                "tool_calls": step.tool_calls,
                "update_share_of_peak": flops / step.update_seconds / setup.peak_flops,
            }
        )
    means = {key: statistics.mean(row[key] for row in rows) for key in rows[0]}
    return means | {"peak_gb": peak_gb(torch.device(setup.device))}


def _count_replies(episode: Tokens) -> int:
    return sum(is_sampled for is_sampled, _ in itertools.groupby(episode.sampled))
