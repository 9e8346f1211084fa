"""Cut a trie into segments that fit a token budget, and order the passes over them.

A segment is a range of slots. A *leaf* segment holds whole subtrees, and takes one forward and
backward pass. A *stem* is the start of a subtree that is over the budget. It is first run without a
gradient, for its keys and values. The segments below it attend to these and collect gradients for
them. Then the stem is run with a gradient, and the collected gradients flow back through it.

So each token is computed with a gradient exactly once, and only one segment's activations exist at
a time. The idea is that of AReaL's dynamic tree attention; the rule for cutting is ours.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forkgym.engine.trie import RunTrie

_SHORTEST_STEM = 1 / 16
"""The length up to which a stem goes on past a fork, as a share of the token budget.

A pass over a few tokens takes almost as long as a pass over hundreds, so short stems waste time.
"""


class Segment(NamedTuple):
    """The slots from `start` up to `stop`, which one forward pass computes."""

    start: int
    stop: int
    end: int
    """The slot at which the descendants of the segment's tokens end."""

    @property
    def is_stem(self) -> bool:
        """Whether later segments attend to this segment's tokens."""
        return self.end > self.stop


def cut(trie: RunTrie, budget: int) -> list[Segment]:
    """Cut a trie into segments of at most `budget` tokens, which hold every slot once, in order."""
    segments = []
    start = 0
    while start < len(trie):
        if trie.run_at(start).end - start > budget:
            segments.append(_stem(trie, start, budget))
        else:
            segments.append(_leaf(trie, start, budget))
        start = segments[-1].stop
    return segments


def _stem(trie: RunTrie, start: int, budget: int) -> Segment:
    """Make the stem that begins at `start`.

    A stem is computed twice, so it is no longer than it must be for the rest of its subtree to fit.
    """
    run = trie.run_at(start)
    shared = max(run.fork - start, int(budget * _SHORTEST_STEM))
    excess = run.end - start - budget
    return Segment(start, start + min(shared, excess, budget), run.end)


def _leaf(trie: RunTrie, start: int, budget: int) -> Segment:
    """Make the leaf segment that begins at `start`, from as many whole subtrees as fit."""
    stop = start
    while stop < len(trie) and trie.run_at(stop).end - start <= budget:
        stop = trie.run_at(stop).end
    return Segment(start, stop, stop)


def in_gradient_order(segments: Sequence[Segment]) -> Iterator[tuple[Segment, bool]]:
    """Yield the passes of a backward computation: a segment, and whether it runs with a gradient.

    A stem is yielded twice: without a gradient before its descendants, and with one after them.
    """
    open_stems: list[Segment] = []
    for segment in segments:
        if segment.is_stem:
            open_stems.append(segment)
        yield segment, not segment.is_stem
        while open_stems and open_stems[-1].end <= segment.stop:
            yield open_stems.pop(), True
