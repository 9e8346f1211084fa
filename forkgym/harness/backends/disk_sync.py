"""The weight sync through a folder that the servers can read."""

from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.agents.vllm.weight_sync import Weights
from forkgym.harness.runs import atomic


class DiskSync:
    """A `WeightSync` that saves the weights in the run's folder, and has each server read them."""

    def stage(self, weights: Weights) -> None:
        with atomic.writing(weights.folder):
            weights.save(weights.folder)

    async def load(self, server: VllmSampler, weights: Weights) -> None:
        if weights.is_adapter:
            await server.use_adapter(weights.folder, weights.version)
        else:
            await server.use_weights(weights.folder, weights.version)
