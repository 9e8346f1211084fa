"""From logits to a sampled token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.generation import logits_process

from forkgym.core.errors import ForkgymError
from forkgym.core.sampling import Sampling


class Choice(NamedTuple):
    token: int
    logprob: float
    candidates: list[tuple[int, float]]


def choose(
    logits: Tensor, ids: Sequence[int], sampling: Sampling, draws: Sequence[float]
) -> list[Choice]:
    """One token for each uniform draw, from the logits that follow `ids`.

    A token depends on its own draw alone, so batching cannot change an episode.
    """
    logprobs = _shape(logits.float()[None], ids, sampling)[0].log_softmax(-1)
    if sampling.temperature:
        cumulative = logprobs.exp().double().cumsum(0)
        points = cumulative.new_tensor(draws) * cumulative[-1]
        tokens = torch.searchsorted(cumulative, points, right=True).clamp_max(len(logprobs) - 1)
    else:
        tokens = logprobs.argmax().repeat(len(draws))
    chosen = logprobs[tokens]
    if not chosen.isfinite().all():
        raise ForkgymError("The model's logits are not finite; its weights are damaged.")
    candidates = []
    if sampling.top_logprobs:
        values, best = logprobs.topk(min(sampling.top_logprobs, len(logprobs)))
        kept = values.isfinite()
        candidates = list(zip(best[kept].tolist(), values[kept].tolist(), strict=True))
    return [Choice(t, p, candidates) for t, p in zip(tokens.tolist(), chosen.tolist(), strict=True)]


def _shape(logits: Tensor, ids: Sequence[int], sampling: Sampling) -> Tensor:
    """Penalty, temperature, min-p, top-k, top-p: the order that vLLM uses."""
    steps = logits_process.LogitsProcessorList()
    if sampling.repetition_penalty != 1:
        steps.append(logits_process.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
    if sampling.temperature not in (0, 1):
        steps.append(logits_process.TemperatureLogitsWarper(sampling.temperature))
    if sampling.temperature and sampling.min_p:
        steps.append(logits_process.MinPLogitsWarper(sampling.min_p))
    if sampling.temperature and sampling.top_k:
        steps.append(logits_process.TopKLogitsWarper(sampling.top_k))
    if sampling.temperature and sampling.top_p < 1:
        steps.append(logits_process.TopPLogitsWarper(sampling.top_p))
    if not steps:
        return logits
    return steps(torch.tensor([ids], device=logits.device), logits)  # type: ignore[arg-type]
