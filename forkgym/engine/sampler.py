"""The built-in sampler: continuous batching over a cache that holds each prefix once."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forkgym.core.concurrency import Worker
from forkgym.core.sampling import Completion, Sampling
from forkgym.engine.attention import Cache, Chain
from forkgym.engine.choosing import Choice, choose
from forkgym.engine.cpu_linear import Prepacked
from forkgym.engine.network import Network
from forkgym.engine.trie import Trie

_PROMPT_TOKENS_PER_PASS = 2048


@dataclass(eq=False)
class _Job:
    ids: list[int]
    """The prompt and what has been sampled since."""
    sampling: Sampling
    stop_ids: Sequence[int]
    rng: np.random.Generator
    result: "asyncio.Future[Completion]"
    completion: Completion = field(default_factory=Completion)
    path: list[int] = field(default_factory=list)
    """Its slots in the trie."""
    own_cache: Any = None
    """Used instead, for a model that cannot run over a trie."""


class LocalSampler:
    """Samples from the weights in memory, so an update needs no copying to take effect."""

    def __init__(
        self,
        network: Network,
        worker: Worker,
        decode: Callable[[list[int]], str],
        cache_gb: float = 2.0,
    ) -> None:
        """`worker` is the thread that runs the model. `decode` is used to find stop strings."""
        self.network = network
        self.max_context = network.max_context
        self.computed_tokens = 0
        self._worker = worker
        self._prepacked = Prepacked(network.model)
        self._decode = decode
        self._capacity = int(cache_gb * 2**30 / _bytes_per_token(network))
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._loop: asyncio.Task[None] | None = None
        self._clear()

    async def complete(
        self, ids: list[int], sampling: Sampling, *, seed: int, stop_ids: Sequence[int]
    ) -> Completion:
        result: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._waiting.append(
            _Job(list(ids), sampling, stop_ids, np.random.default_rng(seed), result)
        )
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._serve())
        return await result

    async def idle(self) -> None:
        """Wait for the pass in flight, after the requests were cancelled."""
        if self._loop:
            await self._loop

    def _clear(self) -> None:
        self._trie, self._cache, self._version = Trie(), Cache(), self.network.version
        for job in self._running:
            job.path, job.own_cache = [], None

    async def _serve(self) -> None:
        try:
            while self._admit():
                choices = await self._worker.call(self._advance)
                for job in self._running:
                    self._record(job, choices[job])
        except Exception as error:
            self._clear()  # some slots may have no keys
            for job in (*self._running, *self._waiting):
                if not job.result.done():
                    job.result.set_exception(error)

    def _admit(self) -> bool:
        """Start the waiting jobs that the cache has room for; whether any job is running."""
        self._running = [job for job in self._running if not job.result.done()]
        if self._version != self.network.version:
            self._clear()
        used = len(self._trie) + sum(
            job.sampling.max_tokens + (0 if job.path else len(job.ids)) for job in self._running
        )
        arriving = Trie()
        prompts = 0
        while self._waiting and prompts < _PROMPT_TOKENS_PER_PASS:
            job = self._waiting[0]
            if not job.result.done():
                new = len(job.ids)
                if self.network.packs:
                    new = min(self._trie.missing(job.ids), arriving.missing(job.ids))
                    arriving.insert(job.ids)
                used += new + job.sampling.max_tokens
                prompts += new
                if used > self._capacity:
                    if self._running:
                        break
                    self._clear()
                    used = len(job.ids) + job.sampling.max_tokens
                self._running.append(job)
            self._waiting.popleft()
        return bool(self._running)

    @torch.inference_mode()
    def _advance(self) -> dict[_Job, Choice]:
        if self._version != self.network.version:  # an update came in ahead of this pass
            self._clear()
        choices: dict[_Job, Choice] = {}
        with self._prepacked.use(self._version):
            rows = self._over_trie() if self.network.packs else self._one_by_one()
        for logits, jobs in rows:
            for sampling in {job.sampling for job in jobs}:
                alike = [job for job in jobs if job.sampling == sampling]
                rngs = [job.rng for job in alike]
                choices.update(
                    zip(alike, choose(logits, alike[0].ids, sampling, rngs), strict=True)
                )
        return choices

    def _over_trie(self) -> list[tuple[Tensor, list[_Job]]]:
        """The next logits of each distinct sequence, with the jobs that have reached it."""
        trie = self._trie
        chains: list[Chain] = []
        rows: dict[int, int] = {}
        ends: dict[int, list[_Job]] = {}
        for job in sorted(self._running, key=lambda job: job.ids):
            before = len(trie)
            last = trie.insert(job.ids, job.path)[-1]
            if last not in rows:
                # Logits are not cached, so a sequence seen before runs its last token again.
                chains.append(Chain(job.path, max(1, len(trie) - before)))
                for slot in job.path[-chains[-1].queries :]:
                    rows[slot] = len(rows)
            ends.setdefault(last, []).append(job)
        self.computed_tokens += len(rows)
        with self.network.attention():
            logits = self.network.logits(
                [trie.tokens[slot] for slot in rows],
                [trie.positions[slot] for slot in rows],
                [rows[slot] for slot in ends],
                self.network.plan(chains, self._cache),
            )
        return list(zip(logits, ends.values(), strict=True))

    def _one_by_one(self) -> list[tuple[Tensor, list[_Job]]]:
        rows = []
        for job in self._running:
            new = job.ids if job.own_cache is None else job.ids[-1:]
            self.computed_tokens += len(new)
            output = self.network.model(
                input_ids=self.network.tensor([new]),
                cache=job.own_cache,
                use_cache=True,
                logits_to_keep=1,
            )
            job.own_cache = output.cache
            rows.append((output.logits[0, -1], [job]))
        return rows

    def _record(self, job: _Job, choice: Choice) -> None:
        completion, sampling = job.completion, job.sampling
        job.ids.append(choice.token)
        completion.ids.append(choice.token)
        completion.logprobs.append(choice.logprob)
        completion.versions.append(self._version)
        if sampling.top_logprobs:
            completion.top_logprobs.append(choice.candidates)
        completion.stopped = choice.token in job.stop_ids
        if sampling.stop and not completion.stopped:
            text = self._decode(completion.ids)
            completion.stopped = any(stop in text for stop in sampling.stop)
        if (
            completion.stopped or len(completion.ids) >= sampling.max_tokens
        ) and not job.result.done():
            job.result.set_result(completion)


def _bytes_per_token(network: Network) -> int:
    config = network.config
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    stored = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * stored * width * network.model.dtype.itemsize)
