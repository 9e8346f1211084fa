"""How a learner's packs and weights are spread over processes."""

import contextlib
import heapq
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from forkgym.engine import process_group
from forkgym.engine.network import Network
from forkgym.engine.packing import Pack


class Team:
    """One process, with all the packs."""

    rank, size = 0, 1
    is_sharded = False

    def share(self, packs: Sequence[Pack]) -> list[int | None]:
        """The places of this rank's packs. None is a pass that only keeps it in step."""
        return [*range(len(packs))]

    def run(self, call: Callable[[], Tensor]) -> Tensor:
        """A forward pass."""
        return call()

    def accumulating(self, more: bool) -> contextlib.AbstractContextManager[Any]:
        """Around a forward and a backward pass, with or without `more` to follow."""
        return contextlib.nullcontext()

    def joined(self, values: Tensor, is_own: Tensor) -> Tensor:
        """Each column as the rank that computed it has it."""
        return values

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that has the parameter's shape."""
        return whole


class _Caller(nn.Module):
    """The output layer runs apart from the model, and torch's wrappers must see both as one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Tensor]) -> Tensor:
        return call()


class _Ranks(Team):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def share(self, packs: Sequence[Pack]) -> list[int | None]:
        shares = balanced([len(each.trie) for each in packs], self.size)
        own: list[int | None] = [*shares[self.rank]]
        return own + [None] * (self._passes(shares) - len(own))

    def _passes(self, shares: list[list[int]]) -> int:
        return 1

    def joined(self, values: Tensor, is_own: Tensor) -> Tensor:
        both = torch.cat([values.where(is_own, 0), is_own[None].to(values.dtype)])
        dist.all_reduce(both)
        return both[:-1].where(both[-1] > 0, values)


class Replicated(_Ranks):
    """DistributedDataParallel: every rank has all the weights."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        # Unused ones are the experts that no token was routed to.
        self._ddp = nn.parallel.DistributedDataParallel(
            _Caller(network.model), broadcast_buffers=False, find_unused_parameters=True
        )

    def run(self, call: Callable[[], Tensor]) -> Tensor:
        result: Tensor = self._ddp(call) if torch.is_grad_enabled() else call()
        return result

    def accumulating(self, more: bool) -> contextlib.AbstractContextManager[Any]:
        return self._ddp.no_sync() if more else contextlib.nullcontext()


class Sharded(_Ranks):
    """FSDP2: every rank has a slice of each weight, so all must make equally many passes."""

    is_sharded = True

    def __init__(self, network: Network) -> None:
        from torch.distributed.fsdp import fully_shard
        from transformers.modeling_layers import GradientCheckpointingLayer

        super().__init__()
        mesh = process_group.mesh(network.device)
        for layer in network.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                fully_shard(layer, mesh=mesh)
        self._root: Any = fully_shard(_Caller(network.model), mesh=mesh)

    def _passes(self, shares: list[list[int]]) -> int:
        return max(map(len, shares))

    def run(self, call: Callable[[], Tensor]) -> Tensor:
        result: Tensor = self._root(call)
        if not torch.is_grad_enabled():
            self._root.reshard()  # it would keep these weights for a backward pass
        return result

    def whole(self, tensor: Any) -> Tensor:
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # type: ignore[no-any-return]

    def like(self, parameter: Any, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = parameter.device_mesh, parameter.placements
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def balanced(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Places of sizes for each of `count` ranks: the largest goes to the one with the least."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, rank) for rank in range(count)]
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        load, rank = loads[0]
        shares[rank].append(place)
        heapq.heapreplace(loads, (load + sizes[place], rank))
    return shares
