"""Batched sampling from a model that cannot run over a trie, through transformers' own cache.

That cache takes no new rows, so jobs run in cohorts that start together and shrink as they end. A
prompt is computed anew for each turn.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forkgym.core.errors import describe
from forkgym.engine.arrays import Ints, id_array
from forkgym.engine.jobs import Job, prompt_tokens_per_pass
from forkgym.engine.network import Network
from forkgym.engine.probes import tolerance

log = logging.getLogger(__name__)

_LEAST_COLUMNS_PER_PASS = 64


class _Cohort:
    """Sequences that share one transformers cache, left-padded so that their ends line up."""

    logits: Tensor

    def __init__(self, network: Network, prompts: Sequence[Ints], columns_per_pass: int) -> None:
        self._network = network
        self._cache: Any = None
        self.uncached: Ints | None = None
        """All tokens so far, if the model returns no cache and so must read them again."""
        self.rows, self.width = len(prompts), max(map(len, prompts))
        paddings = np.array([self.width - len(ids) for ids in prompts])
        self._paddings = network.tensor(paddings)[:, None] if paddings.any() else None
        tokens = np.stack([np.pad(ids, (self.width - len(ids), 0)) for ids in prompts])
        self.width = 0
        for start in range(0, tokens.shape[1], columns_per_pass):
            self.append(tokens[:, start : start + columns_per_pass])

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only these rows of the cache. A row that is listed several times is copied."""
        if list(rows) == list(range(self.rows)):
            return
        chosen = self._network.tensor(rows)
        self._cache.reorder_cache(chosen)
        self.rows, self.logits = len(rows), self.logits[chosen]
        if self._paddings is not None:
            self._paddings = self._paddings[chosen]

    def append(self, tokens: Ints) -> None:
        """Run the model on [rows, count] further tokens, and set `logits` to those that follow."""
        self.width += tokens.shape[1]
        if self.uncached is not None:
            tokens = np.concatenate([self.uncached, tokens], axis=1)
        network, count = self._network, tokens.shape[1]
        padded = {}
        if self._paddings is not None:
            positions = torch.arange(self.width, device=network.device) - self._paddings
            padded["attention_mask"] = (positions >= 0).long()
            padded["position_ids"] = positions[:, -count:].clamp(min=0)
        with network.autocast():
            output = network.model(
                input_ids=network.tensor(tokens),
                cache=self._cache,
                use_cache=True,
                logits_to_keep=1,
                **padded,
            )
        self._cache = getattr(output, "cache", None)
        if self._cache is None:
            self.uncached = tokens
        self.logits = output.logits[:, -1]


class BatchDecoder:
    """A `Decoder` for any causal language model."""

    def __init__(self, network: Network, capacity: Callable[[], int]) -> None:
        """`capacity` is called while the caches are empty, and returns the tokens they may hold."""
        self.computed_tokens = 0
        self._network, self._capacity = network, capacity
        self._tokens_per_pass = prompt_tokens_per_pass(network.device)
        self.clear()
        obstacle = _obstacle(network)
        self._batches = obstacle is None
        if obstacle:
            log.warning("This model samples one sequence at a time: %s.", obstacle)

    def clear(self) -> None:
        """Forget the running jobs and their caches, and read the capacity again."""
        self._cohorts: dict[_Cohort, list[Job]] = {}
        self._room = self._capacity()

    def step(self, waiting: deque[Job]) -> tuple[Tensor, list[list[Job]]] | None:
        """Advance each cohort by a token, and start a new cohort if enough jobs are waiting.

        Returns the next logits with one job for each row, or None if there are no jobs left.
        """
        for cohort, jobs in list(self._cohorts.items()):
            rows = [row for row, job in enumerate(jobs) if not job.is_over]
            if not rows:
                del self._cohorts[cohort]
                continue
            self._cohorts[cohort] = [jobs[row] for row in rows]
            cohort.keep(rows)
            cohort.append(id_array([jobs[row].completion.ids[-1] for row in rows])[:, None])
            self.computed_tokens += len(rows)
        # A cohort of its own for each arrival would soon leave every cohort with one row.
        if len(waiting) >= sum(map(len, self._cohorts.values())):
            self._start(self._admit(waiting))
        if not self._cohorts:
            return None
        logits = torch.cat([cohort.logits for cohort in self._cohorts])
        return logits, [[job] for jobs in self._cohorts.values() for job in jobs]

    def step_ahead(self) -> None:
        """Return None: no tokens are guessed, as transformers' cache cannot hold alternatives."""

    def _admit(self, waiting: deque[Job]) -> list[Job]:
        room = self._room
        for cohort, jobs in self._cohorts.items():
            room -= len(jobs) * (cohort.width + max(job.tokens_left for job in jobs))
        admitted: list[Job] = []
        width = 0
        while waiting and (self._batches or not admitted):
            job = waiting[0]
            if not job.is_over:
                width = max(width, len(job.prompt) + job.sampling.max_tokens)
                if (len(admitted) + 1) * width > room and (admitted or self._cohorts):
                    break
                admitted.append(job)
            waiting.popleft()
        return admitted

    def _start(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        # Equal prompts are computed once, and their state is then copied.
        names = [job.ids().tobytes() for job in jobs]
        rows = {name: row for row, name in enumerate(dict.fromkeys(names))}
        prompts = [np.frombuffer(name, dtype=np.int32) for name in rows]
        columns = max(_LEAST_COLUMNS_PER_PASS, self._tokens_per_pass // len(prompts))
        cohort = _Cohort(self._network, prompts, columns if self._batches else len(prompts[0]))
        self.computed_tokens += cohort.rows * cohort.width
        cohort.keep([rows[name] for name in names])
        self._cohorts[cohort] = jobs


@torch.inference_mode()
def _obstacle(network: Network) -> str | None:
    """Return why the model's sequences cannot be padded, fed in pieces and reordered, or None."""
    if "chunked_attention" in (getattr(network.config, "layer_types", None) or ()):
        return "its attention depends on where the padding ends"
    prompts = [id_array([3, 4]), id_array([5, 6, 7, 8, 9, 10, 11])]
    rows, following = [1, 0, 0], id_array([12, 13, 14])
    try:
        cohort = _Cohort(network, prompts, columns_per_pass=3)
        if cohort.uncached is not None:
            return "it returns no cache, so each token computes the whole sequence again"
        cohort.keep(rows)
        cohort.append(following[:, None])
    except Exception as error:  # a model that is built differently can fail in any way
        return describe(error)
    for row, token, found in zip(rows, following, cohort.logits, strict=True):
        ids = np.append(prompts[row], token)
        expected = network.logits(ids[None], np.array([len(ids) - 1]))[0]
        gaps = found.float().log_softmax(-1) - expected.float().log_softmax(-1)
        if not gaps.abs().mean() <= tolerance(network.dtype):
            return "a probe gave different log-probabilities in a batch"
    return None
