"""The built-in sampler's work on the host for each token, at several lengths of context.

That is a step's time less the time inside the model, which is tiny. A GPU would wait for it at
every token. Exits with 1 if it is over 5 ms for 32 sequences of 4k.
"""

import asyncio
import sys
import time

import numpy as np
import torch

from forkgym.core import Sampling
from forkgym.core.concurrency import Worker
from forkgym.engine.network import Network
from forkgym.engine.sampler import LocalSampler
from tests.support import kit

SEQUENCES, TOKENS, MOST_MILLISECONDS = 32, 100, 5


def milliseconds_a_token(length):
    """On the host, and in the model."""
    model = kit.model(max_position_embeddings=2**16)
    sampler = LocalSampler(Network(model), Worker(), str)
    prompts = np.random.default_rng(0).integers(64, size=(SEQUENCES, length)).tolist()
    entered, left = [], []
    model.register_forward_pre_hook(lambda *_: entered.append(time.perf_counter()))
    model.register_forward_hook(lambda *_: left.append(time.perf_counter()))

    async def sample(tokens):
        sampling = Sampling(max_tokens=tokens)
        await asyncio.gather(
            *(sampler.complete(ids, sampling, seed=0, stop_ids=()) for ids in prompts)
        )

    asyncio.run(sample(1))  # which leaves the prompts in the cache
    asyncio.run(sample(TOKENS + 1))
    on_host = np.subtract(entered[-TOKENS:], left[-TOKENS - 1 : -1])
    in_model = np.subtract(left[-TOKENS:], entered[-TOKENS:])
    return 1000 * on_host.mean(), 1000 * in_model.mean()


def main():
    torch.set_num_threads(1)
    on_host = {}
    for length in (256, 4096, 16384):
        on_host[length], in_model = milliseconds_a_token(length)
        print(
            f"{SEQUENCES} sequences of {length:>5}: {on_host[length]:.2f} ms a token on the host, "
            f"{in_model:.1f} ms in the model"
        )
    return int(on_host[4096] >= MOST_MILLISECONDS)


if __name__ == "__main__":
    sys.exit(main())
