"""Sample tokens from logits, for a whole batch on its device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.generation import logits_process

from forkgym.core.errors import ForkgymError
from forkgym.core.sampling import Sampling
from forkgym.engine.arrays import upload
from forkgym.engine.jobs import Job


class Choice(NamedTuple):
    """A sampled token, its log-probability, and any top `(id, log-probability)` candidates."""

    token: int
    logprob: float
    candidates: list[tuple[int, float]]


def choose(logits: Tensor, jobs_by_row: Sequence[Sequence[Job]]) -> dict[Job, Choice]:
    """Sample one token for each job, from its row of the logits."""
    alike: defaultdict[object, dict[Job, int]] = defaultdict(dict)
    for row, jobs in enumerate(jobs_by_row):
        for job in jobs:
            own = job.sampling
            shape = (own.temperature, own.repetition_penalty, own.min_p, own.top_k, own.top_p)
            alike[shape, own.top_logprobs][job] = row
    choices: dict[Job, Choice] = {}
    for rows in alike.values():
        choices.update(zip(rows, _choose_alike(logits, rows), strict=True))
    return choices


def _choose_alike(logits: Tensor, rows: dict[Job, int]) -> list[Choice]:
    """Sample for jobs that have the same settings. The results come to the host in one transfer."""
    jobs, device = [*rows], logits.device
    sampling = jobs[0].sampling
    distinct, firsts, places = np.unique([*rows.values()], return_index=True, return_inverse=True)
    if len(distinct) < len(logits):
        logits = logits.index_select(0, upload(distinct, device))
    logits = logits.float()
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.stack([_seen_tokens(jobs[first], logits[0]) for first in firsts])
        logits = torch.where(seen, (logits * penalty).where(logits < 0, logits / penalty), logits)
    logprobs = _shaped(logits, sampling).log_softmax(-1)

    own = upload(places, device)
    if sampling.temperature:
        tokens = _draw(logprobs, own, [job.rng for job in jobs])
    else:
        tokens = logprobs.argmax(-1)[own]
    ids, values = tokens[:, None], logprobs[own, tokens][:, None]
    if sampling.top_logprobs:
        best = logprobs.topk(min(sampling.top_logprobs, logprobs.shape[1]))
        ids = torch.cat([ids, best.indices[own]], dim=1)
        values = torch.cat([values, best.values[own]], dim=1)

    choices = []
    for row in torch.stack([ids.double(), values.double()], dim=2).tolist():
        (token, logprob), *others = [(int(id), value) for id, value in row]
        if not math.isfinite(logprob):
            raise ForkgymError("The model's logits are not finite; its weights are damaged.")
        choices.append(Choice(token, logprob, [each for each in others if math.isfinite(each[1])]))
    return choices


def _seen_tokens(job: Job, like: Tensor) -> Tensor:
    """Add the job's new tokens to its mask of the tokens in its sequence, and return the mask."""
    if job.seen is None:
        job.seen, new = torch.zeros_like(like, dtype=torch.bool), job.ids()
    else:
        new = np.array(job.completion.ids[job.tokens_seen :])
    job.tokens_seen = len(job.completion.ids)
    return job.seen.index_fill_(0, upload(new.astype(np.int64), like.device), True)


def _draw(logprobs: Tensor, rows: Tensor, rngs: Sequence[np.random.Generator]) -> Tensor:
    """Draw a token for each generator, from its row of the log-probabilities.

    The draw is an exponential race (the Gumbel-max trick), first among blocks of tokens and then
    within the winning block. Blocks keep the race short.

    Batching changes a logit's last digits. That hardly ever changes a race's winner, whereas it
    moves a point in a cumulative sum across many rare tokens.
    """
    size = logprobs.shape[1]
    width = math.isqrt(size) + 1
    blocks = pad(logprobs.exp(), (0, -size % width)).view(len(logprobs), -1, width)
    count = blocks.shape[1]
    times = upload(np.stack([rng.exponential(size=count + width) for rng in rngs]), rows.device)
    block = (blocks.sum(-1)[rows] / times[:, :count]).argmax(-1)
    tokens = block * width + (blocks[rows, block] / times[:, count:]).argmax(-1)
    return tokens.clamp(max=size - 1)  # only logits that are not finite can choose the padding


def _shaped(logits: Tensor, sampling: Sampling) -> Tensor:
    """Apply temperature, min-p, top-k and top-p, in the order that vLLM uses after the penalty."""
    if not sampling.temperature:
        return logits
    steps = logits_process.LogitsProcessorList()
    if sampling.temperature != 1:
        steps.append(logits_process.TemperatureLogitsWarper(sampling.temperature))
    if sampling.min_p:
        steps.append(logits_process.MinPLogitsWarper(sampling.min_p))
    if sampling.top_k:
        steps.append(logits_process.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        steps.append(logits_process.TopPLogitsWarper(sampling.top_p))
    return steps(None, logits)  # type: ignore[arg-type]
