"""Decide which rank computes which sequences of a batch."""

from dataclasses import dataclass

import numpy as np

from forkgym.engine.arrays import Ints
from forkgym.engine.trie import RunTrie

_LEAST_ROUNDS = 4
"""With fewer rounds, a last one that is half empty would cost more than sorting gains."""
_LONGEST_REPEATED_PREFIX = 1 / 8
"""The longest prefix that is computed again to keep rounds even, as a share of the token budget."""
_LARGEST_HEAD_START = 0.9
"""The most of a rank's share that the first rank is spared, however dear the loss seems."""


@dataclass(frozen=True)
class Division:
    """For each sequence of a trie, the *part* that it belongs to.

    Part `p` goes to rank `p % ranks`, which computes it in round `p // ranks`.
    """

    parts: Ints
    rounds: int


class Sequences:
    """The sizes of a trie's sequences in depth-first order, in which neighbours share the most."""

    def __init__(self, trie: RunTrie, *, shared: bool, attention_depth: float) -> None:
        """Measure the sequences.

        Args:
            trie: The whole batch's trie.
            shared: Whether a prefix is computed once, or with each sequence.
            attention_depth: The position at which a token's attention costs as much as its weights.
        """
        stops = np.array([leaf.stop for leaf in trie.leaves], dtype=np.int64)
        self._lengths = np.array([leaf.depth for leaf in trie.leaves], dtype=np.int64)
        new_tokens = np.diff(stops, prepend=0) if shared else self._lengths
        self._prefixes = self._lengths - new_tokens
        """How many tokens each sequence has in common with the one before it."""
        self._attention_depth = attention_depth
        self._work = self._cost(self._lengths) - self._cost(self._prefixes)

    def in_equal_parts(self, ranks: int, answering: float = 0.0) -> Division:
        """Give each rank one stretch of neighbours, so that it repeats at most one prefix.

        The first rank gets less, for evaluating the loss after every rank's passes. `answering`
        is that work as a share of the passes' own.
        """
        total = self._work.sum()
        head_start = total * min(answering, _LARGEST_HEAD_START / ranks)
        middles = head_start + self._work.cumsum() - self._work / 2
        parts = middles * ranks // max(1, total + head_start)
        return Division(parts.astype(np.int64), rounds=1)

    def in_even_rounds(self, ranks: int, budget: int) -> Division:
        """Divide the batch for ranks that make their passes together, and so wait for the longest.

        Neighbours form parts of one pass each, and parts of similar cost go into the same round. A
        prompt is then computed once in each of its parts. Sequences with a long common prefix stay
        in one part, which takes several passes.
        """
        firsts = self._firsts_of_parts(budget)
        if len(firsts) < _LEAST_ROUNDS * ranks:
            return self.in_equal_parts(ranks)
        costs = np.add.reduceat(self._work, firsts) + self._cost(self._prefixes[firsts])
        places = np.argsort(np.argsort(-costs, kind="stable"))
        sizes = np.diff(firsts, append=len(self._lengths))
        return Division(np.repeat(places, sizes), rounds=-(-len(firsts) // ranks))

    def _firsts_of_parts(self, budget: int) -> list[int]:
        """Begin a new part wherever the next sequence does not fit, and shares little."""
        firsts: list[int] = []
        tokens = 0
        pairs = zip(self._lengths.tolist(), self._prefixes.tolist(), strict=True)
        for number, (length, prefix) in enumerate(pairs):
            tokens += length - prefix
            if not firsts or (tokens > budget and prefix <= budget * _LONGEST_REPEATED_PREFIX):
                firsts.append(number)
                tokens = length
        return firsts

    def _cost(self, lengths: Ints) -> np.ndarray:
        """The work of sequences of these lengths, counted in tokens that attend to nothing."""
        return lengths * (1 + lengths / 2 / self._attention_depth)
