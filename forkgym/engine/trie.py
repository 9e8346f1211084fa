"""A trie (prefix tree) of the tokens of many turns, which stores each shared prefix once.

The trie holds runs of tokens as arrays, so building it costs time in proportion to the turns' new
tokens. A *slot* is a token's number in depth-first order. In that order a token's descendants
directly follow it, so the slot at which they end is enough to describe the attention mask.
"""

import bisect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from forkgym.core.errors import UsageError
from forkgym.core.tree import Turn, stored
from forkgym.engine.arrays import Ints, common_length, id_array, joined_ids

NO_TOKENS = (
    "A turn has no token ids, so it cannot be trained on. Chat endpoints and scripts give none: "
    "sample with the local or vllm backend."
)


class Targets(NamedTuple):
    """Consecutive action ids of one turn, with the consecutive slots of a run that predict them.

    `slot` predicts the first of `ids`, the next slot predicts the second, and so on.
    """

    slot: int
    ids: Ints
    column: int
    """The column of the first id, which is its index among the scores of the whole batch."""
    last_slot: int
    """The slot that predicts the turn's last action id."""


@dataclass(eq=False, slots=True)
class Run:
    """A node of the trie: consecutive tokens between which no sequence forks or ends."""

    tokens: Ints
    parent: "Run | None"
    position: int
    """The first token's position in its sequence."""
    children: dict[int, "Run"] = field(default_factory=dict)
    """The runs that follow this one, by their first token. It is emptied once the trie is built."""
    start: int = 0
    """The first token's slot."""
    end: int = 0
    """One more than the last slot of the run's descendants."""
    fork: int = 0
    """The slot after the last token that every sequence through this run has."""
    targets: list[Targets] = field(default_factory=list)

    @property
    def stop(self) -> int:
        """One more than the run's own last slot."""
        return self.start + len(self.tokens)

    @property
    def depth(self) -> int:
        """The length of the sequence that ends with this run."""
        return self.position + len(self.tokens)

    def lineage(self) -> list["Run"]:
        """Return the runs from the start of the sequence down to this one."""
        runs, run = [], self
        while run.parent is not None:
            runs.append(run)
            run = run.parent
        return runs[::-1]


class RunTrie:
    """A trie of runs, with its slots numbered. It knows of turns only by the runs' `targets`."""

    def __init__(self, root: Run) -> None:
        """Number the slots below `root`, which is a run without tokens."""
        self._root = root
        self.runs: list[Run] = []
        """All the runs, in depth-first order."""
        self._number_slots()
        self._starts = [run.start for run in self.runs]
        self.leaves = [run for run in self.runs if not run.children]
        """The last run of each sequence that no other one continues."""
        for run in (root, *self.runs):
            run.children.clear()  # without cycles, the tokens are freed as soon as the trie is
        self.longest = max((leaf.depth for leaf in self.leaves), default=0)

    def __len__(self) -> int:
        return self._root.end

    def run_at(self, slot: int) -> Run:
        """Return the run that holds a slot."""
        return self.runs[bisect.bisect_right(self._starts, slot) - 1]

    def runs_between(self, start: int, stop: int) -> list[Run]:
        """Return the runs that hold any of the slots from `start` up to `stop`."""
        first = bisect.bisect_right(self._starts, start) - 1
        return self.runs[first : bisect.bisect_left(self._starts, stop)]

    def _number_slots(self) -> None:
        slot = 0
        for run in _depth_first(self._root):
            run.start = slot
            slot = run.stop
            self.runs.append(run)
        for run in reversed(self.runs):
            children = run.children.values()
            run.end = max((child.end for child in children), default=run.stop)
            run.fork = next(iter(children)).fork if len(children) == 1 else run.stop
        del self.runs[0]  # the root, which has no tokens


class Trie(RunTrie):
    """The tokens that a model reads to predict some turns' action ids, with each prefix once."""

    def __init__(self, columns: Mapping[Turn, int]) -> None:
        """Build the trie of the turns that are the keys of `columns`.

        `columns` gives each turn the index of its first action id among the batch's scores.
        """
        self.columns = columns
        self._root = Run(id_array([]), parent=None, position=0)
        self._inserted: dict[Turn, tuple[Run, Ints]] = {}
        for turn in in_order_of_extension(columns):
            self._insert_turn(turn)
        super().__init__(self._root)
        self.last_slots = {turn: self._add_targets(turn) for turn in columns}
        """For each turn, the slot that predicts its last action id."""
        self._inserted.clear()

    def _insert_turn(self, turn: Turn) -> None:
        # A turn's last id predicts nothing, so it is inserted only with a turn that follows.
        run, held_back = self._root, self._root.tokens
        if turn.extends is not None:
            run, before = self._inserted[turn.extends]
            held_back = before[-1:]
        ids = joined_ids(held_back, stored(turn, "context_ids"), stored(turn, "action_ids"))
        self._inserted[turn] = (_insert(run, ids[:-1]), ids)

    def _add_targets(self, turn: Turn) -> int:
        """Record which slots predict a turn's action ids, and return the last of these slots."""
        run, ids = self._inserted[turn]
        left = turn.action_length
        if not 0 < left <= run.depth:
            raise UsageError(NO_TOKENS)
        action, last_slot = ids[-left:], run.stop - 1
        while left:
            count = min(left, len(run.tokens))
            left -= count
            own = action[left : left + count]
            run.targets.append(Targets(run.stop - count, own, self.columns[turn] + left, last_slot))
            assert run.parent is not None
            run = run.parent
        return last_slot


def in_order_of_extension(turns: Iterable[Turn]) -> list[Turn]:
    """List the turns and all the turns that they extend, each once and after the one it extends."""
    ordered: dict[Turn, None] = {}
    for turn in turns:
        missing = []
        earlier: Turn | None = turn
        while earlier is not None and earlier not in ordered:
            missing.append(earlier)
            earlier = earlier.extends
        ordered.update(dict.fromkeys(reversed(missing)))
    return [*ordered]


def _insert(run: Run, ids: Ints) -> Run:
    """Add ids after a run, and return the run that ends with them."""
    while len(ids):
        first = int(ids[0])
        child = run.children.get(first)
        if child is None:
            child = run.children[first] = Run(ids, run, run.depth)
            return child
        shared = common_length(child.tokens, ids)
        if shared < len(child.tokens):
            child = run.children[first] = _split(child, shared)
        run, ids = child, ids[shared:]
    return run


def _split(run: Run, count: int) -> Run:
    """Move a run's first `count` tokens to a new parent run, and return that parent.

    The original run keeps its last token, so turns that refer to it still end at the right place.
    """
    upper = Run(run.tokens[:count], run.parent, run.position)
    run.tokens, run.parent, run.position = run.tokens[count:], upper, run.position + count
    upper.children[int(run.tokens[0])] = run
    return upper


def _depth_first(root: Run) -> Iterator[Run]:
    """Yield the runs in depth-first order.

    Siblings are sorted by their first tokens, so the order of the turns has no effect.
    """
    stack = [root]
    while stack:
        run = stack.pop()
        yield run
        stack += [run.children[token] for token in sorted(run.children, reverse=True)]
