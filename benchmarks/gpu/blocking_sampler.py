"""Call the built-in sampler from blocking code."""

import asyncio
from collections.abc import Sequence

from forkgym.core.concurrency import Worker, gather
from forkgym.core.sampling import Completion, Sampling
from forkgym.engine.network import Network
from forkgym.engine.sampler import LocalSampler


class BlockingSampler:
    def __init__(self, network: Network) -> None:
        self.sampler = LocalSampler(network, Worker(), decode=lambda ids: "")

    def complete(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[Completion]:
        """Sample after all the prompts at once. No token ends a reply early."""
        requests = [
            self.sampler.complete(prompt, sampling, seed=seed, stop_ids=())
            for seed, prompt in enumerate(prompts)
        ]
        return asyncio.run(gather(requests))
