"""Rough costs of an update's pieces, counted in the operations of a matrix product.

They choose only how the work is arranged, which never changes the gradient.
"""

from dataclasses import dataclass

from forkgym.engine.network import Network

_LEAST_FORWARD_COST_PER_TOKEN = 1_000_000
_COST_PER_PASS = 1e9
FORWARDS_IN_A_GRADIENT = 3


@dataclass(frozen=True)
class Costs:
    """The costs for a model of some size."""

    weights: float
    layers: int
    width: int
    is_on_gpu: bool

    @classmethod
    def of(cls, network: Network) -> "Costs":
        weights = sum(weight.numel() for weight in network.model.parameters())
        config = network.config
        is_on_gpu = network.device.type == "cuda"
        return cls(weights, config.num_hidden_layers, config.hidden_size, is_on_gpu)

    @property
    def attention_depth(self) -> float:
        """The position at which a token's attention costs as much as its weights."""
        return self.weights / (2 * self.layers * self.width)

    def forward(self, tokens: int) -> float:
        """One forward pass over so many tokens."""
        return _COST_PER_PASS + tokens * max(2 * self.weights, _LEAST_FORWARD_COST_PER_TOKEN)

    def loss(self, tokens: int) -> float:
        """One evaluation of a loss and its gradient, on a batch with so many counted tokens.

        Memory bounds it, which is slower beside a GPU's arithmetic than beside a CPU's.
        """
        return tokens * (100_000 if self.is_on_gpu else 50_000)

    def loss_per_pass(self, counted_tokens: int, pack_tokens: int) -> float:
        """An evaluation of the loss, as a share of one pass with a gradient."""
        return self.loss(counted_tokens) / (FORWARDS_IN_A_GRADIENT * self.forward(pack_tokens))
