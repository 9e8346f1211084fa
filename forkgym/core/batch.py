"""`Path`, which a credit rule gives the learner, and `TokenBatch`, which a loss is given."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from forkgym.core.tree import Episode, Turn

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Path:
    """A sequence of turns to train on, with an advantage for each action token.

    A credit rule returns these. `advantages` and `counts` hold one list for each turn, with one
    entry for each of the turn's action ids.

    Raises:
        ValueError: If `advantages` or `counts` does not match the turns' action ids in length.

    Example:
        paths = [Path.per_episode(e, e.reward - baseline) for e in tree.kept()]
    """

    turns: list[Turn]
    advantages: list[list[float]]
    counts: list[list[bool]]
    """The loss mask. A token marked False enters no sum and no divisor."""
    weight: float = 1.0
    group: int = 0
    """The number that the paths of one tree share."""
    verdict: int = 0
    """The outcome of a tree whose episodes all earned the same: 1 for success, -1 for failure.

    The harness sets it for shapers. It is 0 if the episodes differ, or there is only one.
    """
    success_rate: float = 0.0
    """The share of its tree's unforked episodes that succeeded. The harness sets it."""
    demonstration: bool = False
    """Whether the path is a demonstration to imitate, mixed into a batch of sampled paths."""
    supervised: bool = False
    """Whether the path is a target as it stands, so that it needs no ratio to earlier weights."""
    informed: Mapping[Turn, Turn] | None = None
    """For each turn that the teacher reads, a copy whose context has the teacher's note.

    The harness sets it in a run with a note. With None, the teacher reads the turns as they are.
    """

    def __post_init__(self) -> None:
        lengths = [turn.action_length for turn in self.turns]
        if not lengths == list(map(len, self.advantages)) == list(map(len, self.counts)):
            raise ValueError("a path needs one advantage and one count for each action token")

    @classmethod
    def per_episode(cls, episode: Episode, advantage: float, *, group: int = 0) -> "Path":
        """Make a path that gives one advantage to all of an episode's sampled tokens.

        Args:
            episode: The episode to train on.
            advantage: The advantage of every token.
            group: The number that the paths of one tree share.

        Returns:
            A path on which every action token counts, except the forced ones.
        """
        return cls.per_turn(episode.turns, [advantage] * len(episode.turns), group=group)

    @classmethod
    def per_turn(
        cls, turns: list[Turn], advantages: Sequence[float], *, weight: float = 1.0, group: int = 0
    ) -> "Path":
        """Make a path that gives each turn's advantage to all of the turn's sampled tokens.

        Args:
            turns: The turns to train on, in order.
            advantages: One advantage for each turn.
            weight: The path's weight in the loss.
            group: The number that the paths of one tree share.

        Returns:
            A path on which every action token counts, except the forced ones.

        Raises:
            ValueError: If there is not one advantage for each turn.
        """
        pairs = zip(turns, advantages, strict=True)
        spread = [[advantage] * turn.action_length for turn, advantage in pairs]
        counts = [sampled_mask(turn) for turn in turns]
        return cls(turns=turns, advantages=spread, counts=counts, weight=weight, group=group)

    @classmethod
    def per_token(
        cls, turns: list[Turn], advantages: Sequence[float], *, weight: float = 1.0, group: int = 0
    ) -> "Path":
        """Make a path from one flat list of advantages.

        Args:
            turns: The turns to train on, in order.
            advantages: One advantage for each action token of all the turns, forced ones included.
            weight: The path's weight in the loss.
            group: The number that the paths of one tree share.

        Returns:
            A path on which every action token counts, except the forced ones.

        Raises:
            ValueError: If there is not one advantage for each action token.
        """
        counts = [sampled_mask(turn) for turn in turns]
        ends = [0, *itertools.accumulate(map(len, counts))]
        if ends[-1] != len(advantages):
            raise ValueError(f"the turns have {ends[-1]} action tokens, not {len(advantages)}")
        spread = [list(advantages[start:end]) for start, end in itertools.pairwise(ends)]
        return cls(turns=turns, advantages=spread, counts=counts, weight=weight, group=group)

    def after(self, tokens: int) -> "Path":
        """A copy of the path on which the first `tokens` action tokens do not count."""
        counts = [list(mask) for mask in self.counts]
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


def sampled_mask(turn: Turn) -> list[bool]:
    """For each action id, whether the model chose it. The others were forced."""
    mask = [True] * turn.action_length
    for label, start, end in turn.spans:
        if label == "forced":
            mask[start:end] = [False] * (end - start)
    return mask


