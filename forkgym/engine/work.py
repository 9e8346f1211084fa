"""The passes that a batch needs, as a learner sees them, wherever they are made."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from torch import Tensor

from forkgym.engine.packing import Packing
from forkgym.engine.traversal import Slopes, Traversal


class Work(Protocol):
    """A batch that has been cut into packs, in this process (`LocalWork`) or on all `Ranks`."""

    packs: int
    packed_tokens: int
    """The tokens of all the packs."""
    prefix_tokens: int
    """The tokens that are first run without a gradient, since their subtree does not fit."""

    def forward(self, scores: Tensor) -> None:
        """Write the batch's columns of `scores`, without a gradient."""

    def backward(self, scores: Tensor, slopes: Slopes) -> None:
        """Write the batch's columns of `scores`, and compute the loss's gradient."""


class LocalWork:
    """The packs that this process computes."""

    def __init__(
        self,
        packing: Packing,
        traversal: Traversal,
        weights: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`weights` makes a context in which the model has the weights that `forward` is to use."""
        self._traversal, self._weights = traversal, weights
        self.packs = len(packing.sizes)
        self.packed_tokens = sum(packing.sizes)
        self.prefix_tokens = packing.prefix_tokens

    def forward(self, scores: Tensor) -> None:
        with self._weights():
            self._traversal.forward(scores)

    def backward(self, scores: Tensor, slopes: Slopes) -> None:
        self._traversal.backward(scores, slopes)
