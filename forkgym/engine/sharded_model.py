"""A model under FSDP, of which no rank ever holds more than its slices and a layer or two.

The learner's passes are FSDP's own. Whatever the first rank computes alone (sampling, the weights
check, a judge) runs on a copy without weights, which borrows each layer's from all ranks in turn.
The other ranks then only send their slices, when an order tells them to. So they never wait inside
NCCL, and an error in such a pass leaves them in step.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from forkgym.engine import memory, weights
from forkgym.engine.architecture import modules_outside_layers
from forkgym.engine.borrowing import borrow, sharing_weights
from forkgym.engine.devices import device_of
from forkgym.engine.joint_probe import JointProbe
from forkgym.engine.network import Network
from forkgym.engine.orders import Orders
from forkgym.engine.precision import compute_dtype
from forkgym.engine.probes import Probe
from forkgym.engine.settings import Compute, Learning
from forkgym.engine.sliced_loading import SliceStore, blank_like
from forkgym.engine.team import Sharded
from forkgym.engine.whole_weights import WholeWeights


class ShardedModel:
    """The model under training. All ranks make one together, with the arguments of `load_model`."""

    def __init__(
        self,
        name: str,
        compute: Compute,
        learning: Learning,
        seed: int,
        resumed: Path | None,
        orders: Orders,
    ) -> None:
        device = device_of(compute.device)
        if device.type == "cpu":
            memory.give_back_freed_tensors()
        store = SliceStore(device)
        model = weights.load_model(name, compute, learning, seed, resumed, store)
        self.skeleton = sharing_weights(model)
        """The model as it was loaded, with its adapter and with stand-ins. It is only copied."""
        self._names = {each.data_ptr(): key for key, each in self.skeleton.named_parameters()}

        # The probes come before FSDP, since it does not recover from a pass that fails.
        probe = JointProbe(store.gather)
        stop_borrowing = borrow(model, store.rows, probe.fetch)
        dtype = compute_dtype(compute.dtype, model.device, model.config)
        self.network = Network(
            model,
            packing=compute.packing,
            attention=compute.attention,
            dtype=dtype,
            probe=probe.obstacle,
        )
        """The learner's network, which all ranks run together inside `team.run`."""
        stop_borrowing()
        self.team = Sharded(model, dtype, before_sharding=store.widen)
        self.weights = WholeWeights(model, orders)

    def for_first_rank(self) -> Network:
        """Make a network that the first rank can run alone, with the learner's current weights."""
        model = sharing_weights(self.skeleton).requires_grad_(False)
        self.lend_to(model)
        return _Borrower(model, self.network)

    def lend_to(self, model: Any, *, on_all_ranks: bool = False) -> Probe | None:
        """Have a copy of `skeleton` borrow the learner's weights for all that the two share.

        The first rank runs that copy alone, unless `on_all_ranks` says that all run theirs in step.
        Their networks then need the probe that this returns.
        """
        gather = self.weights.gather_in_step if on_all_ranks else self.weights.gather
        names: dict[Tensor, str] = {}
        for weight in model.parameters():
            if name := self._names.get(weight.data_ptr()):
                names[weight] = name
                weight.data = blank_like(weight)

        def fetch(stand_ins: Sequence[Tensor]) -> list[Tensor]:
            return [*gather([names[each] for each in stand_ins]).values()]

        probe = JointProbe(fetch)
        borrow(model, names, probe.fetch)
        return probe.obstacle if on_all_ranks else None


class _Borrower(Network):
    """A network that borrows the weights of another, and so has that one's version."""

    holds_weights = False

    def __init__(self, model: Any, owner: Network) -> None:
        self._owner = owner
        attention = "flex" if owner.flex else "blocks"
        super().__init__(model, packing=owner.packs, attention=attention, dtype=owner.dtype)
        # Looked up at each call, since the sampler sets it only later.
        owner.free_sampler_memory = lambda: self.free_sampler_memory()

    @property
    def version(self) -> int:
        """How many updates the weights have seen."""
        return self._owner.version

    @version.setter
    def version(self, number: int) -> None:
        self._owner.version = number


def sharded_teacher(name: str, compute: Compute) -> Network:
    """Load a frozen model whose layers are sharded, so that all ranks must run it in step.

    Each rank has the whole output layer, since ranks call that unequally often.
    """
    store = SliceStore(device_of(compute.device))
    model = weights.load_model(name, compute, store=store).requires_grad_(False)
    for module in modules_outside_layers(model):
        store.make_whole(module.parameters(recurse=False))
    probe = JointProbe(store.gather)
    borrow(model, store.rows, probe.fetch)
    return Network(
        model, packing=compute.packing, attention=compute.attention, probe=probe.obstacle
    )
