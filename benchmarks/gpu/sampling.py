"""The sampler's tokens a second against those of transformers' `generate`, on one model."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.devices import seconds_for
from benchmarks.gpu.blocking_sampler import BlockingSampler
from benchmarks.gpu.networks import release_memory
from benchmarks.gpu.report import Report, Row, require
from benchmarks.random_models import QWEN3_1_7B, TINY, Shape, make_model
from forkgym.core.sampling import Sampling
from forkgym.engine.network import Network


class Size(NamedTuple):
    shape: Shape
    tasks: int
    episodes: int
    prompt_tokens: int
    new_tokens: int


SIZES = {
    "cuda": Size(QWEN3_1_7B, tasks=4, episodes=8, prompt_tokens=2048, new_tokens=128),
    "cpu": Size(TINY, tasks=2, episodes=2, prompt_tokens=32, new_tokens=8),
}
WARMUP_TOKENS = 4

Sample = Callable[[list[list[int]], int], list[list[int]]]
"""From prompts and a number of tokens to that many new ids for each prompt."""


def run(device: str, report: Report) -> None:
    size = SIZES[device]
    model = make_model(size.shape, torch.device(device), torch.bfloat16)
    with report.case(sampler="generate") as theirs:
        measure(_generate(model), size, model.device, theirs)
    release_memory(device)
    with report.case(sampler="forkgym") as ours:
        measure(_built_in(model), size, model.device, ours)
        if "tokens_per_second" in theirs:
            ours["speedup"] = ours["tokens_per_second"] / theirs["tokens_per_second"]


def measure(sample: Sample, size: Size, device: torch.device, row: Row) -> None:
    """Time a batch from its prompts to its last token."""
    sample(_prompts(size, seed=0), WARMUP_TOKENS)
    prompts, replies = _prompts(size, seed=1), []  # new ones, which no cache holds
    seconds = seconds_for(lambda: replies.extend(sample(prompts, size.new_tokens)), device)
    tokens = sum(map(len, replies))
    require(tokens == len(prompts) * size.new_tokens, f"It sampled {tokens} tokens.")
    row |= {"sequences": len(prompts), "prompt_tokens": size.prompt_tokens}
    row |= {"sampled_tokens": tokens, "tokens_per_second": tokens / seconds}


def _prompts(size: Size, seed: int) -> list[list[int]]:
    rng, vocabulary = random.Random(seed), range(size.shape["vocab_size"])
    prompts = [rng.choices(vocabulary, k=size.prompt_tokens) for _ in range(size.tasks)]
    return [prompt for prompt in prompts for _ in range(size.episodes)]


def _built_in(model: Any) -> Sample:
    sampler = BlockingSampler(Network(model))

    def sample(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        return [reply.ids for reply in sampler.complete(prompts, Sampling(max_tokens=tokens))]

    return sample


def _generate(model: Any) -> Sample:
    def sample(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=model.device)
        whole = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=True, top_k=0
        )
        return whole[:, ids.shape[1] :].tolist()

    return sample
