"""What credit gives the learner, and what the learner gives a loss."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from forkgym.core.tree import Episode, Turn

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
    verdict: int = 0
    """Set by the harness. Where all of its tree's episodes earned the same: 1 if they succeeded,
    and -1 if they failed."""
    demonstration: bool = False
    """It is mixed into a batch of sampled paths, to be imitated."""

    def __post_init__(self) -> None:
        lengths = [turn.action_length for turn in self.turns]
        if not lengths == list(map(len, self.advantages)) == list(map(len, self.counts)):
            raise ValueError("a path needs one advantage and one count for each action token")

    @classmethod
    def per_episode(cls, episode: Episode, advantage: float, *, group: int = 0) -> "Path":
        """Give one advantage to all of an episode's sampled tokens."""
        return cls.per_turn(episode.turns, [advantage] * len(episode.turns), group=group)

    @classmethod
    def per_turn(
        cls, turns: list[Turn], advantages: Sequence[float], *, weight: float = 1.0, group: int = 0
    ) -> "Path":
        """Give each turn's advantage to all of its sampled tokens."""
        pairs = zip(turns, advantages, strict=True)
        spread = [[advantage] * turn.action_length for turn, advantage in pairs]
        counts = [_is_sampled(turn) for turn in turns]
        return cls(turns=turns, advantages=spread, counts=counts, weight=weight, group=group)

    @classmethod
    def per_token(
        cls, turns: list[Turn], advantages: Sequence[float], *, weight: float = 1.0, group: int = 0
    ) -> "Path":
        """One advantage for each action token of all the turns, in order."""
        counts = [_is_sampled(turn) for turn in turns]
        ends = [0, *itertools.accumulate(map(len, counts))]
        if ends[-1] != len(advantages):
            raise ValueError(f"the turns have {ends[-1]} action tokens, not {len(advantages)}")
        spread = [list(advantages[start:end]) for start, end in itertools.pairwise(ends)]
        return cls(turns=turns, advantages=spread, counts=counts, weight=weight, group=group)

    def after(self, tokens: int) -> "Path":
        """The same path, on which its first so many action tokens do not count."""
        counts = list(self.counts)
        for number, mask in enumerate(self.counts):
            if tokens <= 0:
                break
            skipped = min(tokens, len(mask))
            counts[number] = [False] * skipped + list(mask[skipped:])
            tokens -= len(mask)
        return replace(self, counts=counts)


def is_constant(values: Sequence[Any]) -> bool:
    """A quick test of whether a list repeats one value, as most of a turn's lists do.

    It may say no for equal values that are different objects, so it serves only as a shortcut.
    """
    if not isinstance(values, list) or not values or values[0] is not values[-1]:
        return False
    return values.count(values[0]) == len(values)


def _is_sampled(turn: Turn) -> list[bool]:
    """For each action id, whether the model chose it. The others were forced."""
    mask = [True] * turn.action_length
    for label, start, end in turn.spans:
        if label == "forced":
            mask[start:end] = [False] * (end - start)
    return mask


class Logits(NamedTuple):
    """A chunk of next-token distributions, over the sampling temperature."""

    own: "Tensor"
    """[tokens, vocabulary]"""
    targets: "Tensor"
    """[tokens]: the ids that followed."""
    teacher: "Tensor | None" = None
    """Like `own`, if the loss `needs` `"teacher_logits"`."""


Reduction = Callable[[Logits], "Tensor"]
"""One number for each token. Whole distributions are too large to keep for a batch."""


@dataclass(frozen=True, kw_only=True)
class TokenBatch:
    """A whole optimiser batch as tensors of shape [tokens]: each counted token, once per path.

    A path's tokens stand together and in order.
    """

    logprobs: "Tensor"
    """Under the current weights; with a gradient, as are `entropy` and `reduced`."""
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
    teacher: "Tensor | None" = None
    """Under the teacher, if the loss `needs` it."""
    sentence_ids: "Tensor | None" = None
    """Like `turn_ids`, if the loss `needs` `"sentences"`."""
    reduced: Mapping[str, "Tensor"] = field(default_factory=dict)
    """The results of the loss's `reductions` and `old_reductions`, by name."""
    calls: "Tensor | None" = None
    """How many tool calls the token's path makes."""
    verdicts: "Tensor | None" = None
    demonstrated: "Tensor | None" = None
    """These two are the `verdict` and `demonstration` of the token's path."""
    clip: "Tensor | None" = None
    """From a shaper: a token's own clip width on both sides, or NaN to keep the loss's."""
    penalties: "Tensor | None" = None
    """From a shaper: terms that are averaged as the loss's are, and added to it."""

    def only(self, mask: "Tensor") -> "TokenBatch":
        """Those tokens, with their ids numbered anew."""
        fields: dict[str, Any] = {"reduced": {k: v[mask] for k, v in self.reduced.items()}}
        for name, value in vars(self).items():
            if value is not None and name not in fields:
                is_id = name.endswith("_ids")
                fields[name] = value[mask].unique(return_inverse=True)[1] if is_id else value[mask]
        return TokenBatch(**fields)

    def penalized(self, terms: "Tensor") -> "TokenBatch":
        return replace(self, penalties=terms if self.penalties is None else self.penalties + terms)
