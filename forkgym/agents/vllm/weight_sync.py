"""How the learner's weights reach a vLLM server."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from forkgym.core.errors import PolicyError

if TYPE_CHECKING:
    from forkgym.agents.vllm.sampler import VllmSampler


class ServerLostError(PolicyError):
    """A transfer has left a server unusable, even if it still answers. The run goes on without."""


class OutdatedWeightsError(PolicyError):
    """The learner has moved on from a version, so a returning server must wait for the next."""


class WeightSource(Protocol):
    """A model's weights under a checkpoint's names, however the learner's ranks hold them."""

    def specs(self, dtype: Any = None) -> Sequence[tuple[str, tuple[int, ...], Any]]: ...

    def tensors(self, dtype: Any = None) -> Iterator[tuple[str, Any]]: ...

    def save(self, folder: Path, dtype: Any = None) -> None: ...


@dataclass(frozen=True)
class Weights:
    """One version of the trained weights: the adapter's if there is one, and otherwise all.

    Call its methods in `WeightSync.stage`. Afterwards the learner may have changed the weights.
    """

    source: WeightSource
    version: int
    """How many updates they have seen."""
    is_adapter: bool
    """Whether only a LoRA adapter is trained."""
    folder: Path
    """A path to write this version to. forkgym deletes it once no server needs these weights."""
    dtype: Any = None
    """The torch dtype that the servers compute in, or None to keep the learner's."""

    def specs(self) -> Sequence[tuple[str, tuple[int, ...], Any]]:
        """The name, shape and dtype of each tensor that `tensors` yields, in the same order."""
        return self.source.specs(self.dtype)

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Yield each name with its whole tensor, one at a time. Do not change the tensors."""
        return self.source.tensors(self.dtype)

    def save(self, folder: Path) -> None:
        """Write a folder that vLLM can load."""
        self.source.save(folder, self.dtype)


@runtime_checkable
class WeightSync(Protocol):
    """Carries weights to the servers. `vllm.weight_sync` names a class with these two methods.

    forkgym decides when to send, and afterwards checks that each server samples from the weights.

    Example:
        class AdapterSync:
            def stage(self, weights):
                weights.save(weights.folder)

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
