"""The built-in sampler, which samples from the learner's own weights."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch

from forkgym.core.concurrency import Worker
from forkgym.core.sampling import Completion, Sampling
from forkgym.engine import memory
from forkgym.engine.arrays import id_array
from forkgym.engine.batch_decoder import BatchDecoder
from forkgym.engine.jobs import Decoder, Job
from forkgym.engine.network import Network
from forkgym.engine.prepacked import Prepacked
from forkgym.engine.token_choice import Choice, choose
from forkgym.engine.trie_decoder import TrieDecoder

FIRST_RESERVATION = 256
"""The tokens of a reply that the cache keeps room for at first. A longer reply doubles it."""


class LocalSampler:
    """Samples from the weights in memory, so an update needs no copying to take effect.

    Requests arrive on the event loop. All else happens on the thread that runs the model.
    """

    def __init__(
        self,
        network: Network,
        worker: Worker,
        decode: Callable[[list[int]], str],
        cache_gb: float | str = "auto",
    ) -> None:
        """`worker` is the thread that runs the model. `decode` is used to find stop strings."""
        self.network = network
        self.max_context = network.max_context
        self._worker = worker
        self._decode = decode
        self._prepacked = Prepacked(network)
        kind = TrieDecoder if network.packs else BatchDecoder
        self._decoder: Decoder = kind(network, lambda: memory.cache_tokens(network, cache_gb))
        self._version = network.version
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._unanswered: set[Job] = set()
        self._loop: asyncio.Task[None] | None = None
        network.free_sampler_memory = self._clear

    @property
    def computed_tokens(self) -> int:
        """The number of tokens that the sampler has run through the model."""
        return self._decoder.computed_tokens

    async def complete(
        self, ids: Sequence[int], sampling: Sampling, *, seed: int, stop_ids: Sequence[int]
    ) -> Completion:
        """Sample a continuation of the prompt `ids`, in one batch with the other requests.

        It ends at one of `stop_ids`, at a stop string of `sampling`, or at `sampling.max_tokens`.
        """
        prompt, rng, completion = id_array(ids), np.random.default_rng(seed), Completion()
        # Room is kept for all that a job may sample. Most replies are far shorter than their
        # budget, so keeping room for all of it would leave few of them in a batch.
        while not completion.stopped and len(completion.ids) < sampling.max_tokens:
            reserved = min(sampling.max_tokens, max(FIRST_RESERVATION, 2 * len(completion.ids)))
            part = sampling.model_copy(update={"max_tokens": reserved})
            result = asyncio.get_running_loop().create_future()
            await self._run(Job(prompt, part, stop_ids, rng, result, completion))
        return completion

    async def _run(self, job: Job) -> None:
        """Queue a job, and wait until it is complete."""
        self._unanswered.add(job)
        self._waiting.append(job)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._serve())
        try:
            await job.result
        finally:
            self._unanswered.remove(job)

    async def idle(self) -> None:
        """Wait for the forward pass in progress to end, after the requests were cancelled."""
        if self._loop:
            await self._loop

    async def _serve(self) -> None:
        """Advance the jobs on the model's thread until every request has been answered."""
        while any(not job.result.done() for job in self._unanswered):
            try:
                complete = await self._worker.call(self._advance)
            except Exception as error:
                for job in self._unanswered:
                    if not job.result.done():
                        job.result.set_exception(error)
                return
            for job in complete:
                if not job.result.done():
                    job.result.set_result(job.completion)

    def _clear(self) -> None:
        """Free all that depends on the weights. Running jobs go on from their tokens so far."""
        self._prepacked.forget()
        self._decoder.clear()
        self._waiting.extendleft(reversed(self._running))
        self._running, self._version = [], self.network.version

    @torch.inference_mode()
    def _advance(self) -> list[Job]:
        """Sample one token or more for each running job, and return those that are now complete."""
        if self._version != self.network.version:
            self._clear()
        try:
            with self._prepacked.use():
                found = self._decoder.step(self._waiting)
            choices = choose(*found) if found else {}
            self._running = [*choices]
            while choices:
                for job, choice in choices.items():
                    self._record(job, choice)
                found = self._decoder.step_ahead()
                choices = choose(*found) if found else {}
        except Exception:
            self._clear()  # some slots may have no keys
            raise
        return [job for job in self._running if job.is_complete]

    def _record(self, job: Job, choice: Choice) -> None:
        completion = job.completion
        completion.ids.append(choice.token)
        completion.logprobs.append(choice.logprob)
        completion.versions.append(self._version)
        if job.sampling.top_logprobs:
            completion.top_logprobs.append(choice.candidates)
        completion.stopped = choice.token in job.stop_ids or self._has_stop_string(job)

    def _has_stop_string(self, job: Job) -> bool:
        if not (stops := job.sampling.stop):
            return False
        # A new stop string lies in the last tokens, since a character takes at most four tokens.
        # Those tokens can decode differently by themselves, so a match is confirmed in the whole
        # reply.
        ids, reach = job.completion.ids, 4 * max(map(len, stops)) + 4
        for part in (ids[-reach:], ids):
            text = self._decode(part)
            if not any(stop in text for stop in stops):
                return False
        return True
