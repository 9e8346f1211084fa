"""Leave out the last feed-forward block for tokens whose outputs nothing reads."""

from typing import Any

from torch import Tensor, nn


class LastFeedForward:
    """Runs the last layer's feed-forward block only for the tokens that predict something.

    Such a block treats each token by itself, and no attention follows the last one. So the other
    tokens' outputs, which become zeros, reach no score. Most tokens of an episode are of that kind,
    since they belong to prompts and observations.
    """

    def __init__(self, model: Any) -> None:
        self.rows: Tensor | None = None
        """The distinct indices of the current pass's tokens that predict something, or None for all
        tokens. They stay set through the backward pass, which may run the block again."""
        self._shape: tuple[int, ...] = ()
        if block := _last_dense_block(model):
            block.register_forward_pre_hook(self._select)
            block.register_forward_hook(self._put_back)

    def _select(self, _: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if self.rows is None or len(given) != 1:
            return None
        self._shape = given[0].shape
        return (given[0].index_select(-2, self.rows),)

    def _put_back(self, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        if self.rows is None or len(given) != 1:
            return None
        return output.new_zeros(self._shape).index_copy_(-2, self.rows, output)


def _last_dense_block(model: Any) -> nn.Module | None:
    """Return the last layer's `mlp` if it is the usual gated block, as experts may mix tokens."""
    layers = getattr(model.get_decoder(), "layers", None)
    block = getattr(layers[-1], "mlp", None) if layers else None
    return block if hasattr(block, "down_proj") and hasattr(block, "act_fn") else None
