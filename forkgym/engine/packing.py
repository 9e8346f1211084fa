"""Lay turns out in packs: forward passes in which a shared prefix is computed once."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from forkgym.core.errors import UsageError
from forkgym.core.tree import Turn
from forkgym.engine.attention import Chain
from forkgym.engine.trie import Trie


@dataclass
class Pack:
    trie: Trie = field(default_factory=Trie)
    chains: list[Chain] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    targets: list[tuple[int, int]] = field(default_factory=list)
    """For each action id of each turn: the slot that predicts it, and the id."""

    def add(self, turn: Turn, ids: list[int]) -> None:
        before = len(self.trie)
        path = self.trie.insert(ids)
        if new := len(self.trie) - before:
            if self.chains and new < len(path) and path[-new - 1] == before - 1:
                new += self.chains.pop().queries
            self.chains.append(Chain(path, new))
        self.turns.append(turn)
        self.targets += zip(path[-len(turn.action_ids) :], turn.action_ids, strict=True)


def pack(turns: Iterable[Turn], budget: int) -> list[Pack]:
    """Packs of at most `budget` tokens; a longer sequence has one to itself.

    With a budget of 0, every pack is one plain sequence.
    """
    inputs = []
    for turn in turns:
        if not (context := turn.full_context()) or not turn.action_ids:
            raise UsageError(
                "A turn has no token ids, so it cannot be trained on. Chat endpoints and scripts "
                "give none: sample with the local or vllm backend."
            )
        inputs.append((context + turn.action_ids[:-1], turn))
    packs: list[Pack] = []
    # Sorting puts the sequences with the longest common prefixes side by side.
    for ids, turn in sorted(inputs, key=lambda pair: pair[0]):
        if not packs or len(packs[-1].trie) + packs[-1].trie.missing(ids) > max(budget, len(ids)):
            packs.append(Pack())
        packs[-1].add(turn, ids)
    return packs
