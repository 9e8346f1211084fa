"""`Job`, a request to the built-in sampler, and `Decoder`, the protocol for running jobs."""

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
    """Return how many tokens of new prompts the sampler computes in one forward pass."""
    return PROMPT_TOKENS_PER_PASS.get(device.type, PROMPT_TOKENS_PER_PASS["cpu"])


@dataclass(eq=False)
class Job:
    """One request for a completion, with the tokens that have been sampled for it so far."""

    prompt: Ints
    sampling: Sampling
    stop_ids: Sequence[int]
    rng: np.random.Generator
    result: "asyncio.Future[Completion]"
    completion: Completion = field(default_factory=Completion)
    seen: Tensor | None = None
    """A mask over the vocabulary of the tokens in the sequence, for a repetition penalty."""
    tokens_seen: int = 0
    """How many of the sampled tokens `seen` includes."""

    @property
    def tokens_left(self) -> int:
        """How many more tokens may be sampled."""
        return self.sampling.max_tokens - len(self.completion.ids)

    @property
    def is_complete(self) -> bool:
        """Whether the completion has reached a stop token, a stop string or its token limit."""
        return self.completion.stopped or not self.tokens_left

    @property
    def is_over(self) -> bool:
        """Whether the job is complete, or was cancelled."""
        return self.is_complete or self.result.done()

    def ids(self) -> Ints:
        """Return the prompt's ids, followed by the ids sampled so far."""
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
        """Return logits as `step` does, but only for jobs whose latest token was guessed.

        This needs no forward pass, since the last `step` computed the guesses. It returns None if
        there is no such job, and then `step` is due.
        """

    def clear(self) -> None:
        """Forget the running jobs, and free all that was computed."""
