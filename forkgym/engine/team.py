"""How a learner's packs and weights are spread over processes."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from forkgym.engine import process_group
from forkgym.engine.architecture import layers_of, modules_outside_layers
from forkgym.engine.packing import Pass


class Team:
    """The processes (ranks) that share a learner's work.

    This base class is a single process with all the packs. `Replicated` and `Sharded` are several.
    """

    rank, size = 0, 1
    is_sharded = False
    gathered_bytes = 0
    """An estimate of the memory that a pass needs for gathered weights and their gradients."""

    def in_step(self, passes: Sequence[Pass]) -> Sequence[Pass]:
        """Return this rank's passes, with any idle ones that the other ranks need it to make."""
        return passes

    def run(self, call: Callable[[], Tensor]) -> Tensor:
        """Run the forward pass `call`, and return its result."""
        return call()

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Average the ranks' gradients after the last backward pass, unless FSDP does so."""

    def least(self, number: int) -> int:
        """Return the least of the numbers that the ranks give."""
        return number

    def total(self, number: int) -> int:
        """Return the sum of the numbers that the ranks give."""
        return number

    def whole(self, tensor: Tensor) -> Tensor:
        """Return all of a tensor that may be sharded over the ranks."""
        return tensor


class _Caller(nn.Module):
    """A module around a whole forward pass, so that FSDP sees the model and its head as one.

    The output layer otherwise runs apart from the model.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Tensor]) -> Tensor:
        """Run the forward pass `call`."""
        return call()


class _Ranks(Team):
    """A team of all the processes in torch's process group."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def least(self, number: int) -> int:
        """Gather a number from each rank, and return the least."""
        return int(min(self._gathered(number)))

    def total(self, number: int) -> int:
        """Gather a number from each rank, and return the sum."""
        return int(sum(self._gathered(number)))

    def _gathered(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values


class Replicated(_Ranks):
    """Data parallelism: every rank has all the weights, and makes its passes at its own pace."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        for parameter in model.parameters():
            if parameter.requires_grad:
                dist.broadcast(parameter.detach(), 0)

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Average each parameter's gradient over the ranks, counting a missing one as zero."""
        # A rank has no gradient if it had no pack, or for experts that none of its tokens went to.
        by_rank = self._gathered([parameter.grad is not None for parameter in parameters])
        transfers = []
        for parameter, *has_gradient in zip(parameters, *by_rank, strict=True):
            if any(has_gradient):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                transfers.append(dist.all_reduce(parameter.grad.div_(self.size), async_op=True))
        for transfer in transfers:
            transfer.wait()


class Borrowing(Replicated):
    """Every rank has all the trained weights, and fetches the frozen ones from a sharded model."""

    is_sharded = True

    def __init__(self, model: Any, lender: Team) -> None:
        super().__init__(model)
        self._lender, self.gathered_bytes = lender, lender.gathered_bytes

    def in_step(self, passes: Sequence[Pass]) -> Sequence[Pass]:
        """Add idle passes, as the ranks of the sharded model do."""
        return self._lender.in_step(passes)


class Sharded(_Ranks):
    """FSDP2: every rank has a slice of each weight, so all must make equally many passes."""

    is_sharded = True

    def __init__(
        self, model: Any, dtype: torch.dtype, before_sharding: Callable[[Iterable[Tensor]], object]
    ) -> None:
        """Shard a model whose arithmetic is in `dtype`, one layer at a time.

        `before_sharding` is given each layer's parameters, and must make this rank's rows right.
        """
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import DTensor

        super().__init__()
        mesh = process_group.mesh(model.device)
        is_mixed = dtype != model.dtype
        layers = layers_of(model)
        others = {p for each in modules_outside_layers(model) for p in each.parameters(False)}
        largest = max((_bytes_in_a_pass(layer.parameters()) for layer in layers), default=0)
        self.gathered_bytes = _bytes_in_a_pass(others) + 2 * largest  # FSDP fetches one ahead

        def shard(module: nn.Module, policy: MixedPrecisionPolicy) -> Any:
            replaced = [each for each in module.parameters() if not isinstance(each, DTensor)]
            before_sharding(replaced)
            sharded = fully_shard(module, mesh=mesh, mp_policy=policy)
            for weight in replaced:  # or it would stay whole for as long as anything refers to it
                weight.data = weight.new_empty(0)
            return sharded

        for layer in layers:
            policy = MixedPrecisionPolicy()
            if is_mixed:
                # Left to autocast, the casts of all layers would be kept for the backward pass. The
                # sum between layers stays in float32, as in one process, unless a norm refuses it.
                needs_one_type = any(isinstance(each, nn.LayerNorm) for each in layer.modules())
                policy = MixedPrecisionPolicy(
                    param_dtype=dtype,
                    reduce_dtype=torch.float32,
                    cast_forward_inputs=needs_one_type,
                )
            shard(layer, policy)
        # These are gathered in their own type, since their gradients are sums over many tokens or
        # chunks. Embeddings that are not also the output layer can be let go of during the pass.
        embeddings = model.get_input_embeddings()
        if embeddings.weight is not model.get_output_embeddings().weight:
            shard(embeddings, MixedPrecisionPolicy())
        self._root = shard(_Caller(model), MixedPrecisionPolicy())

    def in_step(self, passes: Sequence[Pass]) -> Sequence[Pass]:
        """Add idle passes, so that all ranks make the same kind of pass at the same time."""
        return aligned(passes, self._gathered([each.has_gradient for each in passes]))

    def run(self, call: Callable[[], Tensor]) -> Tensor:
        """Run the forward pass `call` under FSDP, which gathers the weights for it."""
        result: Tensor = self._root(call)
        if not torch.is_grad_enabled():
            self._root.reshard()  # FSDP would keep the gathered weights for a backward pass
        return result

    def whole(self, tensor: Any) -> Tensor:
        """Gather a sharded tensor from all ranks. Any other tensor is returned as it is."""
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # type: ignore[no-any-return]


def _bytes_in_a_pass(weights: Iterable[Tensor]) -> int:
    """Count each weight, the buffer that it is sent in, and its gradient if it is trained."""
    return sum(weight.nbytes * (3 if weight.requires_grad else 2) for weight in weights)


def aligned(passes: Sequence[Pass], by_rank: Sequence[Sequence[bool]]) -> list[Pass]:
    """Insert idle passes among one rank's passes, so that all ranks make the same kind at a time.

    `by_rank` says for each rank which of its passes have a gradient.
    """
    own, queues = deque(passes), [deque(kinds) for kinds in by_rank]
    steps = []
    while any(queues):
        has_gradient = all(queue[0] for queue in queues if queue)
        for queue in queues:
            if queue and queue[0] == has_gradient:
                queue.popleft()
        is_due = own and own[0].has_gradient == has_gradient
        steps.append(own.popleft() if is_due else Pass(None, has_gradient))
    return steps
