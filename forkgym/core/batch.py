"""What credit gives the learner, and what the learner gives a loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forkgym.core.tree import Turn

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Path:
    """Turns to train on as one sequence. The lists hold one entry per turn, then per action id."""

    turns: list[Turn]
    advantages: list[list[float]]
    counts: list[list[bool]]
    """Tokens that do not count enter no sum and no divisor."""
    weight: float = 1.0
    group: int = 0
    """Paths of one tree share it."""

    def __post_init__(self) -> None:
        lengths = [len(turn.action_ids) for turn in self.turns]
        if not lengths == list(map(len, self.advantages)) == list(map(len, self.counts)):
            raise ValueError("a path needs one advantage and one count for each action token")

    @classmethod
    def per_turn(
        cls, turns: list[Turn], advantages: Sequence[float], *, weight: float = 1.0, group: int = 0
    ) -> "Path":
        """Give each turn's advantage to all of its sampled tokens."""
        counts = [[True] * len(turn.action_ids) for turn in turns]
        for turn, mask in zip(turns, counts, strict=True):
            for label, start, end in turn.spans:
                if label == "forced":
                    mask[start:end] = [False] * (end - start)
        spread = [[a] * len(turn.action_ids) for turn, a in zip(turns, advantages, strict=True)]
        return cls(turns=turns, advantages=spread, counts=counts, weight=weight, group=group)


@dataclass(frozen=True, kw_only=True)
class TokenBatch:
    """A whole optimiser batch as tensors of shape [tokens]: each counted token, once per path."""

    logprobs: "Tensor"
    """Under the current weights; the only field with a gradient."""
    old: "Tensor"
    """Under the weights before this batch's first update."""
    sampled: "Tensor"
    """As the sampler recorded them, or `old` where it recorded none."""
    advantages: "Tensor"
    weights: "Tensor"
    """The weight of the token's path."""
    turn_ids: "Tensor"
    """0, 1, 2, ... without gaps, like `path_ids`. A shared turn has one id per path."""
    path_ids: "Tensor"
    group_ids: "Tensor"
    reference: "Tensor | None" = None
    """Under the weights that training started from, if the loss `needs` it."""
    entropy: "Tensor | None" = None
    """Of the whole next-token distribution, if the loss `needs` it."""
