"""How the learner's weights reach a vLLM server."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from forkgym.agents.vllm.sampler import VllmSampler


@dataclass(frozen=True)
class Weights:
    """One version of the trained weights."""

    model: Any
    """The transformers or peft model. It holds these weights only during `WeightSync.stage`."""
    version: int
    """How many updates they have seen."""
    is_adapter: bool
    """Whether only a LoRA adapter is trained."""
    folder: Path
    """A path to write this version to. forkgym deletes it once no server needs these weights."""


@runtime_checkable
class WeightSync(Protocol):
    """Carries weights to the servers. `vllm.weight_sync` names a class with these two methods.

    forkgym decides when to send, and afterwards checks that each server samples from the weights.

    Example:
        class AdapterSync:
            def stage(self, weights):
                weights.model.save_pretrained(weights.folder)

            async def load(self, server, weights):
                await server.use_adapter(weights.folder, weights.version)
    """

    def stage(self, weights: Weights, /) -> None:
        """Copy the weights out of the model. It runs once a version, on the model's thread."""

    async def load(self, server: "VllmSampler", weights: Weights, /) -> None:
        """Make one server sample from the staged weights.

        Args:
            server: The server to load. One that has restarted is loaded again.
            weights: The version that `stage` was given.
        """
