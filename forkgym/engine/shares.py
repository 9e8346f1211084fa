"""Divide a trie among the ranks, as arrays that hold each of a rank's tokens once."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from forkgym.core.tree import Turn, stored
from forkgym.engine.arrays import Ints, ranges
from forkgym.engine.trie import Run, RunTrie, Targets, Trie


class Share(NamedTuple):
    """One rank's part of a trie, and all that the rank is told of a batch. All are 32-bit arrays.

    Its columns are numbered from 0, with its turns' action ids laid end to end.
    """

    tokens: Ints
    """The tokens of all its runs, in depth-first order."""
    runs: Ints
    """For each run: the number of its parent, or -1, and its length."""
    turns: Ints
    """For each turn to score: its last run, its number of action ids, and the last of these ids.

    The other action ids are the last tokens before that run's end.
    """

    @property
    def action_lengths(self) -> Ints:
        """Each turn's number of action ids, and so of columns."""
        return self.turns[:, 1]

    def trie(self) -> RunTrie:
        """Build the trie that the arrays describe."""
        root = Run(self.tokens[:0], parent=None, position=0)
        runs: list[Run] = []
        start = 0
        for parent_number, length in self.runs.tolist():
            parent = runs[parent_number] if parent_number >= 0 else root
            run = Run(self.tokens[start : start + length], parent, parent.depth)
            parent.children[int(run.tokens[0])] = run
            runs.append(run)
            start += length
        trie = RunTrie(root)
        column = 0
        for last_run, length, last_id in self.turns.tolist():
            _add_targets(runs[last_run], length, last_id, column)
            column += length
        return trie


class Assignment(NamedTuple):
    """A rank's share, and where its scores belong. Only the first rank has this."""

    share: Share
    columns: Ints
    """For each of the share's columns, the column of the whole batch."""


def divided(trie: Trie, count: int, *, shared: bool, attention_depth: float) -> list[Assignment]:
    """Divide a trie's turns into `count` shares of about equal work, without splitting a sequence.

    Neighbours in the trie stay together, so each share repeats at most one sequence's prefix.

    Args:
        trie: The whole batch's trie.
        count: The number of ranks.
        shared: Whether a prefix is computed once, or with each sequence.
        attention_depth: The position at which a token's attention costs as much as its weights.
    """
    stops = np.array([leaf.stop for leaf in trie.leaves], dtype=np.int64)
    depths = np.array([leaf.depth for leaf in trie.leaves], dtype=np.int64)
    new_tokens = np.diff(stops, prepend=0) if shared else depths
    mean_positions = depths - new_tokens / 2
    work = new_tokens * (1 + mean_positions / attention_depth)
    owner_of_leaf = ((work.cumsum() - work / 2) * count // max(1, work.sum())).astype(np.int64)
    owners = owner_of_leaf[stops.searchsorted([*trie.last_slots.values()], side="right")]
    parts: list[dict[Turn, Run]] = [{} for _ in range(count)]
    for (turn, slot), owner in zip(trie.last_slots.items(), owners, strict=True):
        parts[owner][turn] = trie.run_at(slot)
    return [Assignment(_share(part), _columns(part, trie)) for part in parts]


def _share(last_runs: Mapping[Turn, Run]) -> Share:
    """Write some turns as arrays, given the run that predicts each turn's last action id."""
    runs = _with_ancestors(last_runs.values())
    numbers: dict[Run | None, int] = {run: number for number, run in enumerate(runs)}
    tokens = np.concatenate([np.empty(0, dtype=np.int32), *(run.tokens for run in runs)])
    run_rows = [(numbers.get(run.parent, -1), len(run.tokens)) for run in runs]
    turn_rows = [
        (numbers[run], turn.action_length, stored(turn, "action_ids")[-1])
        for turn, run in last_runs.items()
    ]
    return Share(
        tokens,
        np.array(run_rows, dtype=np.int32).reshape(-1, 2),
        np.array(turn_rows, dtype=np.int32).reshape(-1, 3),
    )


def _with_ancestors(runs: Iterable[Run]) -> list[Run]:
    """List the runs and all runs before them in their sequences, each once and depth first."""
    found: set[Run] = set()
    for run in runs:
        while run.parent is not None and run not in found:
            found.add(run)
            run = run.parent
    return sorted(found, key=lambda run: run.start)


def _columns(turns: Iterable[Turn], trie: Trie) -> Ints:
    return ranges([trie.columns[turn] for turn in turns], [turn.action_length for turn in turns])


def _add_targets(run: Run, length: int, last_id: int, column: int) -> None:
    """Record which slots predict a turn's action ids. Each slot predicts the token after it."""
    last_slot, next_id = run.stop - 1, last_id
    while length:
        count = min(length, len(run.tokens))
        length -= count
        ids = np.append(run.tokens[len(run.tokens) - count + 1 :], np.int32(next_id))
        run.targets.append(Targets(run.stop - count, ids, column + length, last_slot))
        assert run.parent is not None
        run, next_id = run.parent, int(run.tokens[0])
