"""Lay turns out in packs, each of which is the input of one forward pass."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from forkgym.core.tree import Turn
from forkgym.engine import segments
from forkgym.engine.arrays import Ints, ranges
from forkgym.engine.attention import Ancestry
from forkgym.engine.segments import Segment
from forkgym.engine.trie import Run, RunTrie, Targets


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass: the tokens to read, and the action ids that they predict.

    A *prediction* is one id to score after one token. Turns that begin alike share predictions.
    """

    tokens: Ints
    """The token ids, as [sequences, length]. A trie's segment is one row, and plain sequences end
    in padding."""
    rows: Ints
    """For each distinct prediction, the index in the flattened `tokens` of the token before it."""
    ids: Ints
    """For each distinct prediction, the id to score."""
    columns: Ints
    """For each action id, its index among the scores of the whole batch."""
    predictions: Ints
    """For each action id, the index of its distinct prediction."""
    segment: Segment | None = None
    ancestry: Ancestry | None = None
    """`segment` and `ancestry` place the pack in its trie. Both are None for plain sequences."""

    @property
    def positions(self) -> Ints | None:
        """Each token's position in its sequence, or None if the pack holds plain sequences."""
        return self.ancestry.positions[self.ancestry.prefix :] if self.ancestry else None

    def unmerged(self) -> "Pack":
        """The pack with a prediction for each action id, so that equal ones may score apart."""
        if not len(self.columns):
            return self
        order = np.argsort(self.predictions, kind="stable")
        merged = self.predictions[order]
        return replace(
            self,
            rows=self.rows[merged],
            ids=self.ids[merged],
            columns=self.columns[order],
            predictions=np.arange(len(order)),
        )


class Pass(NamedTuple):
    """A forward pass. Its pack is made when it is due, so that only one exists at a time."""

    pack: Callable[[], Pack] | None
    """The function that makes the pack, or None for a pass that only keeps the ranks in step."""
    has_gradient: bool


class SharedPacking:
    """A trie cut into packs, one for each segment, which hold each distinct token once."""

    def __init__(self, trie: RunTrie, budget: int) -> None:
        self.trie = trie
        self._segments = segments.cut(trie, budget)
        self.sizes = [segment.stop - segment.start for segment in self._segments]
        """The number of tokens in each pack."""
        self.prefix_tokens = sum(s.stop - s.start for s in self._segments if s.is_stem)
        """The number of tokens in stems, which are first run without a gradient."""
        self.divisible_tokens = max(self.sizes, default=0)
        """The size of the largest pack that a lower budget would cut."""

    def forward_passes(self) -> list[Pass]:
        """List the passes that score every turn without a gradient."""
        return [Pass(partial(self._pack, segment), False) for segment in self._segments]

    def backward_passes(self) -> list[Pass]:
        """List the passes that compute the gradient. Each stem has two, the first without one."""
        return [
            Pass(partial(self._pack, segment, only_unfinished=not has_gradient), has_gradient)
            for segment, has_gradient in segments.in_gradient_order(self._segments)
        ]

    def _pack(self, segment: Segment, *, only_unfinished: bool = False) -> Pack:
        """Make a segment's pack.

        With `only_unfinished`, the pack scores only the turns that go on in a later segment.
        """
        start, stop = segment.start, segment.stop
        runs = self.trie.runs_between(start, stop)
        tokens = [run.tokens[max(0, start - run.start) : stop - run.start] for run in runs]
        targets = [each for run in runs for each in run.targets]
        if only_unfinished:
            targets = [each for each in targets if each.last_slot >= stop]
        inside = [_in_segment(each, segment) for each in targets]
        predictions = _distinct(*_spread(inside))
        return Pack(np.concatenate(tokens)[None], *predictions, segment, _ancestry(runs, segment))


