"""From logits to a sampled token."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.generation import logits_process

from forkgym.core.errors import ForkgymError
from forkgym.core.sampling import Sampling


class Choice(NamedTuple):
    token: int
    logprob: float
    candidates: list[tuple[int, float]]


def choose(
    logits: Tensor, ids: Sequence[int], sampling: Sampling, rngs: Sequence[np.random.Generator]
) -> list[Choice]:
    """One token for each generator, from the logits that follow `ids`."""
    logprobs = _shape(logits.float()[None], ids, sampling)[0].log_softmax(-1)
    if sampling.temperature:
        tokens = torch.tensor(_draw(logprobs, rngs), device=logprobs.device)
    else:
        tokens = logprobs.argmax().repeat(len(rngs))
    chosen = logprobs[tokens]
    if not chosen.isfinite().all():
        raise ForkgymError("The model's logits are not finite; its weights are damaged.")
    candidates = []
    if sampling.top_logprobs:
        values, best = logprobs.topk(min(sampling.top_logprobs, len(logprobs)))
        kept = values.isfinite()
        candidates = list(zip(best[kept].tolist(), values[kept].tolist(), strict=True))
    return [Choice(t, p, candidates) for t, p in zip(tokens.tolist(), chosen.tolist(), strict=True)]


def _draw(logprobs: Tensor, rngs: Sequence[np.random.Generator]) -> list[int]:
    """An exponential race, first among blocks of tokens and then within the winning block.

    Batching changes a logit's last digits. That hardly ever changes a race's winner, whereas it
    moves a point in a cumulative sum across many rare tokens. Blocks keep the race short.
    """
    width = math.isqrt(len(logprobs)) + 1
    blocks = pad(logprobs.exp(), (0, -len(logprobs) % width)).view(-1, width).cpu().numpy()
    masses = blocks.sum(axis=1)
    tokens = []
    for rng in rngs:
        block = int((masses / rng.exponential(size=len(masses))).argmax())
        tokens.append(block * width + int((blocks[block] / rng.exponential(size=width)).argmax()))
    return tokens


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
