"""A request to the built-in sampler, and what it asks of the two ways to run a model."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from forkgym.core.sampling import Completion, Sampling
from forkgym.engine.arrays import Ints, id_array

PROMPT_TOKENS_PER_PASS = {"cpu": 2048, "cuda": 8192}


def prompt_tokens_per_pass(device: torch.device) -> int:
    """How many tokens of new prompts the sampler computes in one forward pass."""
    return PROMPT_TOKENS_PER_PASS.get(device.type, PROMPT_TOKENS_PER_PASS["cpu"])


@dataclass(eq=False)
class Job:
    prompt: Ints
    sampling: Sampling
    stop_ids: Sequence[int]
    rng: np.random.Generator
    result: "asyncio.Future[Completion]"
    completion: Completion = field(default_factory=Completion)
    seen: Tensor | None = None
    """For a repetition penalty: which tokens of the vocabulary the sequence has."""
    tokens_seen: int = 0
    """How many of the sampled tokens that includes."""

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_tokens - len(self.completion.ids)

    @property
    def is_complete(self) -> bool:
        return self.completion.stopped or not self.tokens_left

    @property
    def is_over(self) -> bool:
        """Whether it is complete, or was cancelled."""
        return self.is_complete or self.result.done()

    def ids(self) -> Ints:
        """The prompt and what has been sampled since."""
        return np.concatenate([self.prompt, id_array(self.completion.ids)])


class Decoder(Protocol):
    """Runs a model for a changing set of jobs, one token at a time."""

    computed_tokens: int

    def step(self, waiting: deque[Job]) -> tuple[Tensor, list[list[Job]]] | None:
        """Take in each job's latest token, and start the waiting jobs that there is room for.

        Returns the next logits of each distinct sequence, with the jobs that have reached it, or
        None if there are no jobs left.
        """

    def step_ahead(self) -> tuple[Tensor, list[list[Job]]] | None:
        """Like `step`, without a pass: the logits for those jobs whose latest token was guessed.

        Returns None if there is no such job, and then `step` is due.
        """

    def clear(self) -> None:
        """Forget the running jobs, and free all that was computed."""
