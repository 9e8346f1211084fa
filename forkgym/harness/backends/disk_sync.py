"""The default weight sync, through a folder that the servers can read."""

from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.agents.vllm.weight_sync import Weights, WeightSync
from forkgym.core.errors import UsageError
from forkgym.core.loading import load_object, located
from forkgym.engine.weights import save_weights
from forkgym.harness.runs import atomic


class DiskSync:
    """A `WeightSync` that saves the weights in the run's folder, and has each server read them."""

    def stage(self, weights: Weights) -> None:
        with atomic.writing(weights.folder):
            save_weights(weights.model, weights.folder)

    async def load(self, server: VllmSampler, weights: Weights) -> None:
        if weights.is_adapter:
            await server.use_adapter(weights.folder, weights.version)
        else:
            await server.use_weights(weights.folder, weights.version)


def weight_sync_named(name: str | None) -> WeightSync:
    """Make the weight sync that `vllm.weight_sync` names, by default a `DiskSync`."""
    if name is None:
        return DiskSync()
    kind = load_object(name)
    if not (isinstance(kind, type) and issubclass(kind, WeightSync)):
        raise UsageError(f"vllm.weight_sync: {name} must be a class with `stage` and `load`.")
    try:
        return kind()
    except Exception as error:
        raise UsageError(f"Cannot make the weight sync {name}: {located(error)}") from error
