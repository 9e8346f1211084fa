"""The critic's learner, which computes value heads over the same kind of packs as the policy's."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from forkgym.core.critics import Target, Values
from forkgym.core.errors import UsageError
from forkgym.core.tree import Turn
from forkgym.engine.arrays import upload
from forkgym.engine.attention import Plan
from forkgym.engine.descent import Descent
from forkgym.engine.network import Network
from forkgym.engine.orders import Orders
from forkgym.engine.packing import Pack, numbered
from forkgym.engine.settings import Learning
from forkgym.engine.team import Team
from forkgym.engine.traversal import Traversal
from forkgym.engine.trie import RunTrie, Trie
from forkgym.engine.work import LocalWork

_USUAL_WIDTH = 768


class ValueLearner(Descent):
    """A value function, trained as an adapter and linear heads on the last layer's states."""

    def __init__(
        self,
        network: Network,
        settings: Learning,
        heads: int,
        *,
        slow_copy: bool,
        seed: int,
        team: Team | None = None,
        orders: Orders | None = None,
    ) -> None:
        width = network.model.get_output_embeddings().weight.shape[1]
        # A single head starts at 0, so that advantages start as returns. Several heads start at
        # random, since they must differ.
        noise = torch.randn(heads, width, generator=torch.Generator().manual_seed(seed))
        self._weight = nn.Parameter((noise * (heads > 1) * 0.02 / width**0.5).to(network.device))
        self._bias = nn.Parameter(torch.zeros(heads, device=network.device))
        head = {"head.weight": self._weight, "head.bias": self._bias}
        super().__init__(network, settings, head, team, orders, name="critic")
        self.register("follow", self._follow)
        self.slow = self._copies() if slow_copy else []

    def values(self, turns: Sequence[Turn], slow: bool = False) -> Values:
        """Compute each head's value before each action id. With `slow`, use the target network."""
        if slow:
            self._need_slow_copy("slow=True")
        return self._packer.within_memory(lambda: self._values(turns, slow))

    def _values(self, turns: Sequence[Turn], slow: bool) -> Values:
        columns = numbered(turns)
        values = self._table(columns)
        self._work(Trie(columns), slow).forward(values)
        rows = values.T.tolist()
        return {turn: rows[at : at + turn.action_length] for turn, at in columns.items()}

    def fit(self, targets: Sequence[Target], follow: float = 0.0) -> dict[str, float]:
        """Take one optimiser step, and move the target network by the share `follow`."""
        if follow:
            self._need_slow_copy("follow")
        try:
            loss = self._packer.within_memory(lambda: self.backward(targets))
            metrics = {"critic_loss": loss, "critic_grad_norm": self._step()}
        finally:
            self.optimizer.zero_grad()
        if follow:
            self.on_all_ranks("follow", follow)
        return metrics

    def _follow(self, share: float) -> None:
        for slow, parameter in zip(self.slow, self.parameters.values(), strict=True):
            slow.lerp_(parameter.detach(), share)

    def _need_slow_copy(self, option: str) -> None:
        if not self.slow:
            raise UsageError(f"{option} needs a critic with CriticSpec(slow_copy=True).")

    def backward(self, targets: Sequence[Target]) -> float:
        """Add the gradient of the mean squared error, and return that error."""
        if not targets:
            return 0.0
        columns = numbered(target.turn for target in targets)
        values = self._table(columns)
        places = (
            self.network.tensor([target.head for target in targets]),
            self.network.tensor([columns[target.turn] + target.place for target in targets]),
        )
        wanted = upload(np.array([t.value for t in targets], dtype=np.float32), values.device)
        # A value may have several targets. Their number and their sum give its gradient.
        counts = torch.zeros_like(values).index_put_(places, torch.ones_like(wanted), True)
        sums = torch.zeros_like(values).index_put_(places, wanted, True)

        def slopes(own: Tensor) -> Tensor:
            return 2 * (counts[:, own] * values[:, own] - sums[:, own]) / len(targets)

        self._work(Trie(columns), False).backward(values, slopes)
        return (values[places] - wanted).square().mean().item()

    def _table(self, columns: dict[Turn, int]) -> Tensor:
        """Make a table for the turns' values, as [heads, action ids]."""
        size = sum(turn.action_length for turn in columns)
        return torch.zeros(len(self._bias), size, device=self.network.device)

    def _local_work(self, trie: RunTrie, slow: bool, /) -> LocalWork:
        packing = self._packer.pack(trie, shared=self._shares_prefixes)
        traversal = Traversal(packing, [self.network], self._read, self.team)
        if slow:
            return LocalWork(packing, traversal, partial(self._using, self.slow))
        return LocalWork(packing, traversal)

    def _read(self, pack: Pack, plan: Plan | None) -> Tensor:
        """Compute the values of a pack, as [heads, the pack's predictions]."""
        states = self.network.hidden(pack, plan).float()
        # The states are normalised, since an Adam step moves a value in proportion to the sum of
        # their magnitudes, which differs widely between models.
        states = nn.functional.layer_norm(states, states.shape[1:])
        states = states * min(1, _USUAL_WIDTH / states.shape[1])
        return nn.functional.linear(states, self._weight, self._bias).T
