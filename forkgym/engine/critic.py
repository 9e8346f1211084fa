"""Value heads on the packed pass."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from forkgym.core.critics import Target, Values
from forkgym.core.tree import Turn
from forkgym.engine.descent import Descent
from forkgym.engine.network import Network
from forkgym.engine.packing import Pack
from forkgym.engine.settings import Learning

_USUAL_WIDTH = 768


class ValueLearner(Descent):
    """Trains an adapter, and linear heads on the last layer's states."""

    def __init__(
        self, network: Network, settings: Learning, heads: int, *, slow_copy: bool, seed: int
    ) -> None:
        width = network.model.get_output_embeddings().weight.shape[1]
        # One head starts at 0, so that advantages start as returns. Several must differ.
        noise = torch.randn(heads, width, generator=torch.Generator().manual_seed(seed))
        self._weight = nn.Parameter((noise * (heads > 1) * 0.02 / width**0.5).to(network.device))
        self._bias = nn.Parameter(torch.zeros(heads, device=network.device))
        super().__init__(network, settings, {"head.weight": self._weight, "head.bias": self._bias})
        self.slow = self._copies() if slow_copy else []

    def values(self, turns: Sequence[Turn], slow: bool = False) -> Values:
        return self._within_memory(lambda: self._values(turns, slow))

    @torch.no_grad()
    def _values(self, turns: Sequence[Turn], slow: bool) -> Values:
        found: dict[Turn, list[list[float]]] = {}
        with self._using(self.slow) if slow else nullcontext(), self.network.attention():
            for each in self._pack(list(dict.fromkeys(turns))):
                rows = self._read(each).split([len(turn.action_ids) for turn in each.turns])
                found |= {turn: own.tolist() for turn, own in zip(each.turns, rows, strict=True)}
        return found

    def fit(self, targets: Sequence[Target], follow: float = 0.0) -> dict[str, float]:
        try:
            loss = self._within_memory(lambda: self.backward(targets))
            metrics = {"critic_loss": loss, "critic_grad_norm": self._step()}
        finally:
            self.optimizer.zero_grad()
        if follow:
            for slow, parameter in zip(self.slow, self.parameters.values(), strict=True):
                slow.lerp_(parameter.detach(), follow)
        return metrics

    def backward(self, targets: Sequence[Target]) -> float:
        """Add the gradient of the mean squared error, and return that error."""
        by_turn = defaultdict(list)
        for target in targets:
            by_turn[target.turn].append(target)
        total, tensor = 0.0, self.network.tensor
        with self.network.attention():
            for each in self._pack([*by_turn]):
                wanted, start = [], 0
                for turn in each.turns:
                    wanted += [(start + t.place, t.head, t.value) for t in by_turn[turn]]
                    start += len(turn.action_ids)
                rows, heads, values = zip(*wanted, strict=True)
                found = self._read(each)[tensor(rows), tensor(heads)]
                loss = (found - found.new_tensor(values)).square().sum() / len(targets)
                loss.backward()
                total += loss.item()
        return total

    def _read(self, pack: Pack) -> Tensor:
        states = self.network.hidden(pack).float()
        # Adam moves a value by the sum of the states' sizes, which differ widely between models.
        states = nn.functional.layer_norm(states, states.shape[1:])
        states = states * min(1, _USUAL_WIDTH / states.shape[1])
        return nn.functional.linear(states, self._weight, self._bias)