class Logits(NamedTuple):
    """The logits of a chunk of tokens, divided by the sampling temperature."""

    own: "Tensor"
    """[tokens, vocabulary]: the logits of the model that is being trained."""
    targets: "Tensor"
    """[tokens]: the ids that followed."""
    teacher: "Tensor | None" = None
    """The teacher's logits, shaped like `own`, if the loss `needs` `"teacher_logits"`."""
    teacher_start: "Tensor | None" = None
    """The logits of the teacher without its adapter, if the loss also `needs` `"teacher_start"`."""


Reduction = Callable[[Logits], "Tensor"]
"""A function that reduces logits to one number for each token.

A loss reads distributions this way, since they are too large to keep for a whole batch.
"""


@dataclass(frozen=True, kw_only=True)
class TokenBatch:
    """What a loss is given: a whole optimiser batch, as flat tensors of shape [tokens].

    Each counted token appears once for each path that it is on. A path's tokens stand together and
    in order.

    Example:
        def reinforce(batch: TokenBatch) -> Tensor:
            return -(batch.weights * batch.advantages * batch.logprobs).mean()
    """

    logprobs: "Tensor"
    """Log-probabilities under the current weights.

    They carry a gradient, as do `entropy` and the results of `reductions` in `reduced`.
    """
    old: "Tensor"
    """Log-probabilities under the weights before this batch's first update."""
    sampled: "Tensor"
    """Log-probabilities as the sampler recorded them, or `old` where it recorded none."""
    advantages: "Tensor"
    weights: "Tensor"
    """The weight of the token's path."""
    turn_ids: "Tensor"
    """The number of the token's turn: 0, 1, 2, ... without gaps, like `path_ids`.

    A turn that is on several paths has a different number on each.
    """
    path_ids: "Tensor"
    group_ids: "Tensor"
    reference: "Tensor | None" = None
    """Log-probabilities under the weights that training started from, if the loss `needs` them."""
    entropy: "Tensor | None" = None
    """The entropy of the whole next-token distribution, if the loss `needs` it."""
    teacher: "Tensor | None" = None
    """Log-probabilities under the teacher, if the loss `needs` them."""
    taught: "Tensor | None" = None
    """Whether the teacher has read the token. None means that it has read all.

    It does not read a path that has no note, or is too long with it. There, `teacher` and the
    teacher's logits are the student's own, without a gradient.
    """
    sentence_ids: "Tensor | None" = None
    """The token's sentence, numbered like `turn_ids`, if the loss `needs` `"sentences"`."""
    tokens: "Tensor | None" = None
    """The token's id in the vocabulary, if the loss `needs` `"tokens"`."""
    spans: "Tensor | None" = None
    """The token's `forkgym.core.spans.Span`, if the loss `needs` `"spans"`."""
    success_rates: "Tensor | None" = None
    """The `success_rate` of the token's path, if a part `needs` `"success_rates"`."""
    reduced: Mapping[str, "Tensor"] = field(default_factory=dict)
    """The results of the loss's `reductions` and `old_reductions`, by name."""
    calls: "Tensor | None" = None
    """How many tool calls the token's path makes."""
    verdicts: "Tensor | None" = None
    """The `verdict` of the token's path."""
    demonstrated: "Tensor | None" = None
    """Whether the token's path is a `demonstration`."""
    clip: "Tensor | None" = None
    """Per-token clip widths from a shaper, for both sides. NaN keeps the loss's own width."""
    clip_low: "Tensor | None" = None
    """Per-token clip widths below a ratio of 1. They replace `clip` there, unless they are NaN."""
    clip_high: "Tensor | None" = None
    """Likewise, above a ratio of 1."""
    penalties: "Tensor | None" = None
    """Per-token terms from shapers, which are averaged as the loss's terms are and added to it."""

    def only(self, mask: "Tensor") -> "TokenBatch":
        """Select some of the batch's tokens.

        Args:
            mask: A boolean tensor of shape [tokens], true for the tokens to keep.

        Returns:
            A new batch, whose turn, path, group and sentence ids are renumbered without gaps.
        """
        fields: dict[str, Any] = {"reduced": {k: v[mask] for k, v in self.reduced.items()}}
        for name, value in vars(self).items():
            if value is not None and name not in fields:
                is_id = name.endswith("_ids")
                fields[name] = value[mask].unique(return_inverse=True)[1] if is_id else value[mask]
        return TokenBatch(**fields)

    def penalized(self, terms: "Tensor") -> "TokenBatch":
        """A copy of the batch with `terms`, one for each token, added to its `penalties`."""
        return replace(self, penalties=terms if self.penalties is None else self.penalties + terms)
