"""Write each rank's share of a trie as arrays, which hold each of its tokens once."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from forkgym.core.tree import Turn, stored
from forkgym.engine.arrays import Ints, ranges
from forkgym.engine.division import Division
from forkgym.engine.trie import Run, RunTrie, Targets, Trie


class Share(NamedTuple):
    """All that a rank is told of a batch: one small trie for each round, in 32-bit arrays.

    Its columns are numbered from 0, with its turns' action ids laid end to end.
    """

    sizes: Ints
    """For each trie: how many runs and how many turns it has."""
    tokens: Ints
    """The tokens of all the runs, each trie's in depth-first order."""
    runs: Ints
    """For each run: the number of its parent in its trie, or -1, and its length."""
    turns: Ints
    """For each turn to score: its last run, its number of action ids, and the last of these ids.

    The other action ids are the last tokens before that run's end.
    """

    @property
    def action_lengths(self) -> Ints:
        """Each turn's number of action ids, and so of columns."""
        return self.turns[:, 1]

    def tries(self) -> Iterator[RunTrie]:
        """Build the tries that the arrays describe."""
        run_rows, turn_rows = iter(self.runs.tolist()), iter(self.turns.tolist())
        start = column = 0
        for run_count, turn_count in self.sizes.tolist():
            root = Run(self.tokens[:0], parent=None, position=0)
            runs: list[Run] = []
            for parent_number, length in itertools.islice(run_rows, run_count):
                parent = runs[parent_number] if parent_number >= 0 else root
                runs.append(Run(self.tokens[start : start + length], parent, parent.depth))
                parent.children[int(self.tokens[start])] = runs[-1]
                start += length
            trie = RunTrie(root)
            for last_run, length, last_id in itertools.islice(turn_rows, turn_count):
                _add_targets(runs[last_run], length, last_id, column)
                column += length
            yield trie


class Assignment(NamedTuple):
    """A rank's share, and where its scores belong. Only the first rank has this."""

    share: Share
    columns: Ints
    """For each of the share's columns, the column of the whole batch."""
    turns: list[Turn]
    """The share's turns, in the order of its columns."""


def assignments(trie: Trie, division: Division, ranks: int) -> list[Assignment]:
    """Make each rank's share. A turn goes with the first sequence that holds it."""
    stops = np.array([leaf.stop for leaf in trie.leaves], dtype=np.int64)
    owners = division.parts[stops.searchsorted([*trie.last_slots.values()], side="right")]
    parts: list[dict[Turn, Run]] = [{} for _ in range(division.rounds * ranks)]
    for (turn, slot), owner in zip(trie.last_slots.items(), owners.tolist(), strict=True):
        parts[owner][turn] = trie.run_at(slot)
    by_rank = [parts[rank::ranks] for rank in range(ranks)]
    return [
        Assignment(_share(own), _columns(own, trie), [turn for part in own for turn in part])
        for own in by_rank
    ]


def share_of(turns: Iterable[Turn], trie: Trie) -> Share:
    """Write some of a trie's turns as a share of one round, whose columns are in their order."""
    return _share([{turn: trie.run_at(trie.last_slots[turn]) for turn in turns}])


def _share(parts: Sequence[Mapping[Turn, Run]]) -> Share:
    """Write parts as arrays. Each maps its turns to the runs that predict their last action ids."""
    sizes: list[tuple[int, int]] = []
    tokens: list[Ints] = [np.empty(0, dtype=np.int32)]
    run_rows: list[tuple[int, int]] = []
    turn_rows: list[tuple[int, int, int]] = []
    for part in parts:
        runs = _with_ancestors(part.values())
        numbers: dict[Run | None, int] = {run: number for number, run in enumerate(runs)}
        sizes.append((len(runs), len(part)))
        tokens += [run.tokens for run in runs]
        run_rows += [(numbers.get(run.parent, -1), len(run.tokens)) for run in runs]
        for turn, run in part.items():
            turn_rows.append((numbers[run], turn.action_length, stored(turn, "action_ids")[-1]))
    return Share(
        _table(sizes, 2), np.concatenate(tokens), _table(run_rows, 2), _table(turn_rows, 3)
    )


def _table(rows: Sequence[tuple[int, ...]], width: int) -> Ints:
    return np.array(rows, dtype=np.int32).reshape(-1, width)


def _with_ancestors(runs: Iterable[Run]) -> list[Run]:
    """List the runs and all runs before them in their sequences, each once and depth first."""
    found: set[Run] = set()
    for run in runs:
        while run.parent is not None and run not in found:
            found.add(run)
            run = run.parent
    return sorted(found, key=lambda run: run.start)


def _columns(parts: Sequence[Iterable[Turn]], trie: Trie) -> Ints:
    turns = [turn for part in parts for turn in part]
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
