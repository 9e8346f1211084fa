"""The optimiser that the policy's learner and the critic's have in common."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from forkgym.core.errors import ForkgymError
from forkgym.engine.costs import Costs
from forkgym.engine.division import Sequences
from forkgym.engine.network import Network
from forkgym.engine.orders import Orders
from forkgym.engine.packer import Packer
from forkgym.engine.ranks import Ranks
from forkgym.engine.settings import Learning
from forkgym.engine.shares import assignments
from forkgym.engine.team import Team
from forkgym.engine.trie import RunTrie, Trie
from forkgym.engine.work import LocalWork, Work


class Descent:
    """The learners' base class, which holds the trained parameters and their AdamW optimiser.

    It trains the network's parameters that require a gradient, and any others given in `more`.
    With `orders`, every rank of the `team` makes the same learner, and the first one's methods use
    them all.
    """

    def __init__(
        self,
        network: Network,
        settings: Learning,
        more: Mapping[str, nn.Parameter] | None = None,
        team: Team | None = None,
        orders: Orders | None = None,
        name: str = "policy",
    ) -> None:
        self.team = team or Team()
        self.network = network
        self.settings = settings
        self.parameters = {n: p for n, p in network.model.named_parameters() if p.requires_grad}
        self.parameters |= more or {}
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(),
            lr=settings.lr,
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self._packer = Packer(network, settings, self.team, self.optimizer)
        self._costs = Costs.of(network)
        self._orders, self._name = orders, name
        self._ranks: Ranks | None = None
        if orders:
            parameters = [*self.parameters.values()]
            self._ranks = Ranks(
                name, orders, self.team, parameters, self._local_work, self._packer.retrying
            )
        self._handlers: dict[str, Callable[..., Any]] = {}
        self.register("choose_budget", self._choose_budget)
        self.register("step", self._step_here)

    @property
    def pack_tokens(self) -> int:
        """The token budget of the latest batch's packs."""
        return self._packer.budget

    def moments(self) -> dict[str, Tensor]:
        """Return Adam's state for a checkpoint, with keys of the form `parameter:moment`."""
        return {
            f"{name}:{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }

    def load_moments(self, moments: Iterable[tuple[str, Tensor]]) -> None:
        """Restore Adam's state from pairs of a key, as in `moments`, and its tensor."""
        numbers = {name: number for number, name in enumerate(self.parameters)}
        state: dict[str, Any] = self.optimizer.state_dict() | {"state": {}}
        for label, value in moments:
            name, key = label.rsplit(":", 1)
            state["state"].setdefault(numbers[name], {})[key] = value
        self.optimizer.load_state_dict(state)

    def register(self, order: str, handler: Callable[..., Any]) -> None:
        """Name a method that `on_all_ranks` can call."""
        self._handlers[order] = handler
        if self._orders:
            self._orders.register(f"{self._name}.{order}", handler)

    def on_all_ranks(self, order: str, *arguments: Any) -> Any:
        """Call a registered method here and on any other ranks, and return this rank's result."""
        if self._orders:
            return self._orders.give(f"{self._name}.{order}", *arguments)
        return self._handlers[order](*arguments)

    @property
    def _shares_prefixes(self) -> bool:
        """Whether packs may hold a shared prefix once."""
        return self.network.packs

    def _work(self, trie: Trie, reading: Any) -> Work:
        """Cut a batch into packs, here or on all ranks. `reading` is for `_local_work`."""
        shared = self._shares_prefixes
        self.on_all_ranks("choose_budget", trie.longest)
        if not self._ranks:
            return self._local_work(trie, reading)
        ranks = self.team.size
        sequences = Sequences(trie, shared=shared, attention_depth=self._costs.attention_depth)
        if self.team.is_sharded:
            division = sequences.in_even_rounds(ranks, self.pack_tokens)
        else:
            counted = sum(turn.action_length for turn in trie.columns)
            answering = self._costs.loss_per_pass(counted, self.pack_tokens)
            division = sequences.in_equal_parts(ranks, answering)
        self._ranks.share_out(assignments(trie, division, ranks), reading)
        return self._ranks

    def _choose_budget(self, longest: int) -> None:
        # Under DDP each rank follows its own probe, since plain and shared packs give one gradient.
        self._packer.choose_budget(longest, self._shares_prefixes)

    def _local_work(self, trie: RunTrie, reading: Any, /) -> LocalWork:
        """Cut this process's part of a batch into packs. `reading` says what a pass computes."""
        raise NotImplementedError

    def _step(self) -> float:
        """Clip and apply the gradient, and return its norm before clipping.

        A gradient of zero changes neither the weights nor their version.
        """
        norm: float = self.on_all_ranks("step")
        if not math.isfinite(norm):
            raise ForkgymError("The gradient is not finite, so the update was not applied.")
        return norm

    def _step_here(self) -> float:
        """Make the optimiser's step on this rank, unless the gradient is zero or not finite."""
        own_norm = nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.max_grad_norm)
        norm = self.team.whole(own_norm).item()
        if norm and math.isfinite(norm):
            for group in self.optimizer.param_groups:
                group["lr"] = self.settings.rate(self.network.version)
            self.optimizer.step()
            self.network.version += 1
        self.optimizer.zero_grad()
        return norm

    def _copies(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.parameters.values()]

    @contextmanager
    def _using(self, copies: Sequence[Tensor]) -> Iterator[None]:
        """Swap an earlier `_copies()` into the trained parameters inside a `with` block."""

        def swap() -> None:
            for parameter, other in zip(self.parameters.values(), copies, strict=True):
                if self.team.is_sharded:  # FSDP holds on to the storage
                    own = parameter.detach().clone()
                    parameter.detach().copy_(other)
                    other.copy_(own)
                else:
                    parameter.data, other.data = other.data, parameter.data

        swap()
        try:
            yield
        finally:
            swap()