class PlainPacking:
    """Packs of whole sequences, for a model that cannot run over a trie.

    Padding goes at the end of a sequence, where a causal model needs no mask for it.
    """

    prefix_tokens = 0

    def __init__(self, trie: RunTrie, budget: int) -> None:
        """Batch sequences of similar length. One that is over the budget has a pack to itself."""
        self.trie = trie
        stops = [leaf.stop for leaf in trie.leaves]
        self._first_slots = dict(zip(trie.leaves, [0, *stops], strict=False))
        """For each sequence, the first of the slots that no earlier sequence has. A sequence scores
        the turns that end in these slots, and scores each whole, since a loss may pool a turn's
        tokens."""
        self._batches: list[list[Run]] = []
        for leaf in sorted(trie.leaves, key=lambda leaf: leaf.depth, reverse=True):
            if self._batches and _has_room(self._batches[-1], leaf, budget):
                self._batches[-1].append(leaf)
            else:
                self._batches.append([leaf])
        self.sizes = [len(batch) * batch[0].depth for batch in self._batches]
        several = [len(batch) * batch[0].depth for batch in self._batches if len(batch) > 1]
        self.divisible_tokens = max(several, default=0)

    def forward_passes(self) -> list[Pass]:
        """List the passes that score every turn without a gradient."""
        return [Pass(partial(self._pack, batch), False) for batch in self._batches]

    def backward_passes(self) -> list[Pass]:
        """List the passes that compute the gradient, one for each pack."""
        return [Pass(partial(self._pack, batch), True) for batch in self._batches]

    def _pack(self, leaves: Sequence[Run]) -> Pack:
        width = leaves[0].depth
        tokens = np.zeros((len(leaves), width), dtype=np.int32)
        targets = []
        for row, leaf in enumerate(leaves):
            for run in leaf.lineage():
                tokens[row, run.position : run.position + len(run.tokens)] = run.tokens
                shift = row * width + run.position - run.start
                targets += [
                    each._replace(slot=each.slot + shift)
                    for each in run.targets
                    if self._first_slots[leaf] <= each.last_slot < leaf.stop
                ]
        return Pack(tokens, *_distinct(*_spread(targets)))


Packing = SharedPacking | PlainPacking


def idle_pack(*, shared: bool) -> Pack:
    """Make a one-token pack that fills no column, for a pass that only keeps the ranks in step."""
    zero = np.zeros(1, dtype=np.int64)
    plain = Pack(zero[None], zero, zero, zero[:0], zero[:0])
    if not shared:
        return plain
    return replace(plain, segment=Segment(0, 1, 1), ancestry=Ancestry(0, zero + 1, zero))


def numbered(turns: Iterable[Turn]) -> dict[Turn, int]:
    """Map each distinct turn to its first column, with the turns' action ids laid end to end."""
    columns, count = {}, 0
    for turn in turns:
        if turn not in columns:
            columns[turn] = count
            count += turn.action_length
    return columns


def _has_room(batch: Sequence[Run], leaf: Run, budget: int) -> bool:
    """Whether a sequence fits beside longer ones, with at most a fifth of its row as padding."""
    width = batch[0].depth
    return (len(batch) + 1) * width <= budget and leaf.depth >= 0.8 * width


def _ancestry(runs: Sequence[Run], segment: Segment) -> Ancestry:
    """Build the `Ancestry` of a segment, whose prefix is the ancestors of its first token."""
    prefix = runs[0].position + segment.start - runs[0].start
    size = prefix + segment.stop - segment.start
    ends, positions = np.empty(size, dtype=np.int64), np.arange(size)
    place = 0
    # Consecutive runs whose descendants end together form a chain, whose positions count up.
    for end, group in itertools.groupby([*runs[0].lineage(), *runs[1:]], key=attrgetter("end")):
        chain = list(group)
        first = chain[0].position
        stop = min(size, place + chain[-1].depth - first)
        ends[place:stop] = end - segment.start + prefix
        if first != place:
            positions[place:stop] += first - place
        place = stop
    return Ancestry(prefix, ends, positions)


def _in_segment(targets: Targets, segment: Segment) -> Targets:
    """Keep the targets that a segment predicts, and count their slot from the segment's start."""
    skipped = max(0, segment.start - targets.slot)
    ids = targets.ids[skipped : max(0, segment.stop - targets.slot)]
    row = targets.slot + skipped - segment.start
    return Targets(row, ids, targets.column + skipped, targets.last_slot)


def _spread(targets: Sequence[Targets]) -> tuple[Ints, Ints, Ints]:
    """Flatten targets into three arrays, which hold each action id's slot, id and column."""
    lengths = [len(each.ids) for each in targets]
    none = np.empty(0, dtype=np.int32)
    ids = np.concatenate([none, *(each.ids for each in targets)]).astype(np.int64)
    slots = ranges([each.slot for each in targets], lengths)
    return slots, ids, ranges([each.column for each in targets], lengths)


def _distinct(rows: Ints, ids: Ints, columns: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Merge equal predictions, and return a pack's `rows`, `ids`, `columns` and `predictions`."""
    if not len(rows):
        # A stem's backward pass starts from its scores, so a pack without targets gets one dummy
        # prediction, which fills no column.
        zero = np.zeros(1, dtype=np.int64)
        return zero, zero, columns, columns
    if (rows[1:] > rows[:-1]).all():
        return rows, ids, columns, np.arange(len(rows))
    _, first, predictions = np.unique((rows << 32) + ids, return_index=True, return_inverse=True)
    return rows[first], ids[first], columns, predictions
